"""What warm starts need of Ray: which actor a worker is, which actors wait for one, and GCS as a notice board."""

import asyncio
import contextlib
import functools
import hashlib
import importlib.util
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from raybootd.rayctl import internals
from raybootd.rayctl.rpc import Rpc
from raybootd.rayctl.work import names
from raybootd.rayctl.work.connection import Connection
from raybootd.rayctl.work.tables import is_set
from raybootd.warm.library import is_standard

JOB_VARIABLE = "RAY_JOB_ID"
TRAIN_WORKER = names.TRAIN_WORKER
# These compute nothing of the user's, and start together with Ray Train's workers.
HELPERS = (
    "SynchronizationActor",
    "PlacementGroupCleaner",
    "DatasetManager",
    "_AutoscalingCoordinatorActor",
    names.DRAIN_WATCHER,
)
# A large job has thousands that wait. That many of them show what kinds there are.
MOST_WAITING = 64
WAITING_LIMIT = 1.0
_MEMORY_MARK = "RAY_memory_usage_threshold"
_NAMESPACE = b"raybootd-warm"
_ACTOR = re.compile(rb"^:job_id:(\w+)$.*?^:actor_name:(.*?)$", re.MULTILINE | re.DOTALL)
_CPU = re.compile(r"CPU(_group_\w+)?")
_SLOW_PARTS = re.compile(r"ray\.(air|data|llm|rllib|serve|train|tune)\b")


class _Import(Protocol):
    @property
    def module(self) -> str: ...


class WaitingActor(NamedTuple):
    actor_class: str
    # What Ray will set OMP_NUM_THREADS to.
    threads: str
    # The id of the process that has made it.
    owner: str = ""


@functools.cache
def worker_script() -> str:
    ray = importlib.util.find_spec("ray")
    assert ray and ray.origin
    return str(Path(ray.origin).parent / internals.DEFAULT_WORKER)


def memory_mark() -> float:
    """The share of a node's memory at which Ray begins to kill workers."""
    with contextlib.suppress(ValueError):
        return float(os.environ.get(_MEMORY_MARK, ""))
    return 0.95


def is_worth_a_twin(imports: Iterable[_Import]) -> bool:
    """Ray's core and the standard library alone take too little time for a twin's memory."""
    modules = (one.module for one in imports if not is_standard(one.module))
    return any(module.partition(".")[0] != "ray" or _SLOW_PARTS.match(module) for module in modules)


def run_of(waiting: Iterable[WaitingActor]) -> str:
    """The run of Ray Train that those actors are for, as its controller's id. Empty unless there is just one."""
    owners = {actor.owner for actor in waiting if actor.actor_class == TRAIN_WORKER}
    return owners.pop() if len(owners) == 1 else ""


def folder_of_runs(ray_logs: Path) -> Path:
    """Ray Train moves each worker into its run's folder in there, before it loads the training function."""
    return ray_logs.resolve().with_name("artifacts")


def actor_of(pid: int, ray_logs: Path) -> tuple[str, str] | None:
    """The job and the class, which Ray writes at the top of an actor's output. It blocks."""
    with contextlib.suppress(OSError):
        output = Path(f"/proc/{pid}/fd/1").readlink()
        # With rotation, its output is a pipe.
        for log in [output] if output.is_absolute() else ray_logs.glob(f"worker-*-{pid}.out"):
            with log.open("rb") as file:
                if found := _ACTOR.search(file.read(1 << 16)):
                    return found[1].decode(), found[2].decode(errors="replace")
    return None


async def waiting_actors(server: Rpc, job: str, node_id: str) -> list[WaitingActor]:
    """Those of that job for which this node's raylet may be starting a worker. Raises RayError."""
    connection = Connection(server)
    replies = await asyncio.gather(
        *(
            connection.call(
                names.GET_ACTORS,
                WAITING_LIMIT,
                limit=MOST_WAITING,
                filters={"job_id": bytes.fromhex(job), "state": state},
            )
            for state in ("PENDING_CREATION", "RESTARTING")
        )
    )
    is_whole = all(len(reply.actor_table_data) < MOST_WAITING for reply in replies)
    # One whose constructor runs is still pending, but has its worker.
    rows = (row for reply in replies for row in reply.actor_table_data if not is_set(row.address.worker_id))
    return [_waiting(row) for row in rows if not is_whole or row.address.node_id.hex() == node_id]


def _waiting(row: Any) -> WaitingActor:
    cpus = (amount for name, amount in row.required_resources.items() if _CPU.fullmatch(name))
    threads = max(1, math.floor(max(cpus, default=1)))
    return WaitingActor(row.class_name, str(threads), row.owner_address.worker_id.hex())


async def read_recipes(connection: Connection, known_version: bytes) -> tuple[bytes, bytes | None]:
    """Their version, and their text unless that is the known one. Raises RayError."""
    version = (await connection.values(_NAMESPACE, ["version"])).get("version", b"")
    if version == known_version:
        return version, None
    text = (await connection.values(_NAMESPACE, ["recipes"])).get("recipes", b"")
    return version, text


async def write_recipes(connection: Connection, text: bytes) -> None:
    for key, value in ((b"recipes", text), (b"version", hashlib.sha256(text).digest())):
        await connection.call(names.KV_PUT, namespace=_NAMESPACE, key=key, value=value, overwrite=True)
