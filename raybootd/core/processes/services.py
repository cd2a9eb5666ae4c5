"""Set-up lines, sidecars and probes: the user's, and raybootd's own log copier and MLflow logger."""

from collections import Counter

from msgspec.structs import replace

from raybootd.core.hostlist import join_port
from raybootd.core.processes.supervisor import Stage, Supervisor
from raybootd.core.protocol.effects import RunProbes, Spawn
from raybootd.core.protocol.events import ProbesRan
from raybootd.core.protocol.identity import Audience
from raybootd.core.state import State

PREFIX = "sidecar-"
LOG_COPIER = PREFIX + "raybootd-logs"
MLFLOW = PREFIX + "raybootd-mlflow"
STOP_GRACE = {MLFLOW: 10.0}
USUAL_STOP_GRACE = 1.0
PROBE_PERIOD_FAILING = 0.25
PROBE_PERIOD = 2.0
FAILURES_TO_UNREADY = 3


def shell(line: str) -> tuple[str, ...]:
    return "/bin/sh", "-c", line


class Services:
    def __init__(self, state: State, supervisor: Supervisor) -> None:
        self._state, self._supervisor = state, supervisor
        config = state.config
        self._idle = not (
            config.setup or config.sidecars or config.probes or config.log_copier or config.mlflow_logger
        )
        # Set when the node leaves. The log copier stays, since it has the others' last words to copy.
        self.stopping = False
        self._probes: dict[str, str] = {}
        self._passed: set[str] = set()
        self._failures: Counter[str] = Counter()
        # None while a round of probes is under way.
        self._probe_at: float | None = 0.0

    @property
    def stopped(self) -> bool:
        return not any(name.startswith(PREFIX) and name != LOG_COPIER for name in self._supervisor.children)

    def start(self) -> None:
        """Called once the host has passed its checks. Ray waits for the set-up of its role."""
        saved, lines = self._state.saved, self._state.config.setup
        saved.set_up = sorted({*saved.set_up, *({"all", "head", "worker"} - lines.keys())})

    def decide(self) -> None:
        if self._idle and len(self._supervisor.children) < 2 and self.stopped:
            return
        saved = self._state.saved
        role: Audience = "all"
        if saved.leadership:
            role = "head"
        elif saved.assignment and saved.assignment.role == "worker":
            role = "worker"
        self._set_up(role)
        self._keep_sidecars(self._wanted(role))
        self._probe(role)

    def _set_up(self, role: Audience) -> None:
        """A set-up is never swept, so what it starts in the background lives as long as the node."""
        state, supervisor = self._state, self._supervisor
        audience: Audience = role if "all" in state.saved.set_up else "all"
        if state.saved.failure or audience in state.saved.set_up:
            state.set_unready("setup", "")
            return
        name = "setup" if audience == "all" else f"setup-{audience}"
        state.set_unready("setup", "its set-up is running")
        supervisor.start(Spawn(name, "helper", shell(state.config.setup[audience])))
        if supervisor.stage(name) is not Stage.ENDED:
            return
        if supervisor.children[name].status:
            fault = supervisor.exit_fault(name, "setup", "the set-up")
            said = "".join(f": {line}" for line in fault.log_tail[-1:])
            state.fail(state.note(replace(fault, text=fault.text + said)), leave=True)
        else:
            state.saved.set_up.append(audience)
            state.reached("set-up")

    def _wanted(self, role: Audience) -> dict[str, tuple[str, ...]]:
        state, config, saved = self._state, self._state.config, self._state.saved
        wanted = {}
        # The copies go under the node's name, which the head gives.
        if config.log_copier and (saved.assignment or saved.outcome or saved.failure or state.left):
            wanted[LOG_COPIER] = config.log_copier
        if self.stopping or saved.failure or "all" not in saved.set_up:
            return wanted
        for audience in ("all", role):
            if audience in saved.set_up:
                wanted |= {PREFIX + name: shell(line) for name, line in config.sidecars.get(audience, ())}
        if config.mlflow_logger and state.ray.metrics_port:
            url = f"http://{join_port(saved.address, state.ray.metrics_port)}/metrics"
            wanted[MLFLOW] = (*config.mlflow_logger, url, state.name)
        return wanted

    def _keep_sidecars(self, wanted: dict[str, tuple[str, ...]]) -> None:
        supervisor = self._supervisor
        for name, child in supervisor.children.items():
            if not name.startswith(PREFIX):
                continue
            stage = supervisor.stage(name)
            if child.argv != wanted.get(name) or stage is Stage.STOPPING:
                supervisor.stop(name, STOP_GRACE.get(name, USUAL_STOP_GRACE))
            elif stage is Stage.ENDED:
                short = name.removeprefix(PREFIX)
                fault = supervisor.exit_fault(name, short, f"the sidecar {short}")
                supervisor.failed(name, replace(fault, minor=True))
                supervisor.stop(name)
        for name, argv in wanted.items():
            if supervisor.stage(name) is Stage.ABSENT and supervisor.is_due(name):
                supervisor.began(name)
                supervisor.start(Spawn(name, "helper", argv))

    def _probe(self, role: Audience) -> None:
        state = self._state
        wanted = dict(state.config.probes.get("all", ())) | dict(state.config.probes.get(role, ()))
        if wanted != self._probes:
            for name in self._probes.keys() - wanted.keys():
                state.set_unready(f"probe {name}", "")
            for name in wanted:
                if name not in self._passed:
                    state.set_unready(f"probe {name}", f"the probe {name} has not answered yet")
            self._probes = wanted
        if wanted and self._probe_at is not None and state.passed(self._probe_at):
            self._probe_at = None
            state.do(RunProbes(tuple(wanted.items())))

    def probes_ran(self, ran: ProbesRan) -> None:
        """A probe that has passed once may fail twice in a row before the node counts as unready."""
        state = self._state
        state.probe_seconds |= ran.seconds
        for name, url in self._probes.items():
            if (problem := ran.problems.get(name)) is None:
                continue
            self._failures[name] = self._failures[name] + 1 if problem else 0
            if not problem:
                self._passed.add(name)
            if not problem or name not in self._passed or self._failures[name] >= FAILURES_TO_UNREADY:
                state.set_unready(f"probe {name}", problem and f"the probe {name} ({url}) {problem}")
        self._probe_at = state.now + (
            PROBE_PERIOD_FAILING if self._probes.keys() - self._passed else PROBE_PERIOD
        )
