"""What this node's health findings mean: a line in the journal, a fault for the head, or a quarantine.

A node never quarantines itself on its own word. It reports what it has found, and the head, which sees
whether half of the cluster has found the same, orders it out or spares it.
"""

from collections import Counter

from raybootd.core.protocol.effects import LookAgain, Reply, StoreQuarantine
from raybootd.core.protocol.events import HealthLooked, LookedAgain
from raybootd.core.protocol.findings import HealthFinding, Quarantine
from raybootd.core.protocol.messages import Answer, Fault
from raybootd.core.state import State

# A GPU that has failed can raise the same Xid thousands of times.
REPEAT_GAP = 10.0
# A fault that a poll has found began up to this long before.
POLL_LAG = 2.0
ROLL_CALL_LIMIT = 4.0
UNDRAIN_LIMIT = 15.0


class Health:
    def __init__(self, state: State) -> None:
        self._state = state
        # The findings of each check's last look.
        self._standing: dict[str, tuple[HealthFinding, ...]] = {}
        self._said_at: dict[HealthFinding, float] = {}
        self.counts: Counter[tuple[str, str]] = Counter()
        self._looks_asked = self._looks_done = 0
        # Requests to end the quarantine, by the look that each waits for.
        self._undrains: dict[int, int] = {}
        self._spared_said: Quarantine | None = None
        self._stored = state.saved.quarantine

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
        suspicion, standing = self._state.saved.suspicion, self._faults()
        if any(
            not gone.once and suspicion == Quarantine(gone.kind, gone.text)
            for gone in before
            if gone not in standing
        ):
            self._state.saved.suspicion = Quarantine(standing[0].kind, standing[0].text) if standing else None
        return True

    def _faults(self) -> list[HealthFinding]:
        ignore = self._state.config.health_ignore
        standing = (finding for findings in self._standing.values() for finding in findings)
        return [
            finding for finding in standing if finding.severity == "fault" and not finding.is_ignored(ignore)
        ]

    def _found(self, finding: HealthFinding) -> None:
        state, saved = self._state, self._state.saved
        self.counts[finding.check, finding.severity] += 1
        ignore = state.config.health_ignore
        ignored = finding.is_ignored(ignore)
        # A finding for which the head has spared this node must not hide a new one.
        is_first = saved.suspicion is None or (
            self._spared_said and saved.suspicion.kind == self._spared_said.kind
        )
        if finding.severity == "fault" and is_first and not (ignored or saved.quarantine):
            saved.suspicion = Quarantine(finding.kind, finding.text)
        self._said_at = {said: at for said, at in self._said_at.items() if state.now - at < REPEAT_GAP}
        if finding in self._said_at:
            return
        # A GPU that has fallen off the bus is then found lost as well. Its Xid says more, and must stay the verdict.
        faults = (said for said in self._said_at if said.severity == "fault" and not said.is_ignored(ignore))
        follows_xid = not finding.xid and any(said.xid and said.check == finding.check for said in faults)
        self._said_at[finding] = state.now
        if ignored or follows_xid or finding.severity == "warning" or saved.quarantine:
            state.say(
                f"{state.name}: {finding.text}" + " (only recorded, by --health-ignore)" * ignored, "warning"
            )
        elif finding.severity == "program":
            state.note(Fault(state.name, finding.check, finding.text, blame="command"))
        else:
            state.note(Fault(state.name, finding.check, finding.text, lag=0.0 if finding.xid else POLL_LAG))

    def restored(self, quarantine: Quarantine) -> None:
        """From the state folder, after a restart or a reboot."""
        state = self._state
        state.saved.quarantine = self._stored = quarantine
        fault = Fault(state.name, quarantine.kind, quarantine.reason)
        state.note(fault, f"it is still quarantined, until `raybootd undrain {state.name}`")

    def decide(self) -> None:
        state, saved, assignment = self._state, self._state.saved, self._state.saved.assignment
        if not (
            saved.suspicion or saved.quarantine or self._stored or (assignment and assignment.quarantine)
        ):
            state.set_unready("health", "")
            return
        if assignment and assignment.quarantine and not saved.quarantine:
            saved.quarantine, saved.suspicion = assignment.quarantine, None
            state.say(f"{state.name} is quarantined: {saved.quarantine.reason}", "error")
        spared = bool(saved.suspicion and assignment and assignment.spared == saved.suspicion.kind)
        if (
            spared
            and saved.suspicion
            and saved.suspicion.kind != (self._spared_said and self._spared_said.kind)
        ):
            self._spared_said = saved.suspicion
            state.say(f"{state.name} stays in Ray: {too_many(saved.suspicion.kind)}", "warning")
        state.set_unready("health", saved.suspicion.reason if saved.suspicion and not spared else "")
        if saved.quarantine != self._stored:
            self._stored = saved.quarantine
            state.do(StoreQuarantine(saved.quarantine))

    # Looking again, now

    def look_again(self, limit: float = ROLL_CALL_LIMIT) -> int:
        """Every check has looked once `has_looked` is true of the number that this returns."""
        self._looks_asked += 1
        self._state.do(LookAgain(self._looks_asked, limit))
        return self._looks_asked

    def has_looked(self, number: int) -> bool:
        return self._looks_done >= number

    def undrain(self, request: int) -> None:
        self._undrains[self.look_again(UNDRAIN_LIMIT)] = request

    def looked_again(self, event: LookedAgain) -> None:
        state, saved = self._state, self._state.saved
        self._looks_done = max(self._looks_done, event.number)
        if (request := self._undrains.pop(event.number, None)) is None:
            return
        problems = [finding.text for finding in self._faults()]
        problems += [f"the check {name} has not answered yet" for name in event.unanswered]
        if problems:
            state.do(Reply(request, error=f"{state.name} stays quarantined: {problems[0]}"))
            return
        if saved.quarantine:
            state.say(f"{state.name} has passed its checks, and is quarantined no longer")
        saved.quarantine = saved.suspicion = None
        state.do(Reply(request, Answer(True, f"{state.name} has passed its checks, and goes back into Ray")))


def _is_same(one: HealthFinding, other: HealthFinding) -> bool:
    return one.severity == other.severity and one.text.partition(":")[0] == other.text.partition(":")[0]


def too_many(kind: str) -> str:
    return f"no more than half of the nodes are taken out for one kind of finding ({kind})"
