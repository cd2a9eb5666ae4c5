"""What all of the core's deciders know of this node, and how they speak, wait and note faults."""

import math
import signal
import zlib

from msgspec import Struct
from msgspec.structs import replace

from raybootd.core.protocol.effects import CallHook, Effect, FlushLogs, Level, Record, Say
from raybootd.core.protocol.identity import Config, Identity
from raybootd.core.protocol.messages import Fault, Outcome, Phase, Report
from raybootd.core.saved import Saved
from raybootd.errors import UNAVAILABLE

KEPT_FAULTS = 8
# Before a launcher's SIGKILL, this long is kept for telling the outcome and copying the logs.
TIME_TO_LEAVE = 5.0


class RayState(Struct, frozen=True):
    phase: Phase = "waiting"
    node_id: str = ""
    raylet_port: int = 0
    metrics_port: int = 0


class State:
    """Each group of fields below has one writer, which its comment names."""

    def __init__(self, me: Identity, config: Config, saved: Saved) -> None:
        self.me, self.config, self.saved = me, config, saved
        # `node`: the monotonic and the wall time of this step, the keeper's stop signal, and when SIGKILL follows that.
        self.now = self.wall = 0.0
        self.stop_signal = 0
        self.killed_after: float | None = None
        self.logs_flushed = 0
        self.rdma_ports = ""
        self.profile, self.has_former_secret = config.profile, False
        # `vote`: why this voter could not use the head store.
        self.store_problem = ""
        # `follow`: the life of a head that has said that it is a voter no longer.
        self.retired_head = ""
        # `follow`: a poll on the head is open, or has just been answered.
        self.in_touch = False
        # `follow`: until then, trouble with Ray is put down to this node's having been cut off.
        self.ignore_ray_faults_until = 0.0
        # `rays`: this node's own Ray, the last roll call that it has answered, and features that this Ray rules out.
        self.ray = RayState()
        self.roll = 0
        self.ray_limits = ""
        # `life`: the node is on its way out, and has stopped its Ray for good.
        self.leaving = self.left = False
        # Any decider: what the node waits for, and reasons not to count as ready by their source.
        self.progress = "starting"
        # Why this voter takes no part in elections, which says more than that there is no head.
        self.cannot_vote = ""
        self.unready: dict[str, str] = {}
        self.probe_seconds: dict[str, float] = {}
        self.effects: list[Effect] = []
        self.wake_at = math.inf
        self.last_fault_said = ""
        self._last_fault_time = 0.0
        self._whole = False
        self._flushes = self._draws = 0

    @property
    def name(self) -> str:
        return self.saved.assignment.name if self.saved.assignment else self.me.hostname

    # Time

    def passed(self, deadline: float) -> bool:
        """Whether that time has come. If it has not, the core is woken when it does."""
        if self.now >= deadline:
            return True
        if deadline < self.wake_at:
            self.wake_at = deadline
        return False

    def grace(self, killed_after: float | None) -> float:
        """`--grace`, or as much of it as the launcher allows."""
        if killed_after is None:
            return self.config.grace
        return min(self.config.grace, max(killed_after - TIME_TO_LEAVE, 0.3 * killed_after))

    def draw(self) -> float:
        """A number from 0 to 1 that differs between nodes and between calls, and is the same in a replay."""
        self._draws += 1
        return zlib.crc32(f"{self._draws} {self.me.incarnation} {self._draws}".encode()) / 2**32

    # Speaking

    def do(self, effect: Effect) -> None:
        self.effects.append(effect)

    def say(self, message: str, level: Level = "info") -> None:
        self.do(Say(message, level))

    def record(
        self, kind: str, node: str | None, message: str, seconds_ago: float | None = None, user: str = ""
    ) -> None:
        self.do(record := Record(kind, node, message, seconds_ago, user))
        if self.config.on_event:
            self.do(CallHook(record))

    def journal_fault(self, entry: Say) -> None:
        self._whole = False
        self.do(entry)

    def journal_whole(self) -> None:
        """Journalled once after each trouble, however often this is called."""
        if not self._whole:
            self._whole = True
            self.do(Say("all is well", kind="whole", shown=False))

    def reached(self, phase: str) -> None:
        """A phase of the first bring-up has ended."""
        phases = self.saved.bring_up
        if phase not in phases and "ready" not in phases:
            phases[phase] = self.now - self.me.started - sum(phases.values())
            self.do(Say(phase, kind="phase", shown=False, seconds=phases[phase]))

    def flush_logs(self) -> int:
        """The logs are copied once `logs_flushed` has reached the number that this returns."""
        self._flushes += 1
        self.do(FlushLogs(self._flushes))
        return self._flushes

    # Faults

    def stamped(self, fault: Fault) -> Fault:
        """The head tells a node's faults apart by their times, so no two get the same."""
        self._last_fault_time = max(self.wall, self._last_fault_time + 1e-5)
        return replace(fault, time=self._last_fault_time)

    def say_fault(self, fault: Fault, consequence: str = "") -> Fault:
        fault, self.last_fault_said = self.stamped(fault), str(fault)
        message = f"{fault}; {consequence}" if consequence else str(fault)
        self.journal_fault(Say(message, "warning" if fault.minor else "error", "fault", fault=fault))
        return fault

    def tell_head(self, fault: Fault, noticed: float) -> None:
        waiting = self.saved.unreported
        if sum(other.minor == fault.minor for other, _ in waiting) < KEPT_FAULTS:
            waiting.append((fault, noticed))

    def note(self, fault: Fault, consequence: str = "") -> Fault:
        """Journal a fault, and queue it for the head."""
        fault = self.say_fault(fault, consequence)
        self.tell_head(fault, self.now)
        return fault

    def count_restart(self, process: str, cause: str, whole_node: bool = False) -> None:
        key = f"{'node' if whole_node else 'part'}|{process}|{cause}"
        self.saved.restarts[key] = self.saved.restarts.get(key, 0) + 1

    def fail(self, fault: Fault, leave: bool) -> None:
        """This node will run no Ray again. With `leave` it exits; else it stays to learn the outcome."""
        self.saved.failure = fault.text
        self.saved.exit_after_failure = Outcome(UNAVAILABLE, str(fault), fault) if leave else None

    def end(self, outcome: Outcome) -> None:
        self.saved.outcome = self.saved.outcome or outcome

    # What follows from all that

    def set_unready(self, source: str, reason: str) -> None:
        if reason:
            self.unready[source] = reason
        else:
            self.unready.pop(source, None)

    @property
    def is_unfit(self) -> bool:
        """It is quarantined, or about to be."""
        return self.saved.quarantine is not None or "health" in self.unready

    def not_ready(self) -> str:
        """Why this node is not ready; empty if it is."""
        saved, assignment = self.saved, self.saved.assignment
        if saved.failure or self.leaving or saved.outcome:
            return saved.failure or "stopping"
        if saved.quarantine:
            return f"quarantined: {saved.quarantine.reason}"
        if assignment is None or not (self.in_touch or self.ray.node_id):
            return self.progress
        if assignment.role == "spare":
            return "a spare, waiting for a place"
        if self.unready:
            return next(iter(self.unready.values()))
        if self.ray.phase != "up":
            return "waiting for the head's Ray" if self.ray.phase == "waiting" else f"Ray is {self.ray.phase}"
        if self.now < self.ignore_ray_faults_until and not self.in_touch:
            return self.progress
        return (
            "" if assignment.alive == self.ray.node_id else "Ray's node table does not show this node alive"
        )

    def report(self) -> Report:
        me, saved, ray, assignment = self.me, self.saved, self.ray, self.saved.assignment
        stop_signal = self.stop_signal or signal.SIGTERM * saved.stop_ordered
        domain, switch = saved.topology or ("", "")
        return Report(
            me.hostname,
            me.incarnation,
            saved.address,
            me.port,
            me.compatibility,
            rank=assignment.rank if me.rank is None and assignment else me.rank,
            rank_given=me.rank is None,
            phase="failed" if saved.failure else "left" if self.left else ray.phase,
            node_id=ray.node_id,
            raylet_port=ray.raylet_port,
            metrics_port=ray.metrics_port,
            unready=saved.failure or next(iter(self.unready.values()), ""),
            restarts=sum(n for key, n in saved.restarts.items() if key.startswith("node|")),
            drain=bool(assignment and assignment.drain),
            leaving=self.leaving,
            fault=saved.unreported[0][0] if saved.unreported else None,
            # The roll call is answered only with the last of the faults that it may have found.
            roll=self.roll if len(saved.unreported) < 2 else 0,
            stop_signal=stop_signal if self.config.mode == "run" else 0,
            run=assignment.run if assignment else "",
            bring_up=saved.bring_up if "ready" in saved.bring_up else None,
            killed_after=self.killed_after,
            remark=self.store_problem or self.ray_limits,
            suspicion=saved.suspicion,
            quarantine=saved.quarantine,
            domain=domain,
            switch=switch,
            rdma_ports=self.rdma_ports,
            listed_as=self.config.listed_as,
            voters=self.config.voter_names,
            profile=self.profile,
            has_former_secret=self.has_former_secret,
        )
