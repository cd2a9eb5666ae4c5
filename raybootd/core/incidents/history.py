"""The head's account of what has happened: the verdict on each incident, and the events of `raybootd events`."""

from raybootd.core.incidents.verdict import Verdict
from raybootd.core.protocol import asks
from raybootd.core.protocol.effects import Say
from raybootd.core.protocol.messages import ClusterState
from raybootd.core.protocol.views import BlameView
from raybootd.core.turn import Turn

# Each voter reports the loss of the last head.
REPEAT_GAP = 30.0
# In a larger cluster, only the first fault of an incident is shown.
SHOWS_ALL_UP_TO = 64


class History:
    def __init__(self, turn: Turn, verdict: Verdict, working: bool) -> None:
        self._turn, self._verdict, self._working = turn, verdict, working
        self._cluster_state: ClusterState | None = None
        self._ended = False
        self._last_hearsay = "", 0.0

    def view(self) -> BlameView:
        verdict = self._verdict
        return BlameView(fault=verdict.fault, healed=verdict.healed, cause=verdict.cause(self._turn.now))

    def kept(self) -> dict[str, object]:
        return {"verdict": self._verdict, "working": self._working}

    def member_reported(self, ask: asks.MemberReported) -> bool:
        turn, name, before, report = self._turn, ask.name, ask.before, ask.join.report
        if before is None or before.incarnation != report.incarnation:
            if ask.join.first:
                turn.record("join", name, f"{name} joined, with rank {ask.rank}")
        elif report.phase == "left" and before.phase != "left" and not self._ended:
            turn.record("leave", name, f"{name} left")
        elif report.restarts > before.restarts:
            turn.record("restart", name, f"Ray is started again on {name}")
        return False

    def member_fault(self, ask: asks.MemberFault) -> None:
        turn, (said, said_at) = self._turn, self._last_hearsay
        fault = ask.fault if ask.fault.time else turn.stamped(ask.fault)
        self._verdict.note(fault, turn.now)
        if ask.hearsay:
            self._last_hearsay = str(fault), turn.now
        if not (ask.hearsay and said == str(fault) and turn.now < said_at + REPEAT_GAP):
            if fault.minor or fault.blame == "command":
                turn.record("fault", fault.node, str(fault))
            else:
                self.interrupted(asks.Interrupted("fault", fault.node, str(fault), fault.lag))
        first = self._verdict.fault is fault
        news = fault.node != turn.name and str(fault) != turn.seen.faults.last_said
        shown = news and (first or turn.seen.cluster.members <= SHOWS_ALL_UP_TO)
        turn.ask(asks.JournalFault(Say(str(fault), "error", "verdict" if first else "fault", shown, fault)))

    def interrupted(self, ask: asks.Interrupted) -> None:
        self._working = False
        self._turn.record(ask.kind, ask.node, ask.message, ask.seconds_ago)

    def attempt_began(self, ask: asks.AttemptBegan) -> None:
        self._verdict.spent = True

    def decide(self) -> None:
        turn, seen, cluster = self._turn, self._turn.seen, self._turn.seen.cluster
        if seen.ray.session and cluster.whole:
            self._verdict.whole(turn.now)
            turn.ask(asks.JournalWhole())
        if cluster.outcome and not self._ended:
            self._ended = True
            turn.record("outcome", None, cluster.outcome.reason)
        # A new head is degraded only until the members have found it, and one that moves on purpose not at all.
        if cluster.state == "degraded" and self._cluster_state == "ready" and not seen.succession.steps_aside:
            self.interrupted(
                asks.Interrupted("degraded", None, f"the cluster is degraded: {cluster.progress}")
            )
        self._cluster_state = cluster.state
        runs = seen.attempt.running and not seen.attempt.stall
        if runs and cluster.state == "ready" and cluster.whole and not self._working:
            self._working = True
            turn.record("working", None, f"the cluster is working: {cluster.progress}")
