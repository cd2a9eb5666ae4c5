"""Picking the first failure from among its echoes."""

from msgspec import Struct

from raybootd.core.protocol.messages import Fault
from raybootd.core.protocol.views import CONSEQUENCE_WINDOW, Incident

MOST_RECENT = 256


class Verdict(Struct):
    """The first fault of the latest incident. An incident ends when the cluster is whole again."""

    fault: Fault | None = None
    began: float = 0.0
    healed: float | None = None
    # It came before the command's present attempt, and so cannot be why that fails.
    spent: bool = False
    # All that may have cost work, of this incident and of earlier ones.
    recent: tuple[Incident, ...] = ()
    attempt_began: float = 0.0

    def note(self, fault: Fault, now: float) -> None:
        began = now - fault.lag
        if not fault.minor:
            kept = (one for one in self.recent[-MOST_RECENT:] if now < one.noticed + 2 * CONSEQUENCE_WINDOW)
            self.recent = (*kept, Incident(fault, began, now))
        if self.fault is None or self.spent:
            first = True
        elif fault.blame == "command":
            # When one worker dies, its peers on other hosts often crash a moment later.
            first = not self.cause(now) or (self.fault.blame == "command" and began < self.began)
        elif fault.minor:
            first = self.fault.minor or not self.cause(now)
        else:
            first = (
                self.fault.minor
                or self.healed is not None
                or began < self.began
                or self.fault.blame == "command"
            )
        if first:
            self.fault, self.began, self.healed, self.spent = fault, began, None, False

    def whole(self, now: float) -> None:
        if self.fault and self.healed is None:
            self.healed = now

    def cause(self, now: float) -> Fault | None:
        """The fault that may explain a failure of the command now."""
        recent = self.healed is None or now - self.healed < CONSEQUENCE_WINDOW
        return self.fault if self.fault and recent and not (self.fault.minor or self.spent) else None
