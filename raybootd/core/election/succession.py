"""A head that makes way for another voter: when it is asked to, is quarantined, or was removed."""

from raybootd.core.protocol.asks import Resign, StepAside
from raybootd.core.protocol.views import SuccessionView
from raybootd.core.turn import Turn

# The head resigns after this long, even if its Ray has not stopped.
STEP_ASIDE_LIMIT = 10.0
LOOK_AGAIN = 1.0


def _reason_to_make_way(turn: Turn) -> str:
    """Until another voter can take over, such a node stays head and runs no tasks."""
    seen = turn.seen
    if seen.cluster.outcome:
        return ""
    if seen.health.quarantine:
        return "it is quarantined"
    # With a store a move costs no work, so a removed host that had to stand does not stay head.
    return "it was removed" if turn.config.store and seen.cluster.own_removed else ""


class Succession:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._asked: StepAside | None = None
        self._deadline = 0.0

    def view(self) -> SuccessionView:
        wanted = bool(self._turn.seen.election.successors and _reason_to_make_way(self._turn))
        return SuccessionView(wants_to_move=wanted, steps_aside=self._asked is not None)

    def step_aside(self, ask: StepAside) -> None:
        """GCS stops first, so that the next head copies the store with nothing missing."""
        if self._asked is None:
            self._asked, self._deadline = ask, self._turn.now + STEP_ASIDE_LIMIT

    def decide(self) -> None:
        turn, seen = self._turn, self._turn.seen
        if self._asked is None and (reason := _reason_to_make_way(turn)):
            turn.wake_at(turn.now + LOOK_AGAIN)  # nothing else tells when a successor appears
            if seen.election.successors and seen.attempt.can_move:
                self.step_aside(StepAside(reason))
        if self._asked and (seen.ray.head_stopped or turn.waited_until(self._deadline)):
            turn.ask(Resign(self._asked.reason, self._asked.favourite))
