"""The agent's part in warm starts: it learns from this node's workers, keeps twins, and answers each start."""

import asyncio
import contextlib
import functools
import hashlib
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from raybootd.agent import variables
from raybootd.agent.context import Context
from raybootd.agent.warm import choice, recipes, script
from raybootd.agent.warm.learning import Learning
from raybootd.agent.warm.recipes import Import, Recipe, Recipes
from raybootd.agent.warm.twins import Twin, Twins, Wanted
from raybootd.core.protocol.effects import Say
from raybootd.core.protocol.ray_names import RAYLET
from raybootd.host.threads import Lane
from raybootd.keeper import tree, wire
from raybootd.rayctl import handoff, no_node, warm
from raybootd.rayctl.rpc import RayError, Rpc
from raybootd.rayctl.work.connection import Connection
from raybootd.warm.library import stamp
from raybootd.warm.variables import AGENT, THREADS, overlay

PERIOD = 2.0
# All nodes together ask GCS for the recipes at most this often in a second.
READS_A_SECOND = 20
# A reason for a cold start is said again after this long.
SAID_FOR = 60.0
# A start that was offered a twin has called it by then.
OFFER_LIMIT = 15.0
# A cold worker needs longer than this to become its actor.
TOGETHER = 0.2
DRIVER = "the command"


class _Raylet(NamedTuple):
    node_id: str
    env: dict[str, str]
    logs: Path
    runs: Path


class WarmStarts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._socket = f"raybootd-{hashlib.sha256(bytes(context.folders.state)).hexdigest()[:16]}"
        self._twins = Twins(context.folders.state, self._say)
        self._learning = Learning(by_job=context.plan.mode == "serve")
        self._recipes: Recipes = {}
        self._shared: tuple[bytes, Recipes] = b"", {}
        self._raylet: _Raylet | None = None
        self._lane = Lane()
        self._unasked: dict[str, list[int]] = {}
        self._said: dict[str, float] = {}
        self.counts = Counter(
            {(process, kind): 0 for process in ("worker", "driver") for kind in ("warm", "cold")}
        )

    @property
    def idle(self) -> list[Twin]:
        return [twin for twin in self._twins.all if twin.is_free]

    def variables(self) -> dict[str, str]:
        """For a raylet, whose workers then call this agent as they start."""
        return {AGENT: self._socket} if self._context.plan.settings.warm_start else {}

    def _say(self, text: str) -> None:
        now = time.monotonic()
        self._said = {said: at for said, at in self._said.items() if now < at + SAID_FOR}
        if text not in self._said:
            self._said[text] = now
            self._context.journal.write(Say(text, shown=False))

    def _count(self, process: str, title: str, why_cold: str) -> None:
        self.counts[process, "cold" if why_cold else "warm"] += 1
        self._say(f"{title} starts cold: {why_cold}" if why_cold else f"{title} starts warm")

    # Keeping twins

    async def run(self) -> None:
        if not self._context.plan.settings.warm_start:
            return
        try:
            # Both are kept, since uvloop stops listening when they are collected.
            self._listener = wire.listen(self._socket)
            self._server = await asyncio.start_unix_server(self._answer, sock=self._listener, limit=1 << 22)
        except OSError as error:
            self._context.journal.say(f"workers will start cold: {error}", "warning")
        self._context.start(self._twins.watch_memory())
        self._context.start(self._keep_recipes())
        while True:
            await asyncio.sleep(PERIOD / 2)
            with contextlib.suppress(OSError):
                wanted = await self._lane.run(self._wanted_workers) + await self._wanted_driver()
                self._twins.keep_only(wanted)
                if kind := self._twins.next_to_make(wanted):
                    self._context.start(self._twins.make(kind))

    async def _keep_recipes(self) -> None:
        plan = self._context.plan
        # A TLS handshake for each read would cost an idle node, and GCS, more than all else.
        connect = functools.lru_cache(maxsize=1)(Connection)
        while True:
            await asyncio.sleep(max(PERIOD, max(plan.crowd, plan.maximum or 0) / READS_A_SECOND))
            with contextlib.suppress(OSError, RayError):
                raylet = await self._lane.run(self._find_raylet)
                own = await self._lane.run(self._learning.recipes, raylet.logs) if raylet else []
                self._recipes = recipes.merged(self._recipes, own, time.time())
                if gcs := self._gcs():
                    await self._share(connect(gcs))

    async def _share(self, gcs: Connection) -> None:
        version, text = await warm.read_recipes(gcs, self._shared[0])
        shared = self._shared[1] if text is None else recipes.merged({}, recipes.decode(text), time.time())
        self._shared = version, shared
        self._recipes = recipes.merged(shared, self._recipes.values(), time.time())
        if self._recipes and self._recipes != shared:
            await warm.write_recipes(gcs, recipes.encode(self._recipes))

    def _gcs(self) -> Rpc | None:
        assignment = self._context.snapshot.assignment
        return self._context.gcs(assignment.session) if assignment and assignment.session else None

    def _find_raylet(self) -> _Raylet | None:
        """The last one that this node has had. It blocks."""
        progress = handoff.read_progress(self._context.folders.state / "ray")
        if not (progress and progress.node_id) or (self._raylet and self._raylet.node_id == progress.node_id):
            return self._raylet
        env = tree.environment(pid) if (pid := progress.pids.get(RAYLET)) else {}
        if env.get(AGENT) == self._socket:
            logs = Path(progress.logs)
            self._raylet = _Raylet(progress.node_id, env, logs, warm.folder_of_runs(logs))
            self._twins.pause()
        return self._raylet

    def _wanted_workers(self) -> list[Wanted]:
        """Ray Train's helpers start together with its workers, and take the same twins. It blocks."""
        if not (raylet := self._raylet) or self._context.snapshot.report.quarantine:
            return []
        known = sorted(self._recipes.values(), key=lambda recipe: recipe.actor_class != warm.TRAIN_WORKER)
        helpers = [recipe for recipe in known if recipe.actor_class in warm.HELPERS]
        wanted = []
        for recipe in known:
            env = {name: value for name, value in (raylet.env | recipe.env).items() if value is not None}
            if recipe.actor_class not in warm.HELPERS and not _runs_users_code(env):
                alike = (one for one in helpers if (one.job, one.env) == (recipe.job, recipe.env))
                beside = list(alike) if recipe.actor_class == warm.TRAIN_WORKER else []
                helpers = [one for one in helpers if one not in beside]
                count = recipe.count + sum(one.count for one in beside)
                python, title = (sys.executable,), recipe.actor_class
                wanted.append(
                    Wanted(
                        recipe.key,
                        title,
                        count,
                        python,
                        warm.worker_script(),
                        None,
                        env,
                        recipe.imports,
                        recipe.run[1],
                        raylet.runs,
                    )
                )
        return wanted

    async def _wanted_driver(self) -> list[Wanted]:
        """On each node that may become head, once the first attempt is well under way."""
        context = self._context
        plan, rank = context.plan, context.me.rank
        if not (plan.mode == "run" and plan.settings.retries and rank is not None and rank < plan.voters):
            return []
        if not self._raylet or not variables.ray_endpoints(context) or sys.stderr.isatty():
            # Between two heads, the twin that there is stays.
            return [twin.wanted for twin in self._twins.all if twin.wanted.key == DRIVER][:1]
        env = variables.for_the_command(context)
        env.pop(no_node.VARIABLE, None)
        return await self._lane.run(_driver, plan.command, env)

    # Starts

    def take_driver(self) -> str | None:
        """The socket of the command's twin, for the keeper."""
        self._twins.pause()
        twin = next((twin for twin in self.idle if twin.wanted.key == DRIVER), None)
        if twin:
            self._offer(twin, functools.partial(self._count, "driver", DRIVER))
        elif self._context.plan.settings.warm_start:
            self._count("driver", DRIVER, "it has no twin")
        return twin.socket if twin else None

    def _offer(self, twin: Twin, answer: Callable[[str], None]) -> None:
        twin.answer = answer
        asyncio.get_running_loop().call_later(OFFER_LIMIT, self._twins.end, twin)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            pid = wire.peer(writer.get_extra_info("socket"))
            match json.loads(await reader.readline()):
                case {"imported": seen}:
                    self._learning.imported(pid, msgspec.convert(seen, Import))
                case {"start": {"argv": argv, "env": env}}:
                    self._twins.pause()
                    try:
                        offer = await self._start_worker(pid, argv, env)
                    except choice.Cold as reason:
                        offer = None
                        self._count("worker", "a worker", str(reason))
                    writer.write(json.dumps(offer).encode() + b"\n")

    async def _start_worker(self, pid: int, argv: list[str], env: dict[str, str]) -> dict[str, Any]:
        raylet, gcs, job = (
            await self._lane.run(self._find_raylet),
            self._gcs(),
            env.get(warm.JOB_VARIABLE, ""),
        )
        if not raylet or not gcs or argv[:2] != [sys.executable, warm.worker_script()]:
            raise choice.Cold(
                "its Ray is still starting" if not (raylet and gcs) else "it runs another Python"
            )
        own = overlay(raylet.env, env)
        self._learning.started(pid, own, env)
        known = [recipe for recipe in self._recipes.values() if recipe.job in ("", job)]
        if not job or not self._free_twins([recipe for recipe in known if recipe.env == own]):
            if job:
                self._context.start(self._learn_run(pid, gcs, job, raylet.node_id))
            raise choice.Cold("no twin is ready for its job and runtime environment")
        try:
            waiting = await warm.waiting_actors(gcs, job, raylet.node_id)
            self._learning.may_be_of_run(pid, run := warm.run_of(waiting))
            recipe = choice.choose(known, own, waiting)
        except RayError as error:
            raise choice.Cold(f"GCS does not say what it is for: {error}") from None
        fitting = [
            one
            for one in known
            if one.env == own
            and (one.imports == recipe.imports if recipe else one.actor_class == warm.TRAIN_WORKER)
        ]
        twins, kept_for_workers = (
            self._free_twins(fitting),
            0 if recipe else sum(one.count for one in fitting),
        )
        if len(twins) <= kept_for_workers:
            raise choice.Cold("all of its twins are taken")
        twin = twins[0]
        title, successor = f"a worker for {recipe.actor_class if recipe else 'a helper of Ray'}", twin.pid
        self._learning.started(successor, own, env)
        self._learning.may_be_of_run(successor, run)
        self._offer(twin, functools.partial(self._count, "worker", title))
        return {"twin": twin.socket, "start": {"is_helper": recipe is None, "run": run}}

    async def _learn_run(self, pid: int, gcs: Rpc, job: str, node_id: str) -> None:
        """Workers that start together share one question to GCS."""
        self._unasked.setdefault(job, []).append(pid)
        if len(self._unasked[job]) == 1:
            await asyncio.sleep(TOGETHER)
            pids = self._unasked.pop(job)
            with contextlib.suppress(RayError):
                run = warm.run_of(await warm.waiting_actors(gcs, job, node_id))
                for one in pids:
                    self._learning.may_be_of_run(one, run)

    def _free_twins(self, of: list[Recipe]) -> list[Twin]:
        keys = {recipe.key for recipe in of}
        return [twin for twin in self.idle if twin.wanted.key in keys]


def _driver(command: tuple[str, ...], env: dict[str, str]) -> list[Wanted]:
    if _runs_users_code(env) or (at := script.split(command, env)) is None:
        return []
    imports = script.leading_imports(command[at], stamp(command[at]))
    threads = env.get(THREADS)
    imports = tuple(msgspec.structs.replace(wanted, threads=threads) for wanted in imports)
    wanted = Wanted(DRIVER, DRIVER, 1, command[:at], command[at], command[at + 1 :], env, imports)
    return [wanted] if warm.is_worth_a_twin(imports) else []


def _runs_users_code(env: dict[str, str]) -> bool:
    """Python would run these as the twin starts."""
    folders = env.get("PYTHONPATH", "").split(os.pathsep) if "PYTHONPATH" in env else []
    return any(any(Path(folder).glob(f"{name}customize*")) for folder in folders for name in ("site", "user"))
