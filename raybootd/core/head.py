"""One time as head: what it tells the members, its `--on-missing` hook, and its stepping aside."""

import math

from raybootd.core.cluster import summary
from raybootd.core.cluster.rendezvous import LIVE_PROGRESS, RETURN_LIMIT, Notice, Rendezvous
from raybootd.core.cluster.table import Table
from raybootd.core.election.voter import Voter
from raybootd.core.incidents.history import History
from raybootd.core.incidents.verdict import Verdict
from raybootd.core.processes.services import shell
from raybootd.core.processes.supervisor import Stage, Supervisor
from raybootd.core.protocol.effects import Spawn
from raybootd.core.protocol.messages import ClusterState, Fault
from raybootd.core.ray.desired import Rays
from raybootd.core.saved import HeadMemory, Leadership, Starting
from raybootd.core.state import State
from raybootd.core.work.command import Command
from raybootd.core.work.unplaceable import Demand

HOOK = "on-missing"
# In silence timeouts, before the first call of --on-missing; and its longest wait.
MISSING_AFTER = 3
MISSING_LONGEST = 3600.0
STEP_ASIDE_LIMIT = 10.0
# How long a new head waits for all nodes before it chooses among them by their domains.
GATHERING = 10.0
# Some decisions look at every member, so a large cluster makes them less often.
MEMBERS_A_SECOND = 10_000


class Head:
    def __init__(
        self, state: State, voter: Voter, rays: Rays, supervisor: Supervisor, leadership: Leadership
    ) -> None:
        self._state, self._voter, self._rays, self._supervisor = state, voter, rays, supervisor
        saved = state.saved
        self.first_epoch = leadership.first_epoch
        adopted = saved.head is not None and saved.head.first_epoch == leadership.first_epoch
        if saved.head is None or not adopted:
            formed = saved.assignment is not None and saved.assignment.state != "forming"
            saved.head = HeadMemory(leadership.first_epoch, Verdict(), state.me.compatibility.ray, formed)
        self.memory = saved.head
        self.history = History(state, self.memory)
        if not adopted:
            self.history.interrupted(
                "head", state.name, f"{state.name} is head, epoch {leadership.lead.epoch}"
            )
        self.rendezvous = Rendezvous(state, leadership.lead, self.memory, self.history)
        self.roster = self.rendezvous.roster
        self.roster.obey(voter.election.record.decisions)
        inherits = state.config.store or (adopted and bool(rays.head.launch))
        self.table = Table(state, voter, self.rendezvous, inherits)
        for starting in self.memory.starting:
            self.roster.keep_seat(starting)
        self.demand = Demand(state)
        self.command = (
            Command(state, voter, rays, supervisor, self.rendezvous, self.demand)
            if state.config.mode == "run"
            else None
        )
        self._decided_at, self._began = 0.0, state.now
        self._missing_wait, self._hook_at = 0.0, math.inf
        # The reason, the voter that should follow, and when to resign even if Ray has not stopped.
        self._stepping_aside: tuple[str, int | None, float] | None = None
        self.everyone_left = False

    def decide(self) -> None:
        state, members = self._state, len(self.roster.members)
        # The rounds of one step count as one decision.
        same_step = state.now == self._decided_at
        is_due = (
            members <= LIVE_PROGRESS
            or same_step
            or state.passed(self._decided_at + members / MEMBERS_A_SECOND)
        )
        if is_due:
            self._decided_at = state.now
            self._review()
        self.rendezvous.answer_polls()
        if is_due:
            self._remember_who_starts()
        self.table.decide()
        self.demand.decide(self._rays.session)
        if self._stepping_aside:
            reason, favourite, deadline = self._stepping_aside
            if self._rays.head.launch is None or state.passed(deadline):
                self._voter.resign(reason, favourite)

    def _review(self) -> None:
        state, memory, roster, rays = self._state, self.memory, self.roster, self._rays
        election, leadership = self._voter.election, state.saved.leadership
        assert leadership and election.lead
        if not rays.head_ports:
            memory.ray, roster.compatibility = state.me.compatibility.ray, state.me.compatibility
        elif rays.head_ports["--port"] != election.lead.gcs_port:
            self._voter.announce(rays.head_ports["--port"])
        self.table.follow(rays.session)
        roster.profile = state.profile
        roster.obey(election.record.decisions)
        if not self.command:
            state.passed(roster.forget_departed(state.now))
        election.serving = len(roster.seats.ready)
        if rays.session and roster.whole():
            memory.verdict.whole(state.now)
            state.journal_whole()
        if self.rendezvous.knows_everyone:
            memory.members = len(roster.members)
            self.everyone_left = bool(memory.outcome) and all(
                m.gone or m.refusal or m.rank == roster.head_rank for m in roster.members.values()
            )
        everyone_came = len(roster.members) >= len(state.config.expected)
        if self.rendezvous.knows_everyone and (everyone_came or state.passed(self._began + RETURN_LIMIT)):
            self.rendezvous.quarantines.decide()
            self.rendezvous.rdma_ports.decide()
        if roster.seats.gathering and (everyone_came or state.passed(self._began + GATHERING)):
            roster.seats.gathering = False
            if roster.seats.are_open:
                roster.seats.open()
        own = roster.members.get(roster.head_rank)
        # With a store a move costs no work, so a removed host that had to stand does not stay head.
        removed = state.config.store and own and roster.lasting_name(own) in roster.removed
        if (state.saved.quarantine or removed) and not (memory.outcome or self._stepping_aside):
            self._make_way("it is quarantined" if state.saved.quarantine else "it was removed")
        progress = (
            summary.progress(roster)
            + self.rendezvous.quarantines.remark
            + (f"; {self.table.error}" if self.table.error else "")
        )
        run, final, roll = "", False, 0
        if command := self.command:
            self.rendezvous.publish(self.rendezvous.notice, progress)
            command.decide()
            roll = command.run.roll
            if command.begun:
                run, final = command.run.id, command.final
        # A worker needs the head's raylet in the table.
        is_open = bool(rays.session and rays.head.status.node_id and roster.seats.are_open)
        cluster = self._cluster_state()
        notice = Notice(
            leadership.lead,
            cluster,
            rays.session,
            run,
            final,
            roll,
            memory.outcome,
            is_open,
            self._has_one_secret(),
        )
        self.rendezvous.publish(notice, progress)
        runs = self.command is None or (self.command.run.phase == "running" and not self.stall)
        if self._stepping_aside:
            self.history.moving()
        self.history.follow(cluster, runs and cluster == "ready" and roster.whole(), progress, memory.outcome)
        if state.in_touch:
            state.progress = progress
        if state.config.on_missing:
            self._call_on_missing(state.config.on_missing)

    def _remember_who_starts(self) -> None:
        seats = self.roster.seats
        members = seats.starting if seats.waiting else ()
        self.memory.starting = [
            Starting(m.report.hostname, m.report.address, m.report.port, m.rank)
            for m in members
            if m.rank != self.roster.head_rank
        ]

    def _has_one_secret(self) -> bool:
        """Worked out only while some node has two, and once the members have found their way back."""
        if not self.rendezvous.have_former_secret:
            return False
        living = [member.report for member in self.roster.members.values() if not member.gone]
        ours = self._state.profile.get("secret")
        all_back = self._state.passed(self._began + RETURN_LIMIT) and self.rendezvous.knows_everyone
        return all_back and all(report.profile.get("secret") == ours for report in living)

    def _make_way(self, reason: str) -> None:
        """Until another voter can take over, this node stays head and runs no tasks."""
        state = self._state
        state.passed(state.now + 1.0)  # nothing else tells when a successor appears
        if self._voter.has_successor() and (self.command is None or self.command.can_move()):
            self.step_aside(reason, None)

    def _cluster_state(self) -> ClusterState:
        if self.memory.outcome or self.memory.stop_signal:
            return "stopping"
        if self.has_ready(self.roster.needed):
            self.memory.formed = True
            return "ready"
        return "degraded" if self.memory.formed else "forming"

    def has_ready(self, nodes: int) -> bool:
        roster, rays = self.roster, self._rays
        own = roster.members.get(roster.head_rank)
        head_up = rays.session and rays.head.status.node_id and "dashboard" not in self._state.unready
        own_settled = own and (own.ready or not own.seated or own.drain or own.report.unready)
        return len(roster.seats.ready) >= nodes and bool(head_up and own_settled)

    @property
    def failover_possible(self) -> bool:
        return self._voter.election.failover_possible(self._state.now) and not self.rendezvous.notice.final

    @property
    def stall(self) -> Fault | None:
        """What was said of an attempt in which nothing moves."""
        command = self.command
        return command.stall.fault if command and command.run.phase == "running" else None

    def step_aside(self, reason: str, favourite: int | None) -> None:
        """GCS stops first, so that the next head copies the store with nothing missing."""
        self._rays.head_halted = True
        self._stepping_aside = self._stepping_aside or (reason, favourite, self._state.now + STEP_ASIDE_LIMIT)

    def _call_on_missing(self, line: str) -> None:
        state, supervisor = self._state, self._supervisor
        if supervisor.stage(HOOK) is Stage.ENDED:
            if supervisor.children[HOOK].status:
                fault = supervisor.exit_fault(HOOK, HOOK, "--on-missing")
                state.say(f"{fault.text}; see {fault.log}", "warning")
            supervisor.stop(HOOK)
            self._hook_at = math.inf
        if not (missing := [] if self.memory.outcome else self.roster.missing()):
            self._missing_wait, self._hook_at = 0.0, math.inf
        elif supervisor.stage(HOOK) is Stage.ABSENT:
            self._missing_wait = self._missing_wait or MISSING_AFTER * state.config.silence_timeout
            self._hook_at = min(self._hook_at, state.now + self._missing_wait)
            if state.passed(self._hook_at):
                self._missing_wait = min(2 * self._missing_wait, MISSING_LONGEST)
                state.say(f"running --on-missing: {self.rendezvous.progress}")
                supervisor.start(Spawn(HOOK, "helper", shell(line), {"RAYBOOTD_MISSING": ",".join(missing)}))
