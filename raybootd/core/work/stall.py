"""Noticing that nothing in an attempt has moved for a while, and saying what is seen."""

from raybootd.core.cluster.roster import Roster
from raybootd.core.incidents.history import History
from raybootd.core.protocol import stacks
from raybootd.core.protocol.effects import LookForMovement, SaveStacks, Say
from raybootd.core.protocol.events import MovementSought
from raybootd.core.protocol.messages import Fault
from raybootd.core.state import State
from raybootd.core.units import show_duration
from raybootd.core.work.unplaceable import Demand

STALLED_AFTER = 60.0
# The last movement is dated up to two periods late: once by the node that moved last, and once by the others.
LOOK_PERIOD = 5.0
# A fault travels to every node with the outcome. The log has all of the stacks.
MOST_LINES = 60


class Stall:
    """While the job works, only the node that moved last is asked, so the cost does not grow with the cluster."""

    def __init__(self, state: State, roster: Roster, demand: Demand, history: History) -> None:
        self._state, self._roster, self._demand, self._history = state, roster, demand, history
        # What has been said, until the job moves again.
        self.fault: Fault | None = None
        self.timed_out = self._blindness_said = False
        self._timeout = state.config.stall_timeout
        self._limit = min(STALLED_AFTER, self._timeout or STALLED_AFTER)
        self._period = min(LOOK_PERIOD, self._limit / 4)
        self._moved_at, self._look_at = state.now, state.now + self._period
        self._last_mover: int | None = roster.head_rank
        self._asked: LookForMovement | None = None
        self._asked_at = 0.0

    def moved_since(self, time: float | None) -> bool:
        """Well after that time, so that the movement was no dying breath."""
        return time is not None and self._moved_at > time + 2 * self._period

    def decide(self) -> None:
        state, members = self._state, self._roster.members
        if self._asked or self.timed_out or not state.passed(self._look_at):
            return
        mover = members.get(self._last_mover) if self._last_mover is not None else None
        asked = [mover] if mover else members.values()
        agents = {m.name: (m.report.address, m.report.port) for m in asked if m.report.node_id and not m.gone}
        self._asked, self._asked_at = LookForMovement(agents, everyone=mover is None), state.now
        state.do(self._asked)

    def sought(self, sought: MovementSought) -> None:
        if sought.asked is not self._asked:
            return
        state, self._asked, self._look_at = self._state, None, self._asked_at + self._period
        mover = next((name for name, answer in sought.answers.items() if answer.moved), None)
        member = self._roster.find(mover) if mover else None
        self._last_mover = member.rank if member else None
        if mover:
            self._moved_at = self._asked_at
            if self.fault:
                self.fault = None
                state.do(Say("the job moves again", kind="whole"))
        elif not sought.asked.everyone:
            self._look_at = state.now
        else:
            self._judge(sought)

    def _judge(self, sought: MovementSought) -> None:
        found = stacks.combine(sought.answers.values(), sought.silent)
        # A command that runs no Python of its own, such as `sleep`, may well be meant to wait.
        if found.silent or not found.groups:
            self._moved_at = self._asked_at
            return
        still = self._asked_at - self._moved_at + 1e-6
        for limit in (self._timeout or 0.0, self._limit):
            if still < limit:
                self._look_at = min(self._look_at, self._moved_at + limit)
        if any(answer.unsure for answer in sought.answers.values()):
            unreadable = next((group for group in found.groups if group.stack.state == "unreadable"), None)
            if unreadable and still >= self._limit and not self._blindness_said:
                self._blindness_said = True
                self._state.say(
                    f"cannot tell whether the job moves: {stacks.describe(unreadable)}", "warning"
                )
            return
        if self._timeout and still >= self._timeout:
            self.timed_out = True
            self._say(found, self._timeout, sought.log)
            if found.odd and self._state.config.retries and (odd := self._roster.find(found.odd.nodes)):
                self._roster.seats.swap_for_spare(odd)
        elif still >= self._limit and not self.fault:
            self._say(found, self._limit, sought.log)

    def _say(self, found: stacks.Stacks, seconds: float, log: str) -> None:
        state, lines = self._state, stacks.render(found)
        seen = "; ".join(filter(None, (stacks.summary(found), self._demand.hopeless)))
        text = f"nothing has moved for {show_duration(seconds)}: {seen}"
        node = found.odd.nodes if found.odd else state.name
        tail = tuple(lines[:MOST_LINES])
        self.fault = state.stamped(
            Fault(node, "job", text, blame="command", lag=seconds, log=log, log_tail=tail)
        )
        self._history.interrupted("stall", found.odd.nodes if found.odd else None, text, seconds)
        state.do(SaveStacks((text, *lines)))
        state.do(Say(text, "warning", "verdict", fault=self.fault))
