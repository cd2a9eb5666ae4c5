"""The cluster's history, as the head records it for `raybootd events` and for --on-event."""

from raybootd.core.cluster.member import Member
from raybootd.core.protocol.messages import ClusterState, Fault, Join, Outcome, Report
from raybootd.core.saved import HeadMemory
from raybootd.core.state import State

# Each voter reports the loss of the last head.
REPEAT_GAP = 30.0


class History:
    def __init__(self, state: State, memory: HeadMemory) -> None:
        self._state, self._memory = state, memory
        self._cluster_state: ClusterState | None = None
        self._ended = False
        self._last_lost_head = "", 0.0

    def reported(self, member: Member, before: Report | None, join: Join) -> None:
        state, name, report = self._state, member.name, join.report
        if before is None or before.incarnation != report.incarnation:
            if join.first:
                state.record("join", name, f"{name} joined, with rank {member.rank}")
        elif report.phase == "left" and before.phase != "left" and not self._ended:
            state.record("leave", name, f"{name} left")
        elif report.restarts > before.restarts:
            state.record("restart", name, f"Ray is started again on {name}")

    def fault(self, fault: Fault) -> None:
        state, (said, said_at) = self._state, self._last_lost_head
        if fault.text.startswith("the head's"):
            self._last_lost_head = str(fault), state.now
            if said == str(fault) and state.now < said_at + REPEAT_GAP:
                return
        if fault.minor or fault.blame == "command":
            state.record("fault", fault.node, str(fault))
        else:
            self.interrupted("fault", fault.node, str(fault), fault.lag)

    def interrupted(self, kind: str, node: str | None, message: str, seconds_ago: float = 0.0) -> None:
        self._memory.working = False
        self._state.record(kind, node, message, seconds_ago)

    def moving(self) -> None:
        """The head is moving on purpose, so the cluster is not to be called degraded for it."""
        self._cluster_state = None

    def follow(self, cluster: ClusterState, working: bool, progress: str, outcome: Outcome | None) -> None:
        if outcome and not self._ended:
            self._ended = True
            self._state.record("outcome", None, outcome.reason)
        # A new head is degraded only until the members have found it.
        if cluster == "degraded" and self._cluster_state == "ready":
            self.interrupted("degraded", None, f"the cluster is degraded: {progress}")
        self._cluster_state = cluster
        if working and not (self._memory.working or outcome):
            self._memory.working = True
            self._state.record("working", None, f"the cluster is working: {progress}")
