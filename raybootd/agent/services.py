"""Set-up lines, sidecars and probes: the user's, and raybootd's own log copier and MLflow logger."""

import asyncio
import os
import signal
import sys
import time
from collections import Counter
from urllib.parse import urlsplit

import aiohttp

from raybootd.agent.node import Node
from raybootd.config.settings import Extras
from raybootd.core.backoff import Backoff
from raybootd.core.hostlist import join_port
from raybootd.core.messages import Fault
from raybootd.core.silence import Probe
from raybootd.core.units import show_exit, signal_name
from raybootd.host.addresses import LOOPBACK
from raybootd.net import probes
from raybootd.rayctl import environment, logs
from raybootd.sidecars import log_job

PREFIX = "sidecar-"
LOG_SYNC = PREFIX + "raybootd-logs"
MLFLOW = PREFIX + "raybootd-mlflow"
STOP_GRACE = {MLFLOW: 10.0}
USUAL_STOP_GRACE = 1.0
FLUSH_LIMIT = 10.0
# Once the destination has hung, until it answers again.
HUNG_FLUSH_LIMIT = 2.0
PROBE_TIMEOUT = 3.0
PROBE_PERIOD_FAILING = 0.25
PROBE_PERIOD = 2.0
FAILURES_TO_UNREADY = 3


class Services:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._backoffs: dict[str, Backoff] = {}
        self._due: dict[str, float] = {}
        self._stopping = False
        self._flush_limit = FLUSH_LIMIT
        self.log_job = log_job.LogJob(node.folder)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._set_up())
            tasks.create_task(self._probe())
            with self._node.changed.listen() as changes:
                while True:
                    await self._keep_sidecars()
                    await changes.wait(0.25 if self._due else None)

    def _role(self) -> str | None:
        node = self._node
        if node.keeper.recall("term", object, None):
            return "head"
        return "worker" if node.place and node.place.role == "worker" else None

    def _extras(self) -> Extras:
        settings = self._node.plan.settings
        return {"head": settings.head, "worker": settings.worker}.get(self._role() or "", Extras())

    def _env(self) -> dict[str, str]:
        return environment.inherited(os.environ) | self._node.cluster_env()

    # Set-up

    async def _set_up(self) -> None:
        node, settings = self._node, self._node.plan.settings
        lines = {"all": settings.setup, "head": settings.head.setup, "worker": settings.worker.setup}
        node.set_up |= {role for role, line in lines.items() if not line}
        while not node.failure:
            node.changed()
            await node.changed.until(lambda: {"all", self._role() or "all"} - node.set_up)
            role = "all" if "all" not in node.set_up else str(self._role())
            name = "setup" if role == "all" else f"setup-{role}"
            log = node.logs / f"{name}.log"
            node.set_unready("setup", "its set-up is running")
            await node.keeper.spawn(name, ["/bin/sh", "-c", str(lines[role])], self._env(), log)
            await node.keeper.ended(name)
            node.set_unready("setup", "")
            if status := node.keeper.children[name].status:
                tail = logs.tail(log)
                text = f"the set-up {show_exit(status)}" + (f": {tail[-1]}" if tail else "")
                node.fail(node.note(_fault(node, "setup", text, status, name, minor=False)), leave=True)
            else:
                node.set_up.add(role)
                node.keeper.remember("set_up", node.set_up)
                node.reached("set-up")

    # Sidecars

    def _wanted(self) -> dict[str, list[str]]:
        node, settings = self._node, self._node.plan.settings
        wanted = {}
        if settings.log_dir and (node.place or node.outcome or node.failure):
            self.log_job.describe(log_job.Job(node.plan.cluster, node.name, str(node.logs), str(node.temp)))
            wanted[LOG_SYNC] = [
                sys.executable,
                "-P",
                "-m",
                "raybootd.sidecars.log_sync",
                str(node.folder),
                settings.log_dir,
            ]
        if self._stopping or node.failure or "all" not in node.set_up:
            return wanted
        lines = dict(settings.sidecar) | dict(self._extras().sidecar if self._role() in node.set_up else ())
        wanted |= {PREFIX + name: ["/bin/sh", "-c", line] for name, line in lines.items()}
        if settings.mlflow and node.ray.metrics_port:
            url = f"http://{join_port(node.address, node.ray.metrics_port)}/metrics"
            wanted[MLFLOW] = [sys.executable, "-P", "-m", "raybootd.sidecars.mlflow_metrics", url, node.name]
        return wanted

    async def _keep_sidecars(self) -> None:
        node, keeper, wanted = self._node, self._node.keeper, self._wanted()
        running = {name: child for name, child in keeper.children.items() if name.startswith(PREFIX)}
        await asyncio.gather(
            *(self._stop(name) for name, child in running.items() if child.note != wanted.get(name))
        )
        self._due = {name: due for name, due in self._due.items() if name in wanted}
        for name, argv in wanted.items():
            child, backoff = keeper.children.get(name), self._backoffs.setdefault(name, Backoff())
            if child and child.status is not None:
                delay, short = backoff.next_delay(time.monotonic()), name.removeprefix(PREFIX)
                fault = _fault(
                    node,
                    short,
                    f"the sidecar {short} {show_exit(child.status)}",
                    child.status,
                    name,
                    minor=True,
                )
                node.note(fault, "starting it again" + (f" in {delay:.0f}s" if delay else ""))
                node.count_restart(short, "signal" if fault.signal else "exit")
                self._due[name] = time.monotonic() + delay
                await keeper.sweep(name)
            if name not in keeper.children and time.monotonic() >= self._due.get(name, 0):
                self._due.pop(name, None)
                backoff.started = time.monotonic()
                await keeper.spawn(name, argv, self._env(), node.logs / f"{name}.log", note=argv)

    async def _stop(self, name: str) -> None:
        keeper = self._node.keeper
        keeper.signal(name, signal.SIGTERM)
        await keeper.ended(name, STOP_GRACE.get(name, USUAL_STOP_GRACE))
        await keeper.sweep(name)

    async def stop(self) -> None:
        """All but the log copier, which has their last words to copy."""
        self._stopping = True
        self._node.changed()
        children = self._node.keeper
        await self._node.changed.until(
            lambda: not any(n.startswith(PREFIX) and n != LOG_SYNC for n in children.children)
        )

    async def flush_logs(self) -> None:
        """Returns once all that was logged so far has been copied, or the destination has had its time."""
        node = self._node
        if not node.plan.settings.log_dir:
            await asyncio.to_thread(log_job.prune, node.temp)
            return
        request, deadline = self.log_job.request_flush(), time.monotonic() + self._flush_limit
        node.changed()
        while (state := self.log_job.state()).flushed != request:
            if time.monotonic() >= deadline:
                node.journal.say(
                    f"the last logs did not reach {node.plan.settings.log_dir} in time",
                    "warning",
                )
                self._flush_limit = HUNG_FLUSH_LIMIT
                return
            await asyncio.sleep(0.02)
        self._flush_limit = FLUSH_LIMIT
        if state.error:
            node.journal.say(f"logs are not reaching {node.plan.settings.log_dir}: {state.error}", "warning")

    # Probes

    async def _probe(self) -> None:
        node = self._node
        passed: set[str] = set()
        failures: Counter[str] = Counter()
        while True:
            wanted = dict(node.plan.settings.probe) | dict(self._extras().probe)
            for source in [s for s in node.unready if s.startswith("probe ") and s[6:] not in wanted]:
                node.set_unready(source, "")
            for name in wanted.keys() - passed:
                node.set_unready(
                    f"probe {name}",
                    node.unready.get(f"probe {name}") or f"the probe {name} has not answered yet",
                )
            problems = await asyncio.gather(*(self._try(name, url) for name, url in wanted.items()))
            for (name, url), problem in zip(wanted.items(), problems, strict=True):
                failures[name] = failures[name] + 1 if problem else 0
                if not problem:
                    passed.add(name)
                if not problem or name not in passed or failures[name] >= FAILURES_TO_UNREADY:
                    node.set_unready(f"probe {name}", problem and f"the probe {name} ({url}) {problem}")
            role = self._role()
            period = None if not wanted else PROBE_PERIOD_FAILING if wanted.keys() - passed else PROBE_PERIOD
            await node.changed.until(lambda: self._role() != role, period)

    async def _try(self, name: str, url: str) -> str:
        """What is wrong; empty if nothing. With no host in the URL, loopback and this node's address are tried."""
        parts, began, problem = urlsplit(url), time.monotonic(), ""
        for host in (
            [parts.hostname]
            if parts.hostname
            else filter(None, dict.fromkeys([LOOPBACK, self._node.address]))
        ):
            if parts.scheme == "tcp":
                found = await probes.connect(host, parts.port or 0, PROBE_TIMEOUT)
                problem = "" if found is Probe.ACCEPTS_BUT_NO_REPLY else "does not answer"
            else:
                netloc = parts.netloc if parts.hostname else join_port(host, parts.port or 80)
                problem = await _get(parts._replace(netloc=netloc).geturl())
            if problem != "does not answer":
                break
        self._node.probe_seconds[name] = time.monotonic() - began
        return problem


async def _get(url: str) -> str:
    try:
        async with aiohttp.request(
            "GET", url, timeout=aiohttp.ClientTimeout(PROBE_TIMEOUT), allow_redirects=False
        ) as response:
            return "" if response.status < 400 else f"answers {response.status}"
    except (aiohttp.ClientError, OSError):
        return "does not answer"


def _fault(node: Node, process: str, text: str, status: int, child: str, minor: bool) -> Fault:
    log = node.logs / f"{child}.log"
    code, name = (status, None) if status >= 0 else (None, signal_name(-status))
    return Fault(
        node.name, process, text, code=code, signal=name, minor=minor, log=str(log), log_tail=logs.tail(log)
    )
