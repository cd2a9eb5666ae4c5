"""What a Slurm step really has on this node, where that differs from what its task was given."""

import contextlib
import os
import re
from collections.abc import Mapping, MutableMapping
from pathlib import Path

from raybootd.config.plan import Launch

_CONFIG_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
USUAL_KILL_WAIT = 30.0
GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


def kill_wait(environ: Mapping[str, str]) -> float | None:
    """Seconds from SIGTERM to SIGKILL when a job is cancelled. None in a container that hides Slurm's config."""
    for file in (environ.get("SLURM_CONF"), *_CONFIG_FILES):
        with contextlib.suppress(OSError):
            text = Path(file or "").read_text(errors="replace")
            if found := re.findall(r"^\s*KillWait\s*=\s*(\d+)", text, re.MULTILINE | re.IGNORECASE):
                return float(found[-1])
            # An included file may set it.
            return (
                None if re.search(r"^\s*include\b", text, re.MULTILINE | re.IGNORECASE) else USUAL_KILL_WAIT
            )
    return None


def lacks_gpus(launch: Launch, environ: Mapping[str, str]) -> bool:
    """The step has more GPUs on this node than this task may see, as with --gpus-per-task."""
    listed = environ.get("CUDA_VISIBLE_DEVICES", environ.get("ROCR_VISIBLE_DEVICES"))
    return listed is not None and len(listed.replace(",", " ").split()) < (launch.gpus or 0)


def take_gpus(launch: Launch, environ: MutableMapping[str, str], reachable: int | None) -> None:
    """The node's other tasks only wait, so this one takes their GPUs too. A device cgroup may leave fewer `reachable`."""
    assert launch.gpus
    listed = (task.get("SLURM_STEP_GPUS", "") for task in (environ, *_other_tasks(environ)))
    steps = sorted(set(re.findall(r"\d+", ",".join(listed))), key=int)
    if reachable == launch.gpus:
        # Within a cgroup, GPUs are numbered from 0.
        steps = [str(number) for number in range(launch.gpus)]
    if len(steps) == launch.gpus and (reachable is None or reachable >= launch.gpus):
        environ.update({name: ",".join(steps) for name in GPU_LISTS if name in environ})


def _other_tasks(environ: Mapping[str, str]) -> list[Mapping[str, str]]:
    """The environments of this step's processes on this node. Slurm tells each task only of its own GPUs."""
    import psutil

    same = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURMD_NODENAME")
    others = (process.info["environ"] or {} for process in psutil.process_iter(["environ"]))
    return [other for other in others if all(other.get(name) == environ.get(name, "") for name in same)]


def take_cores(launch: Launch) -> None:
    """Likewise the cores, where all that this task could bind to are the step's."""
    bound = os.sched_getaffinity(0)
    if launch.cpus and len(bound) < launch.cpus:
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
        if len(os.sched_getaffinity(0)) > launch.cpus:
            os.sched_setaffinity(0, bound)


def jobs_cores(environ: Mapping[str, str]) -> int | None:
    """The fewest that the job has on any of its nodes. The variable reads like `72(x2),36`."""
    counts = re.findall(r"(\d+)(?:\(x\d+\))?", environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return min(map(int, counts), default=None)
