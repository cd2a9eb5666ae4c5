"""The head's say on who is quarantined: never more than half of the nodes for one kind of finding."""

from raybootd.core.health.own import too_many
from raybootd.core.protocol.asks import Strike
from raybootd.core.protocol.findings import Quarantine
from raybootd.core.protocol.messages import Fault
from raybootd.core.protocol.views import QuarantinesView
from raybootd.core.turn import Turn

STRIKES = 3
REPEATED = "repeated failures"


class Quarantines:
    def __init__(self, turn: Turn, strikes: dict[str, int]) -> None:
        self._turn, self._strikes = turn, strikes
        self._ordered: dict[str, Quarantine] = {}
        self._spared: dict[str, str] = {}

    def view(self) -> QuarantinesView:
        remark, standing, ailing = "", None, self._turn.seen.cluster.ailing
        for name, kind in self._spared.items():
            remark = remark or f"; {name} and its like stay in, since {too_many(kind)}"
            if (node := ailing.get(name)) and node.seated and node.suspicion and not standing:
                standing = Fault(name, kind, node.suspicion.reason)
        return QuarantinesView(
            ordered=dict(self._ordered), spared=dict(self._spared), remark=remark, standing_fault=standing
        )

    def kept(self) -> dict[str, object]:
        return {"strikes": self._strikes}

    def decide(self) -> None:
        cluster = self._turn.seen.cluster
        for name, node in cluster.ailing.items():
            if node.quarantine:
                self._ordered.pop(name, None)
        found = {name: node.suspicion for name, node in cluster.ailing.items() if node.suspicion}
        self._spared = {n: kind for n, kind in self._spared.items() if n in found and found[n].kind == kind}
        # Until the members have found their way back, those that are out would not be counted.
        for name, finding in found.items() if cluster.settled else ():
            if not (name in self._spared or name in self._ordered or cluster.ailing[name].quarantine):
                self._judge(name, finding)

    def _judge(self, name: str, finding: Quarantine) -> None:
        turn, cluster = self._turn, self._turn.seen.cluster
        out = self._ordered | {n: node.quarantine for n, node in cluster.ailing.items() if node.quarantine}
        nodes = max(cluster.members, turn.config.crowd)
        # A lone node that has not joined has no work to lose.
        alike = sum(other.kind == finding.kind for other in out.values())
        if alike < nodes // 2 or (nodes == 1 and name not in cluster.in_ray):
            self._ordered[name] = finding
            turn.record("quarantine", name, f"{name} is quarantined: {finding.reason}")
        elif finding.kind != REPEATED:
            # Each node says so of itself, and the head of the first other one.
            if finding.kind not in self._spared.values() and name != turn.name:
                turn.say(f"{name} stays in Ray: {too_many(finding.kind)}", "warning")
            self._spared[name] = finding.kind

    def strike(self, ask: Strike) -> None:
        name, strikes, node = (
            ask.cause.node,
            self._strikes,
            self._turn.seen.cluster.ailing.get(ask.cause.node),
        )
        strikes[name] = strikes.get(name, 0) + 1
        ignored = "all" in self._turn.config.health_ignore
        if strikes[name] >= STRIKES and not (ignored or (node and node.quarantine)):
            del strikes[name]
            reason = f"it was the first failure {STRIKES} times, last: {ask.cause.text}"
            self._judge(name, Quarantine(REPEATED, reason))
