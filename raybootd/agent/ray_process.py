"""One `ray start`: starting it, finding out what has gone wrong with it, and leaving a clean slate."""

import asyncio
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path

from msgspec import Struct

from raybootd.agent.node import Node
from raybootd.core.messages import Fault
from raybootd.core.silence import FROZEN_AFTER
from raybootd.core.units import show_exit, signal_name
from raybootd.host import addresses, gpus, limits, ports
from raybootd.keeper import tree
from raybootd.net import probes
from raybootd.rayctl import agents, arguments, environment, handoff, logs
from raybootd.rayctl.arguments import Kind
from raybootd.rayctl.handoff import GCS, OPTIONAL, RAYLET, Progress
from raybootd.rayctl.rpc import Rpc

EXAM_PERIOD = 5.0
GPU_RELEASE_LIMIT = 30.0
# Time for the starter to report an exit, which says more than a closed port.
EXIT_REPORT = 0.5
SERVERS = {RAYLET: "--node-manager-port", GCS: "--port"}
STARTER = "`ray start`"


class Launch(Struct):
    """What a later agent needs to adopt this Ray."""

    key: str
    kind: Kind
    session: str
    ports: dict[str, int]
    claims: list[str]
    oom_kills: int
    exits_seen: int = 0
    draining: bool = False
    # The raylet has drained and gone.
    drained: bool = False
    # GCS has opened the store, and this head has not been superseded.
    opened: bool = False


class RayProcess:
    def __init__(self, node: Node, name: str) -> None:
        self._node, self.name = node, name
        self._folder = node.folder / name
        self.temp = node.temp if name == "ray" else node.temp / "h"
        self._log = node.logs / f"{name}.log"
        self._claims = ports.Claims()
        self.launch: Launch | None = node.keeper.recall(name, Launch | None, None)
        self.progress = (self.launch and handoff.read_progress(self._folder)) or Progress()
        # Seconds for which each process has been found frozen, counted in exams.
        self._frozen: Counter[str] = Counter()
        if self.launch:
            for claim in self.launch.claims:
                self._claims.hold(claim)

    @property
    def ailing(self) -> bool:
        """The last exam found a process that did not answer."""
        return bool(self._frozen.keys() - set(OPTIONAL))

    def save(self) -> None:
        self._node.keeper.remember(self.name, self.launch)

    async def warm(self) -> None:
        """Have Ray imported, so that it starts the moment that it is wanted."""
        node = self._node
        child = node.keeper.children.get(self.name)
        if child and (child.status is not None or child.sweeping):
            await node.keeper.sweep(self.name)
        if self.name not in node.keeper.children:
            handoff.clear(self._folder)
            env = environment.for_ray(node.plan, node.keys.ray_token, node.loopback)
            # The last words are for people who read `ps`.
            argv = [
                sys.executable,
                "-P",
                "-m",
                "raybootd.rayctl.starter",
                str(self._folder),
                "ray",
                "start",
                "--block",
            ]
            await node.keeper.spawn(self.name, argv, env, self._log)

    async def start(
        self, kind: Kind, key: str, session: str, rank: int, gcs: str | None, env: dict[str, str]
    ) -> None:
        node = self._node
        await self.warm()
        self._claims.release()
        start = arguments.build(node.plan, kind, rank, node.name, node.address, self._claims)
        for text in start.moved:
            node.journal.say(text)
        head = node.place.lead.address if node.place else node.address
        env = env | start.env | environment.for_address(node.address, addresses.own().get(node.address), head)
        args = [*start.args, f"--temp-dir={self.temp}", *([f"--address={gcs}"] if gcs else [])]
        self.launch = Launch(key, kind, session, start.ports, self._claims.names, limits.oom_kills())
        self.save()
        handoff.write(self._folder, handoff.Orders(args, env, node.loopback, kind == "bare head"))

    async def stop(self) -> None:
        """Ends every process that came from this Ray, and waits until their GPU memory is free."""
        node = self._node
        child = node.keeper.children.get(self.name)
        had_gpus = self.launch and self.launch.kind != "bare head" and gpus.has_driver()
        pids = {p.pid for p in tree.leftovers(str(node.folder))} if had_gpus and child else set()
        await node.keeper.sweep(self.name)
        if gone := {pid for pid in pids if (process := tree.read(pid)) is None or process.state == "Z"}:
            await self._await_gpu_release(gone)
        self.launch, self.progress = None, Progress()
        self._frozen.clear()
        self._claims.release()
        self.save()

    async def _await_gpu_release(self, pids: set[int]) -> None:
        deadline = time.monotonic() + GPU_RELEASE_LIMIT
        while held := [gpu.index for gpu in (await gpus.query()).devices if pids.intersection(gpu.pids)]:
            if time.monotonic() >= deadline:
                self._node.journal.say(
                    f"processes that have ended still hold memory on GPUs {held}", "warning"
                )
                return
            await asyncio.sleep(0.2)

    def news(self) -> list[tuple[Fault, bool]]:
        """Processes that have ended since the last call, each with whether it is started again in place."""
        assert self.launch
        self.progress = handoff.read_progress(self._folder) or self.progress
        exits = self.progress.exits[self.launch.exits_seen :]
        found = [(self._ended(exit.process, exit.status), exit.restarted) for exit in exits]
        if exits:
            self.launch.exits_seen += len(exits)
            self.save()
        child = self._node.keeper.children.get(self.name)
        if child is None or child.status is not None:
            found.append((self._starter_ended(child.status if child and child.status else 1), False))
        return found

    def _starter_ended(self, status: int) -> Fault:
        tail = logs.tail(self._log)
        cause = f": {logs.last_error(tail)}" if status > 0 and tail and not self.progress.node_id else ""
        return self._fault("ray start", f"{STARTER} {show_exit(status)}{cause}", status, self._log)

    def _ended(self, process: str, status: int | None) -> Fault:
        if process == RAYLET and (status or 0) >= 0 and (agent := logs.failed_agent(self.progress.logs)):
            process, status = agent, None
        log = logs.log_of(process, self.progress.logs)
        if not status and logs.mentions_sigterm(log):
            status = -signal.SIGTERM
        if self._frozen[process] >= FROZEN_AFTER:
            return self._frozen_fault(process)
        how = "ended" if status is None else show_exit(status)
        return self._fault(process, f"{logs.spoken(process)} {how}", status, log)

    async def until_closed(self, name: str) -> Fault | None:
        """Returns once that server has closed its port. After SIGTERM, GCS does so and lives on for a minute."""
        launch, pid = self.launch, self.progress.pids[name]
        assert launch
        await probes.until_closed(self._node.address, launch.ports[SERVERS[name]])
        await asyncio.sleep(EXIT_REPORT)
        if self.launch is not launch or self.progress.pids.get(name) != pid:
            return None
        if name == GCS and launch.kind == "bare head":
            tree.kill(filter(None, [tree.read(pid)]))  # the starter reports it, and starts it again
            return None
        return self._ended(name, None)

    def _fault(
        self, process: str, text: str, status: int | None, log: Path | None, lag: float = 0.0
    ) -> Fault:
        assert self.launch
        kills, before = limits.oom_kills(), self.launch.oom_kills
        oom = status == -signal.SIGKILL and kills > before
        self.launch.oom_kills = kills
        return Fault(
            self._node.name,
            process,
            text + limits.BY_OOM_KILLER * oom,
            code=status if status is not None and status >= 0 else None,
            signal=signal_name(-status) if status is not None and status < 0 else None,
            oom="kernel" if oom else None,
            minor=process in OPTIONAL,
            lag=lag,
            log=str(log) if log else None,
            log_tail=logs.tail(log),
        )

    def _frozen_fault(self, process: str) -> Fault:
        lag = self._frozen.pop(process, 0)
        log = logs.log_of(process, self.progress.logs)
        return self._fault(process, f"{logs.spoken(process)} froze", None, log, lag)

    def declared_dead(self) -> Fault:
        if self._frozen[RAYLET]:
            return self._frozen_fault(RAYLET)
        return self._fault(
            RAYLET, "Ray declared this node dead", None, logs.log_of(RAYLET, self.progress.logs)
        )

    async def examine(self, patient: bool = True) -> Fault | None:
        """Look for frozen processes. Call every EXAM_PERIOD; without `patient`, a stopped one counts at once."""
        launch, progress = self.launch, self.progress
        assert launch
        if (child := self._node.keeper.children.get(self.name)) and _stopped(child.pid):
            os.kill(child.pid, signal.SIGCONT)
        pids = progress.pids | (agents.of_raylet(progress.pids[RAYLET]) if RAYLET in progress.pids else {})
        stopped = {name for name, pid in pids.items() if _stopped(pid)}
        servers = SERVERS if progress.node_id else {}
        asked = [name for name in servers if name in pids and name not in stopped]
        answers = await asyncio.gather(*(self._healthy(name, launch.ports[servers[name]]) for name in asked))
        mute = {name for name, healthy in zip(asked, answers, strict=True) if not healthy}
        self._frozen = Counter({name: self._frozen[name] + int(EXAM_PERIOD) for name in stopped | mute})
        for name in sorted(stopped | mute, key=lambda name: name != GCS):
            if self._frozen[name] >= FROZEN_AFTER and (
                name in OPTIONAL or (name == GCS and launch.kind == "bare head")
            ):
                os.kill(pids[name], signal.SIGKILL)  # the starter reports it, and starts it again
            elif self._frozen[name] >= FROZEN_AFTER or (
                not patient and name in stopped and name not in OPTIONAL
            ):
                return self._frozen_fault(name)
        if progress.logs and progress.node_id and not Path(progress.logs).with_name("sockets").exists():
            text = f"Ray's sockets in {self.temp} were deleted, as by a temp cleaner"
            return self._fault("temp folder", text, None, None)
        return None

    async def _healthy(self, name: str, port: int) -> bool:
        began = time.monotonic()
        healthy = await Rpc(self._node.address, port).healthy(EXAM_PERIOD * 0.9)
        self._node.probe_seconds[name] = time.monotonic() - began
        return healthy


def _stopped(pid: int) -> bool:
    process = tree.read(pid)
    return process is not None and process.state == "T"
