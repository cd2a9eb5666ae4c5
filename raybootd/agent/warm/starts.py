"""The agent's part in warm starts: it keeps the twins that the jobs can use, and answers each start."""

import asyncio
import contextlib
import functools
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from raybootd import patches
from raybootd.agent import command_python, variables
from raybootd.agent.context import Context
from raybootd.agent.warm import advice, kinds
from raybootd.agent.warm.kinds import Board, Kind
from raybootd.agent.warm.sharing import Sharing, job_name
from raybootd.agent.warm.twins import Twin, Twins, Wanted
from raybootd.agent.warm.workers import Workers
from raybootd.core.processes.supervisor import COMMAND
from raybootd.core.protocol.effects import Say
from raybootd.core.protocol.events import WarmthChanged
from raybootd.host.threads import Lane
from raybootd.keeper import wire
from raybootd.launchers import slurm_job
from raybootd.patches.job import no_node
from raybootd.patches.job.warm import twin as in_twin
from raybootd.patches.job.warm import variables as in_job
from raybootd.rayctl import environment, handoff, warm
from raybootd.rayctl.rpc import RayError
from raybootd.rayctl.warm import WaitingActor

FEATURE = "warm starts"
PERIOD = 0.5
# Each node exchanges its board with GCS this often, and all together at most that often in a second.
EXCHANGE_PERIOD, EXCHANGES_A_SECOND = 2.0, 20
# A reason for a cold start is journalled again after this long.
SAID_FOR = 60.0
# A start that was offered a twin has called it by then.
OFFER_LIMIT = 15.0
# A helper's worker that starts cold has registered with its raylet by then.
HELPER_START = 2.0
MOST_SAMPLED = 2
DRIVER = "the command"
# A worker's arguments are not known yet, but Ray needs their room for its title.
_ROOM_FOR_A_TITLE = in_twin.TITLE.ljust(500)


class _Start(msgspec.Struct):
    """A worker, as it describes itself at the end of Python's start-up."""

    argv: list[str]
    env: dict[str, str]
    cwd: str


class _Answer(msgspec.Struct):
    # The socket of the twin that is to take its place; and whether it imports --preload, should it start cold.
    twin: str | None = None
    preload: bool = False


class WarmStarts:
    def __init__(self, context: Context) -> None:
        self._context, self._settings = context, context.plan.settings
        self._by_job = context.plan.mode == "serve"
        self._has_twins = "twins" in environment.job_patches(context.plan)
        self._preload = environment.preload(context.plan)
        self._twins = Twins(context.folders.state, self._say)
        self._workers = Workers(self._by_job)
        self._sharing = Sharing(context)
        self._lane = Lane()
        self._said: dict[str, float] = {}
        self._advised: set[str] = set()
        self._sampled: set[int] = set()
        self._cold_helper_at = float("-inf")
        self.counts = Counter(
            {(process, kind): 0 for process in ("worker", "driver") for kind in ("warm", "cold")}
        )

    @property
    def idle(self) -> list[Twin]:
        return [twin for twin in self._twins.all if twin.is_free]

    def _say(self, text: str) -> None:
        now = time.monotonic()
        self._said = {said: at for said, at in self._said.items() if now < at + SAID_FOR}
        if text not in self._said:
            self._said[text] = now
            self._context.journal.write(Say(text, shown=False))

    def _count(self, process: str, title: str, why_cold: str) -> None:
        self.counts[process, "cold" if why_cold else "warm"] += 1
        self._say(f"{title} starts cold: {why_cold}" if why_cold else f"{title} starts warm")

    def start(self) -> None:
        context = self._context
        if self._has_twins or self._preload:
            context.start_optional(FEATURE, self._listen)
        if self._has_twins:
            for work in (self._keep_twins, self._keep_sharing, self._twins.watch_memory):
                context.start_optional(FEATURE, work)
        else:
            context.post(WarmthChanged("twins are turned off"))

    # Keeping twins

    async def _keep_sharing(self) -> None:
        plan = self._context.plan
        while True:
            await asyncio.sleep(max(EXCHANGE_PERIOD, max(plan.crowd, plan.maximum or 0) / EXCHANGES_A_SECOND))
            with contextlib.suppress(OSError):
                self._sharing.add(Board(await self._lane.run(self._own_kinds)))
            await self._sharing.exchange()
            self._give_advice()

    def _own_kinds(self) -> dict[str, Kind]:
        progress = handoff.read_progress(self._context.folders.state / "ray")
        return self._workers.kinds(Path(progress.logs)) if progress else {}

    async def _keep_twins(self) -> None:
        cold: str | None = None
        while True:
            await asyncio.sleep(PERIOD)
            if not (self._sharing.board.kinds or self._twins.all or self._preload or cold is not None):
                continue
            with contextlib.suppress(OSError):
                wanted, impossible = await self._wanted()
                self._twins.keep_only(wanted)
                if twin := self._twins.begin_next(wanted):
                    self._context.start_optional(
                        FEATURE, functools.partial(self._twins.make, twin), fallback=_drop
                    )
                now = impossible or self._twins.why_short(wanted) if wanted or impossible else None
                if now != cold:
                    self._context.post(WarmthChanged(cold := now))

    async def _wanted(self) -> tuple[list[Wanted], str]:
        """Return the twins to keep, and why some that a job could use cannot be had here."""
        snapshot = self._context.snapshot
        if snapshot.report.quarantine or not snapshot.report.address:
            return [], ""
        base = variables.for_workers(self._context)
        found = await self._lane.run(_for_workers, self._sharing.board.kinds, base)
        wanted = [one for one in found if isinstance(one, Wanted)]
        return wanted + await self._wanted_driver(), next((one for one in found if isinstance(one, str)), "")

    async def _wanted_driver(self) -> list[Wanted]:
        """On each node that may become head, for the next attempt. Without --preload there is nothing to import."""
        context, attempt = self._context, self._context.snapshot.attempt
        if not self._preload or attempt is None or sys.stderr.isatty():
            return []
        # A head has claimed its attempt before it starts it, and between two heads nothing is known.
        if context.snapshot.is_head or not variables.ray_endpoints(context):
            kept = (twin.wanted for twin in self._twins.all if twin.wanted.key == DRIVER)
            if wanted := [one for one in kept if int(one.env["RAYBOOTD_ATTEMPT"]) >= attempt]:
                return wanted[:1]
        env = variables.for_the_command(context) | {"RAYBOOTD_ATTEMPT": str(attempt + 1)}
        env |= {"RAYBOOTD_ALLOCATION": str(slurm_job.restarts(os.environ))} if self._settings.requeue else {}
        env.pop(no_node.VARIABLE, None)
        folder = env.get(patches.COMMAND)
        if attempt >= self._settings.retries or folder is None or await self._lane.run(_has_customize, env):
            return []
        env, argv = in_job.early(env, is_worker=False), context.plan.command
        return [Wanted(key=DRIVER, title=DRIVER, count=1, argv=argv, env=env, command_folder=folder)]

    # Starts

    def take_driver(self, env: dict[str, str]) -> str | None:
        """The socket of the command's twin, for the keeper. `env` is that of the attempt that is about to start."""
        context, attempt = self._context, env["RAYBOOTD_ATTEMPT"]
        if not self._has_twins:
            return None
        self._twins.pause()
        if attempt == "0" and patches.COMMAND not in env:
            if remark := command_python.why_cold(context.plan.command, bool(self._preload)):
                context.journal.say(remark)
        elif attempt != "0" and patches.COMMAND in env:
            context.start_optional(FEATURE, functools.partial(self._sample_driver, env), fallback=_drop)
        twin = next(
            (twin for twin in self._twins.free(DRIVER) if twin.wanted.env["RAYBOOTD_ATTEMPT"] == attempt),
            None,
        )
        for other in [one for one in self._twins.all if one.wanted.key == DRIVER and one is not twin]:
            if int(other.wanted.env["RAYBOOTD_ATTEMPT"]) <= int(attempt):
                self._twins.end(other)
        if twin is None:
            self._count("driver", DRIVER, "it has no twin" if self._preload else "--preload names nothing")
            return None
        self._offer(twin, functools.partial(self._count, "driver", DRIVER))
        return twin.socket

    def _offer(self, twin: Twin, answer: Callable[[str], None]) -> None:
        twin.answer = answer
        asyncio.get_running_loop().call_later(OFFER_LIMIT, self._twins.end, twin)

    async def _listen(self) -> None:
        with wire.listen(variables.warm_socket(self._context)) as listener:
            server = await asyncio.start_unix_server(self._serve, sock=listener, limit=1 << 22)
            with contextlib.closing(server):
                await asyncio.Future()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A worker that gets no answer starts cold."""

        async def answer() -> None:
            with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
                pid = wire.peer(writer.get_extra_info("socket"))
                start = msgspec.json.decode(await reader.readline(), type=_Start)
                writer.write(msgspec.json.encode(await self._start_worker(pid, start)) + b"\n")

        with contextlib.closing(writer):
            await self._context.features.run(FEATURE, answer, _drop)

    async def _start_worker(self, pid: int, start: _Start) -> _Answer:
        context, job = self._context, start.env.get(warm.JOB_VARIABLE)
        session = context.snapshot.assignment and context.snapshot.assignment.session
        if not (job and session):
            return _Answer()
        base = in_job.early(variables.for_workers(context), is_worker=True)
        env = in_job.changes(base, in_job.early(start.env, is_worker=True))
        cwd = "" if Path(start.cwd) == Path.cwd() else start.cwd
        kind = Kind(job=job_name(session, job), env=env, cwd=cwd, seen=time.time())
        is_this_python = start.argv[:2] == [sys.executable, warm.worker_script()]
        if is_this_python:
            self._workers.started(pid, kind)
        known = [self._sharing.board.kinds.get(self._key(kind, train)) for train in (False, True)]
        if not (self._preload or any(known)):
            self._count("worker", "a worker", "its job has had no actor with this runtime environment")
            return _Answer()
        try:
            waiting = await self._waiting_actors(job, start)
        except RayError as error:
            self._count("worker", "a worker", f"GCS does not say what it is for: {error}")
            return _Answer()
        if not waiting:
            return _Answer()
        self._twins.pause()
        of_the_user = [actor.class_name for actor in waiting if not actor.is_helper]
        kind = replace(kind, train=all(actor.class_name in warm.OF_TRAIN for actor in waiting))
        twin = self._choose(kind, bool(of_the_user)) if is_this_python else None
        title = f"a worker for {of_the_user[0] if of_the_user else 'a helper of Ray'}"
        if twin:
            self._workers.started(twin.pid, kind)
            self._offer(twin, functools.partial(self._count, "worker", title))
        else:
            self._count("worker", title, "no twin is ready" if is_this_python else "it runs another Python")
            self._cold_helper_at = self._cold_helper_at if of_the_user else time.monotonic()
        if of_the_user and is_this_python and self._has_twins:
            first_job = next((one.job for one in known if one), kind.job)
            sample = functools.partial(
                self._sample_actor, twin.pid if twin else pid, start, kind, first_job, waiting
            )
            context.start_optional(FEATURE, sample, fallback=_drop)
            if self._preload:  # its first twin need not wait for this one's imports
                self._sharing.add(Board({self._key(kind, kind.train): kind}))
        return _Answer(twin.socket if twin else None, bool(self._preload and of_the_user))

    def _key(self, kind: Kind, train: bool) -> str:
        return kinds.key(replace(kind, train=train), self._by_job)

    async def _waiting_actors(self, job: str, start: _Start) -> list[WaitingActor]:
        """A raylet gives its first worker to its first request. So a twin must not overtake a helper's cold start."""
        context, node_id = self._context, warm.node_id_of(start.argv)
        while True:
            session = context.snapshot.assignment and context.snapshot.assignment.session
            waiting = await warm.waiting_actors(context.gcs(session), job, node_id) if session else []
            is_mixed = len({actor.is_helper for actor in waiting}) == 2
            if not (is_mixed and self.idle and time.monotonic() < self._cold_helper_at + HELPER_START):
                return waiting
            await asyncio.sleep(HELPER_START / 10)

    def _choose(self, kind: Kind, for_the_user: bool) -> Twin | None:
        """A helper takes one only if the user's own actors would still find theirs."""
        for train in (True, False) if kind.train else (False,):
            key = self._key(kind, train)
            known, free = self._sharing.board.kinds.get(key), self._twins.free(key)
            if known and len(free) > (0 if for_the_user else known.of_the_user):
                return free[0]
        return None

    # Advice on --preload

    async def _sample_driver(self, env: dict[str, str]) -> None:
        await asyncio.sleep(advice.PERIOD)
        if child := self._context.keeper.children.get(COMMAND):
            await self._sample(child.pid, env, "", ())

    async def _sample_actor(
        self, pid: int, start: _Start, kind: Kind, first_job: str, waiting: Sequence[WaitingActor]
    ) -> None:
        job, session = kind.job if self._by_job else "", self._context.snapshot.assignment
        if job in self._sharing.board.advice or not (session and session.session):
            return
        with contextlib.suppress(RayError):
            gcs, id = self._context.gcs(session.session), start.env[warm.JOB_VARIABLE]
            if first_job != kind.job or await warm.is_restart(gcs, id, waiting):
                await self._sample(pid, start.env, job, ("ray", *_rays_modules(kind, start.env)))

    async def _sample(self, pid: int, env: dict[str, str], job: str, warm_modules: Sequence[str]) -> None:
        if len(self._sampled) >= MOST_SAMPLED or job in self._sharing.board.advice:
            return
        self._sampled.add(pid)
        try:
            seconds = await advice.time_imports(pid, env.get("PYTHONPATH", ""))
        finally:
            self._sampled.discard(pid)
        if text := advice.advice(seconds, warm_modules, self._preload):
            self._sharing.add(Board(advice={job: text}))
            self._give_advice()

    def _give_advice(self) -> None:
        """The head's output is the one that people read."""
        known = self._sharing.board.advice if self._context.snapshot.is_head else {}
        for job in known.keys() - self._advised:
            self._context.journal.say(known[job])
        self._advised = set(known)


def _drop(reason: str) -> None:
    """Nobody waits for it, and it is not worth doing late."""


def _for_workers(known: dict[str, Kind], base: dict[str, str]) -> list[Wanted | str]:
    """For each kind its twins, or why it can have none here. It blocks."""
    found: list[Wanted | str] = []
    for key, kind in sorted(known.items(), key=lambda item: -item[1].of_the_user):
        env = {name: value for name, value in (base | kind.env).items() if value is not None}
        if kind.cwd and not Path(kind.cwd).is_dir():
            found.append("the job's working_dir is not on this node yet")
        elif _has_customize(env):
            found.append("the job has a sitecustomize or usercustomize, which a twin would run")
        else:
            found.append(
                Wanted(
                    key=key,
                    title="Ray Train's actors" if kind.train else "the job's actors",
                    count=kind.count,
                    argv=(sys.executable, warm.worker_script(), _ROOM_FOR_A_TITLE),
                    env=in_job.early(env, is_worker=True),
                    cwd=kind.cwd,
                    rays_modules=_rays_modules(kind, env),
                )
            )
    return found


def _rays_modules(kind: Kind, env: dict[str, str]) -> tuple[str, ...]:
    """A `worker_process_setup_hook` is the user's code, and runs before the actor's class is loaded."""
    return ("ray.train",) if kind.train and warm.SETUP_HOOK not in env else ()


def _has_customize(env: dict[str, str]) -> bool:
    """Python runs these as it starts. It blocks."""
    folders = env["PYTHONPATH"].split(os.pathsep) if "PYTHONPATH" in env else []
    return any(any(Path(folder).glob(f"{name}customize*")) for folder in folders for name in ("site", "user"))
