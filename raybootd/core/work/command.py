"""Carrying a `run`'s decisions over to the voters and to the command's process."""

import dataclasses
import signal

from msgspec.structs import replace

from raybootd.core.cluster import summary
from raybootd.core.cluster.rendezvous import Rendezvous
from raybootd.core.election.voter import Voter
from raybootd.core.processes.supervisor import Stage, Supervisor
from raybootd.core.protocol.effects import Lease, ReadCommandLog, Signal, Spawn
from raybootd.core.protocol.events import CommandLogRead
from raybootd.core.protocol.messages import Fault, Outcome
from raybootd.core.ray.desired import Rays
from raybootd.core.state import State
from raybootd.core.units import BY_OOM_KILLER
from raybootd.core.work.attempts import (
    ClusterFacts,
    Policy,
    RecordClaim,
    Retry,
    Run,
    SignalCommand,
    StartCommand,
)
from raybootd.core.work.left_jobs import LeftJobs
from raybootd.core.work.stall import Stall
from raybootd.core.work.unplaceable import Demand

NAME = "command"
# The keeper's children that copy the command's output. They end by themselves, once their reader has all of it.
COPIERS = (f"{NAME}-stdout", f"{NAME}-stderr")
LAST_OUTPUT = 1.0
# Hosts that start together come within this of each other. A run that cannot succeed waits for them, to tell them.
STRAGGLERS = 10.0


class Command:
    def __init__(
        self,
        state: State,
        voter: Voter,
        rays: Rays,
        supervisor: Supervisor,
        rendezvous: Rendezvous,
        demand: Demand,
    ) -> None:
        self._state, self._voter, self._rays, self._supervisor = state, voter, rays, supervisor
        self._rendezvous, self._memory = rendezvous, rendezvous.memory
        config, me, leadership = state.config, state.me, state.saved.leadership
        self.policy = Policy(
            config.minimum,
            config.retries,
            config.voters,
            config.join_timeout,
            config.silence_timeout,
            config.grace,
        )
        lease_began_by = (leadership and leadership.former_lease_began_by) or state.now
        self.run = self._memory.run = self._memory.run or Run.take_over(
            me.hostname, me.incarnation, voter.election.record.claim, self.policy, lease_began_by
        )
        if self.run.phase in ("claiming", "recording") and self.run.claim and voter.election.lead:
            # The last agent may have died before its disk took the claim.
            voter.claim(self.run.claim)
        # A new agent has had no beat confirmed yet. Meanwhile the keeper holds the command to the last lease.
        self._adopted_at = state.now
        self._leased_until = 0.0
        self._output_until: float | None = None
        self._reading_log = False
        self.jobs = LeftJobs(state, self._memory)
        self._demand, self.stall = demand, Stall(state, rendezvous.roster, demand, rendezvous.history)

    @property
    def begun(self) -> bool:
        """The command has run, here or under an earlier head."""
        claim = self.run.claim
        return bool(
            claim and (self.run.session or claim.outcome or claim.claimant != self._state.me.incarnation)
        )

    @property
    def final(self) -> bool:
        """No other head could carry the run on. A claim that no majority has stored yet does not rule that out."""
        return self.policy.final(self.run.attempt - (self.run.phase == "claiming"))

    def can_move(self) -> bool:
        """Whether another head could take the run over now. Call it until it can."""
        run, claim = self.run, self.run.claim
        if run.phase != "waiting" or self._supervisor.stage(NAME) is not Stage.ABSENT:
            return False
        if claim is None or claim.claimant != self._state.me.incarnation:
            return True
        if not claim.over:
            run.claim = replace(claim, over=True)
            self._voter.claim(run.claim)
        confirmed = self._voter.confirmed_claim
        return bool(confirmed and confirmed.over)

    def decide(self) -> None:
        state, run = self._state, self.run
        if self._memory.killed_after is not None:
            self.policy = dataclasses.replace(self.policy, grace=state.grace(self._memory.killed_after))
        # The head's own faults reach it through its own poll, and blame must wait for them.
        if not (state.saved.unreported and state.in_touch):
            while effects := run.step(self._facts(), self.policy, state.now):
                for effect in effects:
                    self._carry_out(effect)
        if run.phase != "done":
            state.passed(run.not_before)
            if run.deadline is not None:
                state.passed(run.deadline)
            if not self.policy.final(run.attempt):
                state.passed(self._confirmed_at() + self.policy.lease)
        if run.phase == "running":
            self._keep_running()
            self.stall.decide()
        elif run.phase in ("waiting", "recording", "done") and self._cleared() and run.outcome:
            self._conclude(run.outcome)
        self.renew_lease()

    def _carry_out(self, effect: RecordClaim | StartCommand | SignalCommand | Retry) -> None:
        state = self._state
        match effect:
            case RecordClaim(claim):
                self._voter.claim(claim)
            case StartCommand(attempt):
                again = f", attempt {attempt}" if attempt else ""
                state.say(f"{summary.progress(self._rendezvous.roster)}; starting the command{again}")
                state.record("attempt", None, f"attempt {attempt} of the command starts on {state.name}")
                self._memory.formed = self._memory.verdict.spent = True
                self._memory.command_ran_out_of_memory, self._output_until = False, None
                self._memory.awaited_jobs, self.jobs = [], LeftJobs(state, self._memory)
                self.stall = Stall(state, self._rendezvous.roster, self._demand, self._rendezvous.history)
            case SignalCommand(number, reason):
                state.say(f"signalling the command: {reason}", "warning")
                if number:
                    state.do(Signal(NAME, number))
            case Retry(reason):
                if cause := self._earlier_fault():
                    self._rendezvous.quarantines.attempt_failed(cause)
                state.say(f"the cluster failed first, so the command will run again: {reason}", "warning")
                self._rendezvous.history.interrupted("retry", None, f"the command will run again: {reason}")

    def _keep_running(self) -> None:
        """The phase is saved before this effect, and the keeper starts a child of one name once. So no agent repeats it."""
        assignment = self._state.saved.assignment
        if self._supervisor.stage(NAME) is Stage.ABSENT and assignment and assignment.session:
            count = len(self._rendezvous.roster.seats.ready)
            env = {"RAYBOOTD_NODE_COUNT": str(count), "RAYBOOTD_ATTEMPT": str(self.run.attempt)}
            self._supervisor.start(Spawn(NAME, "command", self._state.config.command, env, self._lease()))

    def _lease(self) -> Lease | None:
        if self.policy.final(self.run.attempt):
            return None
        return Lease(NAME, max(0.0, self._voter.election.confirmed_at + self.policy.lease))

    def renew_lease(self) -> None:
        """Never during a sweep: the keeper may have forgotten the child by now, and would hold the next to that lease."""
        if self._supervisor.stage(NAME) in (Stage.ABSENT, Stage.STARTING, Stage.SWEEPING):
            return
        if (lease := self._lease()) and lease.until > self._leased_until:
            self._leased_until = lease.until
            self._state.do(lease)

    def _cleared(self) -> bool:
        """Sweep what the command has left. True once that is done, and its last output has had its moment."""
        state, supervisor = self._state, self._supervisor
        if not supervisor.stop(NAME):
            return False
        self._output_until = self._output_until or state.now + LAST_OUTPUT
        return not copying_output(supervisor) or state.passed(self._output_until)

    def _conclude(self, outcome: Outcome) -> None:
        if not (outcome.fault and outcome.fault.process == "command"):
            self._memory.outcome = self._memory.outcome or outcome
        elif not (self._reading_log or self._memory.outcome):
            self._reading_log = True
            self._state.do(ReadCommandLog())

    def log_read(self, read: CommandLogRead) -> None:
        outcome = self.run.outcome
        if not (self._reading_log and outcome and outcome.fault):
            return
        fault = replace(self._state.stamped(outcome.fault), log=read.log, log_tail=read.tail)
        if self.jobs.failure:
            fault = replace(fault, text=f"{self.jobs.failure}, with code {outcome.code}")
        if outcome.code == 128 + signal.SIGKILL and self._memory.command_ran_out_of_memory:
            fault = replace(fault, oom="kernel", text=fault.text + BY_OOM_KILLER)
        self._memory.outcome = Outcome(outcome.code, str(fault), fault)

    def _confirmed_at(self) -> float:
        if self._state.config.voters == 1:
            return self._state.now
        return max(self._voter.election.confirmed_at, self._adopted_at)

    def _facts(self) -> ClusterFacts:
        state, run, roster, memory = self._state, self.run, self._rendezvous.roster, self._memory
        child, own = self._supervisor.children.get(NAME), roster.members.get(roster.head_rank)
        stage = self._supervisor.stage(NAME)
        memory.command_ran_out_of_memory |= bool(child and child.out_of_memory)
        status = child.status if child else None
        if status == 0 and run.phase == "running" and (memory.awaited_jobs or not memory.stop_signal):
            self.jobs.decide(self._rays.session)
            status = self.jobs.status
            # With no session there are no jobs left either, unless a store keeps them.
            if not (self._rays.session or memory.awaited_jobs or state.config.store):
                status = 0
        elif run.phase in ("stopping", "aborting") and (stage is Stage.ABSENT or memory.awaited_jobs):
            status = -signal.SIGTERM  # it was called off before it had been started, or its jobs are
        # With --on-missing, a host that was given up may yet be replaced.
        short = (roster.hopeless() and not state.config.on_missing) or bool(state.saved.failure)
        all_came = len(roster.members) >= len(state.config.expected)
        hung = self.stall.fault if self.stall.timed_out and run.phase in ("running", "aborting") else None
        standing = self._rendezvous.quarantines.standing_fault if run.phase == "roll call" else None
        return ClusterFacts(
            ready=len(roster.seats.ready),
            progress=self._rendezvous.progress,
            session=self._session(),
            head_ready=bool(own and own.ready and self._rays.head.status.node_id)
            and (run.phase != "waiting" or stage is Stage.ABSENT),
            hopeless=short and (all_came or state.passed(state.me.started + STRAGGLERS)),
            stop_signal=memory.stop_signal,
            exit=status,
            group_lives=bool(child and child.group_lives),
            lease_expired=bool(child and child.lease_expired),
            confirmed=self._voter.confirmed_claim,
            unconfirmed=state.now - self._confirmed_at(),
            roll_answered=run.phase == "roll call"
            and self._rendezvous.knows_everyone
            and all(m.gone or m.report.roll == run.roll for m in roster.members.values() if m.seated),
            cause=self._earlier_fault() or hung or standing,
            hung=hung,
        )

    def _earlier_fault(self) -> Fault | None:
        """A fault that the job has outlived does not explain a later hang."""
        verdict = self._memory.verdict
        outlived = self.stall.timed_out and self.stall.moved_since(verdict.healed)
        return None if outlived else verdict.cause(self._state.now)

    def _session(self) -> str:
        """With a store the tables outlast a restart of the head's Ray, and so does the command's driver."""
        state = self._state
        if state.config.store and self.run.phase in ("running", "roll call") and not state.saved.failure:
            return self.run.session
        return self._rays.session.id if self._rays.session else ""


def copying_output(supervisor: Supervisor) -> bool:
    return any(supervisor.stage(name) is Stage.RUNNING for name in COPIERS)
