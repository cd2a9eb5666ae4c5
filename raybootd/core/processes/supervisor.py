"""One policy for every child of the keeper: Ray, sidecars, the log copier, hooks and the command.

    ABSENT --start--> STARTING --> RUNNING --exits--> ENDED --stop--> SWEEPING --> ABSENT
                                      '--stop--> STOPPING --its group is gone, or its grace is over--'

The calls are level-triggered: a caller says at each step what it wants, and the child moves towards it.
"""

import enum
import signal
from collections.abc import Mapping

from raybootd.core.processes.backoff import Backoff
from raybootd.core.protocol.effects import Signal, Spawn, Sweep
from raybootd.core.protocol.events import Child
from raybootd.core.protocol.messages import Fault
from raybootd.core.state import State
from raybootd.core.units import show_exit, signal_name


class Stage(enum.Enum):
    ABSENT = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()
    STOPPING = enum.auto()
    ENDED = enum.auto()
    SWEEPING = enum.auto()


class Supervisor:
    def __init__(self, state: State) -> None:
        self._state = state
        self.children: Mapping[str, Child] = {}
        self._starting: set[str] = set()
        self._sweeping: set[str] = set()
        self._kill_at: dict[str, float] = {}
        self._due: dict[str, float] = {}
        self._backoffs = {"ray": state.saved.ray_backoff, "ray-head": state.saved.head_ray_backoff}

    def changed(self, children: Mapping[str, Child]) -> None:
        self.children = children
        self._starting -= children.keys()
        for name, child in children.items():
            if child.sweeping:  # perhaps on the word of an earlier agent
                self._sweep(name, gpus=False)

    def swept(self, name: str) -> None:
        self._sweeping.discard(name)

    def stage(self, name: str) -> Stage:
        child = self.children.get(name)
        if name in self._sweeping:
            return Stage.SWEEPING
        if child is None:
            return Stage.STARTING if name in self._starting else Stage.ABSENT
        if name in self._kill_at:
            return Stage.STOPPING
        return Stage.RUNNING if child.status is None else Stage.ENDED

    def start(self, spawn: Spawn) -> None:
        """Does nothing unless the child is absent."""
        if self.stage(spawn.name) is Stage.ABSENT:
            self._starting.add(spawn.name)
            self._state.do(spawn)

    def stop(self, name: str, grace: float = 0.0, gpus: bool = False) -> bool:
        """SIGTERM if there is a grace, and then SIGKILL for all that came from it. True once nothing is left."""
        state, stage = self._state, self.stage(name)
        if stage is Stage.RUNNING and grace:
            self._kill_at[name] = state.now + grace
            state.do(Signal(name, signal.SIGTERM))
            stage = Stage.STOPPING
        if stage is Stage.STOPPING:
            child = self.children[name]
            if (child.status is not None and not child.group_lives) or state.passed(self._kill_at[name]):
                self._sweep(name, gpus)
        elif stage in (Stage.RUNNING, Stage.ENDED):
            self._sweep(name, gpus)
        return stage is Stage.ABSENT

    def _sweep(self, name: str, gpus: bool) -> None:
        if name not in self._sweeping:
            self._sweeping.add(name)
            self._kill_at.pop(name, None)
            self._state.do(Sweep(name, gpus))

    # Restarts

    def is_due(self, name: str) -> bool:
        """Whether its wait after a failure is over."""
        return self._state.passed(self._due.get(name, 0.0))

    def began(self, name: str) -> None:
        """From now on, staying up counts towards a shorter wait."""
        self._backoffs.setdefault(name, Backoff()).started = self._state.now

    def failed(self, name: str, fault: Fault, limit: int | None = None, is_ray: bool = False) -> Fault | None:
        """Note the fault, and set the time of the next start. Returns the fault if no restart is left."""
        state, backoff = self._state, self._backoffs.setdefault(name, Backoff())
        if limit is not None and backoff.restarts >= limit:
            return state.note(fault, f"given up after {limit} restarts")
        delay = backoff.next_delay(state.now)
        self._due[name] = state.now + delay
        state.count_restart(fault.process, restart_cause(fault), whole_node=is_ray)
        state.note(
            fault, f"starting {'Ray' if is_ray else 'it'} again" + (f" in {delay:.0f}s" if delay else "")
        )
        return None

    def exit_fault(self, name: str, process: str, spoken: str) -> Fault:
        """How that child has ended."""
        child = self.children[name]
        assert child.status is not None
        code, number = (child.status, None) if child.status >= 0 else (None, signal_name(-child.status))
        text = (
            f"{spoken} cannot start: {child.error}" if child.error else f"{spoken} {show_exit(child.status)}"
        )
        return Fault(
            self._state.name, process, text, code=code, signal=number, log=child.log, log_tail=child.log_tail
        )


def restart_cause(fault: Fault) -> str:
    """The label under which the metrics count it."""
    if fault.oom:
        return "oom"
    if fault.signal:
        return "signal"
    if fault.code is not None:
        return "exit"
    return "frozen" if fault.lag else "other"
