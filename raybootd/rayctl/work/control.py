"""Signalling and ending jobs, with no need of the dashboard."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

from raybootd.core.protocol.jobs import ObservedJob
from raybootd.keeper import tree
from raybootd.rayctl.rpc import Rpc
from raybootd.rayctl.work import names, tables
from raybootd.rayctl.work.connection import Connection

_SHELLS = (b"sh", b"dash", b"bash")


def signal_job(job: ObservedJob, number: int) -> bool:
    """Send a signal to a submitted job's processes on this host. False if it has none here. This blocks.

    They are known by the job's id in their environment, which the supervisor has put there, and never by a pid alone.
    """
    everyone = [process for process in tree.everyone() if process.state != "Z"]
    # The supervisor gives the command a session of its own.
    sessions = {
        process.pid
        for process in everyone
        if process.parent == job.supervisor_pid and process.pid == process.session and _is_of(job, process)
    }
    sessions |= {process.session for process in everyone if process.pid == job.pid and _is_of(job, process)}
    members = [process for process in everyone if process.session in sessions]
    if number == signal.SIGKILL:
        family = tree.with_descendants(members, everyone)
        tree.kill(family)
        return bool(family)
    parents = {process.parent for process in members}
    for process in members:
        # Ray's shell would die of the signal. The supervisor would take that for the job's end, and kill the rest.
        if process.group in sessions and not (process.pid in parents and _is_deaf_shell(process, number)):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(process.pid, number)
    return bool(members)


def _is_of(job: ObservedJob, process: tree.Process) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        config = json.loads(tree.environment(process.pid)[names.JOB_CONFIG_VARIABLE])
        return bool(config["metadata"][names.SUBMISSION_METADATA] == job.id)
    return False


def _is_deaf_shell(process: tree.Process, number: int) -> bool:
    """Whether it is a shell with no trap for that signal."""
    with contextlib.suppress(OSError):
        folder = Path(f"/proc/{process.pid}")
        caught = int((folder / "status").read_bytes().partition(b"SigCgt:")[2].split()[0], 16)
        # bash catches every fatal signal once it has a trap for its exit, and dies of it all the same.
        traps = caught >> (number - 1) & 1 and not caught >> (signal.SIGXFSZ - 1) & 1
        return os.fsencode((folder / "exe").readlink().name) in _SHELLS and not traps
    return False


async def end_job(gcs: Rpc, job: ObservedJob) -> None:
    """Stop a submitted job that has not ended, and remove the job's actors and placement groups, detached ones too.

    A running command is killed within a second, as its supervisor dies. Raises RayError, and may be called again.
    """
    with contextlib.closing(Connection(gcs)) as connection:
        if job.submitted:
            await _mark_stopped(connection, job.id)
        for actor in await tables.actors(connection):
            if (
                actor.supervises == job.id
                if actor.supervises
                else actor.job in job.ray_ids and not actor.helper
            ):
                await _kill(connection, actor)
        for group in await tables.groups(connection):
            if group.job in job.ray_ids:
                await connection.call(names.REMOVE_GROUP, placement_group_id=group.id)


async def dismiss_helpers(gcs: Rpc, node_id: str) -> None:
    """Kill the idle actors that Ray Data and Ray Train have left on a node, for which its drain would wait for ever.

    The libraries make new ones when they next need them.
    """
    with contextlib.closing(Connection(gcs)) as connection:
        for actor in await tables.actors(connection):
            if actor.helper and actor.node_id == node_id:
                await _kill(connection, actor)


async def _kill(gcs: Connection, actor: tables.Actor) -> None:
    await gcs.call(names.KILL_ACTOR, actor_id=actor.id, force_kill=True, no_restart=True)


async def _mark_stopped(gcs: Connection, id: str) -> None:
    """Ray's own `stop` asks the supervisor, and so does nothing for a job that waits for one."""
    for key, value in (await gcs.values(names.JOBS_NAMESPACE, [names.JOB_KEY + id])).items():
        info = json.loads(value)
        if info["status"] in ("PENDING", "RUNNING"):
            info |= {
                "status": "STOPPED",
                "message": "Stopped by raybootd.",
                "end_time": int(time.time() * 1000),
            }
            await gcs.call(
                names.KV_PUT,
                namespace=names.JOBS_NAMESPACE,
                key=key.encode(),
                value=json.dumps(info).encode(),
                overwrite=True,
            )
