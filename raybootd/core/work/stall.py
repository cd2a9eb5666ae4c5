"""Noticing that nothing in an attempt has moved for a while, and saying what is seen."""

from raybootd.core.protocol import stacks
from raybootd.core.protocol.asks import Interrupted, SwapForSpare
from raybootd.core.protocol.effects import LookForMovement, SaveStacks, Say
from raybootd.core.protocol.events import MovementSought
from raybootd.core.protocol.messages import Fault
from raybootd.core.turn import Turn
from raybootd.core.units import show_duration

STALLED_AFTER = 60.0
# The last movement is dated up to two periods late: once by the node that moved last, and once by the others.
LOOK_PERIOD = 5.0
# A fault travels to every node with the outcome. The log has all of the stacks.
MOST_LINES = 60


class Stall:
    """While the job works, only the node that moved last is asked, so the cost does not grow with the cluster."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        # What has been said, until the job moves again.
        self.fault: Fault | None = None
        self.timed_out = self._blindness_said = False
        self._timeout = turn.config.stall_timeout
        self._limit = min(STALLED_AFTER, self._timeout or STALLED_AFTER)
        self._period = min(LOOK_PERIOD, self._limit / 4)
        self._moved_at, self._look_at = turn.now, turn.now + self._period
        self._last_mover: str | None = turn.name
        self._asked: LookForMovement | None = None
        self._asked_at = 0.0

    def moved_since(self, time: float | None) -> bool:
        """Well after that time, so that the movement was no dying breath."""
        return time is not None and self._moved_at > time + 2 * self._period

    def decide(self) -> None:
        turn, members = self._turn, self._turn.seen.cluster.in_ray
        if self._asked or self.timed_out or not turn.waited_until(self._look_at):
            return
        mover = self._last_mover if self._last_mover in members else None
        agents = {name: members[name].agent for name in ([mover] if mover else members)}
        self._asked, self._asked_at = LookForMovement(agents, everyone=mover is None), turn.now
        turn.do(self._asked)

    def sought(self, sought: MovementSought) -> None:
        if sought.asked is not self._asked:
            return
        turn, self._asked, self._look_at = self._turn, None, self._asked_at + self._period
        mover = next((name for name, answer in sought.answers.items() if answer.moved), None)
        self._last_mover = mover
        if mover:
            self._moved_at = self._asked_at
            if self.fault:
                self.fault = None
                turn.do(Say("the job moves again", kind="whole"))
        elif not sought.asked.everyone:
            self._look_at = turn.now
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
                self._turn.say(f"cannot tell whether the job moves: {stacks.describe(unreadable)}", "warning")
            return
        if self._timeout and still >= self._timeout:
            self.timed_out = True
            self._say(found, self._timeout, sought.log)
            if found.odd and self._turn.config.retries:
                self._turn.ask(SwapForSpare(found.odd.nodes))
        elif still >= self._limit and not self.fault:
            self._say(found, self._limit, sought.log)

    def _say(self, found: stacks.Stacks, seconds: float, log: str) -> None:
        turn, lines = self._turn, stacks.render(found)
        seen = "; ".join(filter(None, (stacks.summary(found), turn.seen.unplaceable)))
        text = f"nothing has moved for {show_duration(seconds)}: {seen}"
        node = found.odd.nodes if found.odd else turn.name
        tail = tuple(lines[:MOST_LINES])
        self.fault = turn.stamped(
            Fault(node, "job", text, blame="command", lag=seconds, log=log, log_tail=tail)
        )
        turn.ask(Interrupted("stall", found.odd.nodes if found.odd else None, text, seconds))
        turn.do(SaveStacks((text, *lines)))
        turn.do(Say(text, "warning", "verdict", fault=self.fault))
