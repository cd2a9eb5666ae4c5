"""What this node's health findings mean: a line in the journal, a fault for the head, or a quarantine.

A node never quarantines itself on its own word. It reports what it has found, and the head, which sees
whether half of the cluster has found the same, orders it out or spares it.
"""

from collections import Counter

from raybootd.core.protocol.effects import LookAgain, Reply, StoreQuarantine
from raybootd.core.protocol.events import HealthLooked, LookedAgain
from raybootd.core.protocol.findings import HealthFinding, Quarantine
from raybootd.core.protocol.messages import Answer, Fault
from raybootd.core.protocol.views import HealthView
from raybootd.core.turn import Turn

# A GPU that has failed can raise the same Xid thousands of times.
REPEAT_GAP = 10.0
# A fault that a poll has found began up to this long before.
POLL_LAG = 2.0
UNDRAIN_LIMIT = 15.0


class Health:
    def __init__(self, turn: Turn, suspicion: Quarantine | None, quarantine: Quarantine | None) -> None:
        self._turn, self._suspicion, self._quarantine = turn, suspicion, quarantine
        self._unready = ""
        # The findings of each check's last look.
        self._standing: dict[str, tuple[HealthFinding, ...]] = {}
        self._said_at: dict[HealthFinding, float] = {}
        self.counts: Counter[tuple[str, str]] = Counter()
        self._looks_done = 0
        # Requests to end the quarantine, by the look that each waits for.
        self._undrains: dict[int, int] = {}
        self._spared_said: Quarantine | None = None
        self._stored = quarantine

    def view(self) -> HealthView:
        return HealthView(
            suspicion=self._suspicion,
            quarantine=self._quarantine,
            unready=self._unready,
            looked=self._looks_done,
        )

    def kept(self) -> dict[str, object]:
        return {"suspicion": self._suspicion, "quarantine": self._quarantine}

    def looked(self, look: HealthLooked) -> bool:
        """False if the check has found what it found the last time."""
        before, self._standing[look.check] = self._standing.get(look.check, ()), look.findings
        if before == look.findings and not any(finding.once for finding in before):
            return False
        for finding in look.findings:
            # A site's check may word the same failure anew each time, as with a temperature.
            if finding.once or not any(_is_same(finding, other) for other in before):
                self._found(finding)
        # A fault that has passed by itself is no reason to go. One that was an event stands until the head decides.
        suspicion, standing = self._suspicion, self._faults()
        if any(
            not gone.once and suspicion == Quarantine(gone.kind, gone.text)
            for gone in before
            if gone not in standing
        ):
            self._suspicion = Quarantine(standing[0].kind, standing[0].text) if standing else None
        return True

    def _faults(self) -> list[HealthFinding]:
        ignore = self._turn.config.health_ignore
        standing = (finding for findings in self._standing.values() for finding in findings)
        return [
            finding for finding in standing if finding.severity == "fault" and not finding.is_ignored(ignore)
        ]

    def _found(self, finding: HealthFinding) -> None:
        turn = self._turn
        self.counts[finding.check, finding.severity] += 1
        ignore = turn.config.health_ignore
        ignored = finding.is_ignored(ignore)
        # A finding for which the head has spared this node must not hide a new one.
        is_first = self._suspicion is None or (
            self._spared_said and self._suspicion.kind == self._spared_said.kind
        )
        if finding.severity == "fault" and is_first and not (ignored or self._quarantine):
            self._suspicion = Quarantine(finding.kind, finding.text)
        self._said_at = {said: at for said, at in self._said_at.items() if turn.now - at < REPEAT_GAP}
        if finding in self._said_at:
            return
        # A GPU that has fallen off the bus is then found lost as well. Its Xid says more, and must stay the verdict.
        faults = (said for said in self._said_at if said.severity == "fault" and not said.is_ignored(ignore))
        follows_xid = not finding.xid and any(said.xid and said.check == finding.check for said in faults)
        self._said_at[finding] = turn.now
        if ignored or follows_xid or finding.severity == "warning" or self._quarantine:
            turn.say(
                f"{turn.name}: {finding.text}" + " (only recorded, by --health-ignore)" * ignored, "warning"
            )
        elif finding.severity == "program":
            turn.note(Fault(turn.name, finding.check, finding.text, blame="command"))
        else:
            turn.note(Fault(turn.name, finding.check, finding.text, lag=0.0 if finding.xid else POLL_LAG))

    def restored(self, quarantine: Quarantine) -> None:
        """From the state folder, after a restart or a reboot."""
        turn = self._turn
        self._quarantine = self._stored = quarantine
        fault = Fault(turn.name, quarantine.kind, quarantine.reason)
        turn.note(fault, f"it is still quarantined, until `raybootd undrain {turn.name}`")

    def decide(self) -> None:
        turn, assignment = self._turn, self._turn.seen.link.assignment
        if not (
            self._suspicion or self._quarantine or self._stored or (assignment and assignment.quarantine)
        ):
            self._unready = ""
            return
        if assignment and assignment.quarantine and not self._quarantine:
            self._quarantine, self._suspicion = assignment.quarantine, None
            turn.say(f"{turn.name} is quarantined: {self._quarantine.reason}", "error")
        spared = bool(self._suspicion and assignment and assignment.spared == self._suspicion.kind)
        if (
            spared
            and self._suspicion
            and self._suspicion.kind != (self._spared_said and self._spared_said.kind)
        ):
            self._spared_said = self._suspicion
            turn.say(f"{turn.name} stays in Ray: {too_many(self._suspicion.kind)}", "warning")
        self._unready = self._suspicion.reason if self._suspicion and not spared else ""
        if self._quarantine != self._stored:
            self._stored = self._quarantine
            turn.do(StoreQuarantine(self._quarantine))

    # Looking again, now

    def undrain(self, request: int) -> None:
        self._turn.do(look := LookAgain(self._turn.number(), UNDRAIN_LIMIT))
        self._undrains[look.number] = request

    def looked_again(self, event: LookedAgain) -> None:
        turn = self._turn
        self._looks_done = max(self._looks_done, event.number)
        if (request := self._undrains.pop(event.number, None)) is None:
            return
        problems = [finding.text for finding in self._faults()]
        problems += [f"the check {name} has not answered yet" for name in event.unanswered]
        if problems:
            turn.do(Reply(request, error=f"{turn.name} stays quarantined: {problems[0]}"))
            return
        if self._quarantine:
            turn.say(f"{turn.name} has passed its checks, and is quarantined no longer")
        self._quarantine = self._suspicion = None
        turn.do(Reply(request, Answer(True, f"{turn.name} has passed its checks, and goes back into Ray")))


def _is_same(one: HealthFinding, other: HealthFinding) -> bool:
    return one.severity == other.severity and one.text.partition(":")[0] == other.text.partition(":")[0]


def too_many(kind: str) -> str:
    return f"no more than half of the nodes are taken out for one kind of finding ({kind})"
