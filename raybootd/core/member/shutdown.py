"""Deciding that this node's time is up, and going in the right order, as a table of stages."""

import signal
from collections.abc import Callable
from typing import NamedTuple, Protocol

from raybootd.core.election.voter import Voter
from raybootd.core.head import Head
from raybootd.core.member.link import Follower
from raybootd.core.processes.services import Services
from raybootd.core.processes.supervisor import Stage, Supervisor
from raybootd.core.protocol.effects import Exit, Say
from raybootd.core.protocol.messages import Outcome
from raybootd.core.ray.desired import Rays
from raybootd.core.state import State
from raybootd.core.units import signal_name
from raybootd.core.work import command
from raybootd.errors import UNAVAILABLE

# How long a signalled node looks for a head that could stop the command and tell it the outcome.
HEADLESS_WAIT = 3.0
TELL_LIMIT = 2.0
FAILURE_TELL_LIMIT = 20.0
SUCCESSION_LIMIT = 10.0
# Long enough for a keeper to replace a frozen agent, which then still learns the outcome.
FAREWELL_LIMIT = 30.0
# Past the keeper's own limit on a sweep, and the wait for GPU memory.
SWEEP_LIMIT = 70.0
# A slow reader must not lose the end of the command's output, but one that has stopped must not hold the node.
OUTPUT_LIMIT = 300.0
LOOK_AGAIN = 0.25


class Deciders(Protocol):
    supervisor: Supervisor
    services: Services
    follower: Follower | None
    rays: Rays | None
    voter: Voter | None
    head: Head | None
    # An order to stop is still being passed on to the peers.
    telling_peers: bool


class Row(NamedTuple):
    """One stage of leaving. It is skipped unless `begin` returns true, and ends when `done` or at its limit."""

    name: str
    begin: Callable[[], object]
    done: Callable[[], object]
    limit: Callable[[], float]


class Life:
    def __init__(self, state: State, deciders: Deciders) -> None:
        self._state, self._deciders = state, deciders
        # How this node will exit; None while it stays.
        self.outcome: Outcome | None = None
        self._waiting_since: float | None = None
        self._rows: list[Row] = []
        # When the first of the rows must end; None until it has begun.
        self._deadline: float | None = None
        self._grace_until = 0.0
        self._resigned_at: float | None = None
        self._flush = 0

    @property
    def stage(self) -> str:
        return "running" if self.outcome is None else self._rows[0].name if self._rows else "gone"

    def _table(self) -> list[Row]:
        state, deciders = self._state, self._deciders
        saved, config, serves = state.saved, state.config, state.config.mode == "serve"
        drains = serves and self.outcome is not None and self.outcome.code == 0

        def grace_left() -> float:
            return self._grace_until - state.now

        return [
            Row(
                "passing the stop on",
                lambda: True,
                lambda: not deciders.telling_peers,
                lambda: SUCCESSION_LIMIT,
            ),
            # With a store the head moves first, since that costs nothing. Without, its own tasks get their time first.
            Row(
                "handing over",
                lambda: drains and config.store and self._hand_over(),
                self._handed_over,
                lambda: 2 * SUCCESSION_LIMIT,
            ),
            # Without GCS no drain can begin, and none that has begun can be worth much.
            Row(
                "draining",
                lambda: drains,
                lambda: not (state.ray.node_id and self._head_may_answer()),
                grace_left,
            ),
            Row(
                "draining without a head",
                lambda: drains and state.ray.phase == "draining",
                lambda: not state.ray.node_id,
                lambda: min(grace_left(), SUCCESSION_LIMIT),
            ),
            Row(
                "handing over",
                lambda: drains and self._hand_over(),
                self._handed_over,
                lambda: 2 * SUCCESSION_LIMIT,
            ),
            # GCS stays until the others have drained.
            Row(
                "waiting for the others",
                lambda: serves and saved.outcome,
                self._others_left,
                lambda: FAREWELL_LIMIT + config.grace,
            ),
            Row("stopping Ray", self._halt_ray, self._ray_stopped, lambda: SWEEP_LIMIT),
            Row(
                "copying the command's output",
                lambda: not state.stop_signal,
                lambda: state.stop_signal or not command.copying_output(deciders.supervisor),
                lambda: OUTPUT_LIMIT,
            ),
            Row(
                "saying goodbye",
                self._say_goodbye,
                lambda: not self._head_may_answer() or (deciders.follower and deciders.follower.said_goodbye),
                lambda: TELL_LIMIT,
            ),
            Row(
                "stopping the sidecars", lambda: True, lambda: deciders.services.stopped, lambda: SWEEP_LIMIT
            ),
            Row(
                "copying the logs",
                self._flush_logs,
                lambda: state.logs_flushed >= self._flush,
                lambda: FAREWELL_LIMIT,
            ),
            Row(
                "waiting for the others",
                lambda: not serves and saved.outcome,
                self._others_left,
                lambda: FAREWELL_LIMIT,
            ),
        ]

    def decide(self) -> None:
        state = self._state
        if self.outcome is None:
            if (outcome := self._reason_to_go()) is None:
                return
            self.outcome, self._grace_until = outcome, state.now + state.grace(state.killed_after)
            state.leaving = state.config.mode == "serve" and outcome.code == 0
            level = "error" if outcome.code else "info"
            state.do(Say(outcome.reason, level, "outcome", False, outcome.fault, outcome.code))  # type: ignore[arg-type]
            head = self._deciders.head
            if head and not head.memory.outcome and state.config.voters == 1:
                state.record("outcome", None, outcome.reason)
            self._rows = self._table()
        while self._rows:
            row = self._rows[0]
            if self._deadline is None and row.begin():
                self._deadline = state.now + row.limit()
            if self._deadline is not None and not (row.done() or state.passed(self._deadline)):
                return
            self._rows, self._deadline = self._rows[1:], None
            if not self._rows:
                state.do(Exit(self.outcome))

    def _reason_to_go(self) -> Outcome | None:
        state, saved = self._state, self._state.saved
        if saved.outcome:
            return saved.outcome
        if saved.exit_after_failure:
            # The head should hear why. If this node is head of a run, it must tell the others first.
            self._waiting_since = self._waiting_since or state.now
            told = (
                not saved.unreported
                or state.stop_signal
                or state.passed(self._waiting_since + FAILURE_TELL_LIMIT)
            )
            must_conduct = self._deciders.head and state.config.mode == "run"
            return saved.exit_after_failure if told and not must_conduct else None
        if not (state.stop_signal or saved.stop_ordered):
            return None
        by = signal_name(state.stop_signal) if state.stop_signal else "`raybootd stop`"
        text = f"{state.name} was stopped by {by}"
        if state.config.mode == "serve":
            return Outcome(0, text)
        # Under `run` the head stops the command, and then tells every node the outcome.
        if state.in_touch or self._deciders.head:
            self._waiting_since = None
            return None
        self._waiting_since = self._waiting_since or state.now
        patience = max(HEADLESS_WAIT, state.config.silence_timeout) if saved.assignment else 0.0
        if not state.passed(self._waiting_since + patience):
            return None
        if saved.assignment and saved.assignment.run:
            return Outcome(UNAVAILABLE, f"{text} while the head did not answer; the outcome is unknown")
        code = 128 + (state.stop_signal or signal.SIGTERM)
        return Outcome(code, f"{text} before the command began ({state.progress})")

    def _head_may_answer(self) -> bool:
        return self._deciders.follower is not None and self._deciders.follower.head_may_answer

    def _hand_over(self) -> bool:
        voter, head = self._deciders.voter, self._deciders.head
        if self._state.saved.outcome or not (voter and head and voter.has_successor()):
            return False
        head.step_aside("it is stopping", None)
        self._resigned_at = None
        return True

    def _handed_over(self) -> bool:
        """This node stays until there is a new head, since its vote may be needed."""
        state, voter = self._state, self._deciders.voter
        if self._deciders.head or voter is None:
            return False
        self._resigned_at = self._resigned_at or state.now
        state.passed(state.now + LOOK_AGAIN)
        no_one_left = state.now > self._resigned_at + 1 and not voter.has_successor()
        return (
            bool(voter.head and state.in_touch)
            or no_one_left
            or state.now > self._resigned_at + SUCCESSION_LIMIT
        )

    def _others_left(self) -> bool:
        head = self._deciders.head
        return head is None or not head.memory.outcome or head.everyone_left

    def _halt_ray(self) -> bool:
        if rays := self._deciders.rays:
            rays.halted = True
        return True

    def _ray_stopped(self) -> bool:
        rays, stage = self._deciders.rays, self._deciders.supervisor.stage(command.NAME)
        return (rays is None or rays.stopped) and stage is not Stage.STOPPING

    def _say_goodbye(self) -> bool:
        self._state.left = self._deciders.services.stopping = True
        return True

    def _flush_logs(self) -> bool:
        if self._deciders.follower:
            self._flush = self._state.flush_logs()
        return True
