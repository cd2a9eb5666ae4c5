"""Which variables may differ between a twin and the process whose place it takes."""

import re
from collections.abc import Mapping

# In a raylet's environment, the name of its agent's socket.
AGENT = "RAYBOOTD_TWINS"
# Ray sets it for each actor, from the actor's CPUs.
THREADS = "OMP_NUM_THREADS"
# It stands for the working folder among the variables.
FOLDER = "."
# These name one job, raylet, head or attempt. Compiled code reads them only when the process joins Ray.
OF_ONE_START = re.compile(
    r"RAY_(JOB_ID|RAYLET_PID|ADDRESS|DASHBOARD_ADDRESS|API_SERVER_ADDRESS)|no_proxy|NO_PROXY|_|PWD|OLDPWD"
    r"|RAYBOOTD_(OWNER|NODE_VARIABLES|HEAD_ADDRESS|ATTEMPT|NODE_COUNT|ALLOCATION)"
)
# Compiled code reads these when it opens a GPU, and no twin has done that.
VISIBLE_GPUS = re.compile(r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES")


def differing(one: Mapping[str, str], other: Mapping[str, str]) -> set[str]:
    return {name for name, _ in one.items() ^ other.items()}


def overlay(base: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str | None]:
    """What turns `base` into `env`, apart from the variables of one start. None unsets."""
    return {name: env.get(name) for name in sorted(differing(base, env)) if not OF_ONE_START.fullmatch(name)}


def named(name: str) -> str:
    return "the working folder" if name == FOLDER else name
