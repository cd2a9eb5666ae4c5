"""The head's say on who is quarantined: never more than half of the nodes for one kind of finding."""

from collections import defaultdict

from raybootd.core.cluster.member import Member
from raybootd.core.cluster.roster import Roster
from raybootd.core.health.own import too_many
from raybootd.core.protocol.findings import Quarantine
from raybootd.core.protocol.messages import Fault
from raybootd.core.saved import HeadMemory
from raybootd.core.state import State

STRIKES = 3
REPEATED = "repeated failures"


class Quarantines:
    def __init__(self, state: State, roster: Roster, memory: HeadMemory) -> None:
        self._state, self._roster, self._memory = state, roster, memory
        # The ranks that are out, or ordered out, for each kind of finding.
        self._out: dict[str, set[int]] = defaultdict(set)
        self._spared: dict[int, Member] = {}
        self._undecided: dict[int, Member] = {}

    @property
    def remark(self) -> str:
        """For the progress line."""
        member = next(iter(self._spared.values()), None)
        return f"; {member.name} and its like stay in, since {too_many(member.spared)}" if member else ""

    @property
    def standing_fault(self) -> Fault | None:
        """Of a node that was spared and is in use. It can fail one attempt after another, with no new finding."""
        for member in self._spared.values():
            if member.seated and (found := member.report.suspicion):
                return self._state.stamped(Fault(member.name, found.kind, found.reason))
        return None

    def reported(self, member: Member) -> None:
        report = member.report
        if report.quarantine:
            member.ordered_out = None
        if not (report.suspicion and report.suspicion.kind == member.spared):
            member.spared = ""
            self._spared.pop(member.rank, None)
        out = report.quarantine or member.ordered_out
        for kind, ranks in self._out.items():
            if member.rank in ranks and not (out and out.kind == kind):
                ranks.remove(member.rank)
        if out:
            self._out[out.kind].add(member.rank)
        elif report.suspicion and not member.spared:
            self._undecided[member.rank] = member

    def decide(self) -> None:
        """Call only once the members have found their way back, or those that are out would not be counted."""
        undecided, self._undecided = self._undecided, {}
        for member in undecided.values():
            if member.report.suspicion and not (member.report.quarantine or member.ordered_out):
                self._judge(member, member.report.suspicion)

    def _judge(self, member: Member, finding: Quarantine) -> None:
        roster, out = self._roster, self._out[finding.kind]
        nodes = max(len(roster.members), self._state.config.crowd)
        # A lone node that has not joined has no work to lose.
        if len(out) < nodes // 2 or (nodes == 1 and not member.report.node_id):
            out.add(member.rank)
            roster.order_out(member, finding)
            self._state.record("quarantine", member.name, f"{member.name} is quarantined: {finding.reason}")
        elif finding.kind != REPEATED:
            # Each node says so of itself, and the head of the first other one.
            is_first = not any(other.spared == finding.kind for other in self._spared.values())
            if is_first and member.rank != roster.head_rank:
                self._state.say(f"{member.name} stays in Ray: {too_many(finding.kind)}", "warning")
            member.spared, self._spared[member.rank] = finding.kind, member
            roster.touched.add(member.rank)

    def attempt_failed(self, cause: Fault) -> None:
        strikes = self._memory.strikes
        strikes[cause.node] = strikes.get(cause.node, 0) + 1
        member = self._roster.find(cause.node)
        ignored = "all" in self._state.config.health_ignore
        if strikes[cause.node] >= STRIKES and member and not (member.report.quarantine or ignored):
            del strikes[cause.node]
            self._judge(
                member, Quarantine(REPEATED, f"it was the first failure {STRIKES} times, last: {cause.text}")
            )
