"""Asking Ray now and then what waits for resources, and saying so once if it never can be placed."""

from raybootd.core.protocol.demand import never_met
from raybootd.core.protocol.effects import ReadDemand
from raybootd.core.protocol.events import DemandRead
from raybootd.core.protocol.messages import Session
from raybootd.core.state import State

PERIOD = 7.0
# The answer lists every node, so a large cluster asks less often.
NODES_A_SECOND = 60


class Demand:
    def __init__(self, state: State) -> None:
        self._state = state
        # The wait that cannot end, in words; empty if there is none.
        self.hopeless = ""
        # None while Ray is being asked.
        self._read_at: float | None = state.now + PERIOD
        self._seen = ""

    def decide(self, session: Session | None) -> None:
        if session is None:
            self.hopeless = self._seen = ""
        elif self._read_at is not None and self._state.passed(self._read_at):
            self._read_at = None
            self._state.do(ReadDemand(session))

    def read(self, read: DemandRead) -> None:
        """It must be seen twice, since a node may just be on its way."""
        if self._read_at is not None:
            return
        state, before, self._seen = self._state, self._seen, never_met(read.requests, read.nodes)
        period = max(PERIOD, len(read.nodes) / NODES_A_SECOND)
        self._read_at = state.now + (period / 2 if self._seen and not before else period)
        if self._seen == before != self.hopeless or (self.hopeless and not self._seen):
            self.hopeless = self._seen
            if self.hopeless:
                state.say(self.hopeless, "warning")
                state.record("unplaceable", None, self.hopeless)
