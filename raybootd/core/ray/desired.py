"""Which Rays this node should run, given its assignment, and the session that it offers while it is head."""

import math

from raybootd.core.election.voter import Voter
from raybootd.core.health.own import Health
from raybootd.core.processes.supervisor import Supervisor
from raybootd.core.protocol import effects, events
from raybootd.core.protocol.messages import Fault, Session
from raybootd.core.protocol.ray_names import Kind
from raybootd.core.ray.lifecycle import RaySlot, Want
from raybootd.core.saved import Leadership, RayLaunch
from raybootd.core.state import State

STORE_RETRY = 1.0
# After this many starts in a row that came to nothing, a head lets another voter try.
FAILED_STARTS_TO_RESIGN = 2
# In a roll call, a raylet that has stopped answering gets this long to exit, which says more.
AILING_WAIT = 2.0
# A worker that was killed longer ago than this does not explain a failure now.
WORKER_FAULT_WINDOW = 300.0
_NO_TASKS = ", no tasks"


class Rays:
    def __init__(self, state: State, supervisor: Supervisor, voter: Voter | None, health: Health) -> None:
        self._state, self._voter, self._health = state, voter, health
        self.own = self.head = RaySlot(state, supervisor, "ray", state.saved.ray)
        if state.config.store and (voter or state.saved.head_ray or "ray-head" in supervisor.children):
            self.head = RaySlot(state, supervisor, "ray-head", state.saved.head_ray)
        self.slots = {slot.name: slot for slot in (self.own, self.head)}
        # This head's tables, once others can use them.
        self.session: Session | None = None
        # Set when all of this node's Ray must go for good, and when the head's must go before it resigns.
        self.halted = self.head_halted = False
        self._relayed: Session | None = None
        # The launch whose copy of the store is looked after, and when to do so next: never, while a use is under way.
        self._guarded: RayLaunch | None = None
        self._guard_at = 0.0
        self._store_complaint = ""
        self._jobs_resumed_for: RayLaunch | None = None
        self._roll_begun = self._roll_look = 0
        self._roll_wall = 0.0
        self._examining: set[str] = set()
        self._ailing_until = 0.0

    @property
    def head_ports(self) -> dict[str, int]:
        """Empty until the head's Ray is started. A new head's Ray is still a worker's for a moment."""
        launch = self.head.launch
        return launch.ports if launch and launch.kind != "worker" else {}

    @property
    def stopped(self) -> bool:
        return not (self.own.launch or self.head.launch)

    def decide(self) -> None:
        state, saved = self._state, self._state.saved
        ending = saved.failure or saved.outcome or state.leaving or self.halted
        keep_warm = len(saved.set_up) == 3 and bool(saved.address) and not ending
        self.own.decide(self._unless_unfit(self._want_own()), keep_warm)
        saved.ray, state.ray = self.own.launch, self.own.status
        if self.head is not self.own:
            self.head.decide(self._want_head("bare head"), keep_warm and self._voter is not None)
            saved.head_ray = self.head.launch
            self._guard_store()
        if state.ray.node_id:
            state.reached("ray start")
        self.session = self._session()
        self._resign_if_unable()
        if state.config.mode == "serve":
            # `wait` promises a standing cluster's dashboard too. A command need not wait for it.
            starting = any(s.status.node_id and s.launch and not s.launch.serves for s in self.slots.values())
            state.set_unready("dashboard", "the dashboard is starting" if starting else "")
        if assignment := saved.assignment:
            if assignment.session and assignment.session != self._relayed:
                self._relayed = assignment.session
                state.do(effects.PointRelay(assignment.session, assignment.lead.port))
            elif (
                self._relayed and not assignment.session and self._relayed.address != assignment.lead.address
            ):
                # The former head may still answer. Its successor has copied its tables, so what it is told now is lost.
                self._relayed = None
                state.do(effects.HoldRelay())
            if assignment.roll != state.roll:
                self._answer_roll_call(assignment.roll)

    def _session(self) -> Session | None:
        launch, leadership = self.head.launch, self._state.saved.leadership
        if not (
            launch
            and leadership
            and self.head.healthy
            and launch.key.removesuffix(_NO_TASKS) == _key(leadership)
        ):
            return None
        if not (launch.opened if self._state.config.store else launch.node_id):
            return None
        ports = launch.ports["--port"], launch.ports["--dashboard-port"]
        return Session(launch.session, self._state.saved.address, *ports)

    def _resign_if_unable(self) -> None:
        """A head that cannot start Ray, as on a full disk, has nothing to lose by it."""
        if not self._state.saved.leadership:
            if self.head is not self.own or not self.own.launch:
                self.head.failed_starts = 0
        elif (
            self.head.failed_starts >= FAILED_STARTS_TO_RESIGN and self._voter and self._voter.has_successor()
        ):
            self._voter.resign("it cannot start Ray, and another voter may")

    # What is wanted

    def _want_head(self, kind: Kind) -> Want | None:
        state, saved, leadership = self._state, self._state.saved, self._state.saved.leadership
        if leadership is None or self.halted or self.head_halted or saved.failure:
            return None
        may_start = "all" in saved.set_up and "head" in saved.set_up and not (saved.outcome or state.leaving)
        want = Want(kind, _key(leadership), leadership.lead.rank, may_start=may_start)
        if kind == "head":
            return want._replace(drain=True) if state.leaving else want
        # A standing cluster opens its old tables again; each `run` has its own.
        claim = self._voter and self._voter.election.record.claim
        run = f"run-{claim.run if claim else state.me.incarnation}"
        return want._replace(
            session="serve" if state.config.mode == "serve" else run, epoch=leadership.first_epoch
        )

    def _unless_unfit(self, want: Want | None) -> Want | None:
        state, saved = self._state, self._state.saved
        if want is None or not state.is_unfit:
            return want
        if not saved.quarantine:
            return want._replace(may_start=False)
        # A head still needs a raylet, for the other nodes to join it or for the command's driver.
        if saved.leadership and (state.config.mode == "run" or not state.config.store):
            return want._replace(key=want.key + _NO_TASKS, no_tasks=True)
        return None

    def _want_own(self) -> Want | None:
        state, saved, assignment = self._state, self._state.saved, self._state.saved.assignment
        if saved.leadership and not state.config.store:
            return self._want_head("head")
        if self.halted or saved.failure or assignment is None or assignment.role == "spare":
            return None
        set_up = "all" in saved.set_up and assignment.role in saved.set_up
        session = assignment.session
        may_start = assignment.start and state.in_touch and set_up and bool(session) and not saved.outcome
        if relay := state.me.relay:
            # Between heads there is no session to be had, yet the old one goes on.
            key, gcs = (
                session.id if session else self.own.launch.session if self.own.launch else "",
                relay[:2],
            )
        elif session and assignment.role != "head":
            key, gcs = session.id, (session.address, session.gcs_port)
        else:
            return None
        return Want("worker", key, assignment.rank, key, gcs, 0, may_start, assignment.drain or state.leaving)

    # The store

    def _guard_store(self) -> None:
        """Offer the tables once GCS has opened them, and step down when a later head has taken its copy."""
        state, leadership = self._state, self._state.saved.leadership
        launch = self.head.launch if self.head.healthy and leadership else None
        if launch is not self._guarded:
            if self._guarded:
                state.do(effects.UseStore("leave"))
            self._guarded, self._guard_at = launch, 0.0
        if not (launch and leadership):
            return
        if state.passed(self._guard_at):
            self._guard_at = math.inf
            if launch.opened:
                state.do(effects.UseStore("watch", launch.session, leadership.first_epoch))
            else:
                state.do(effects.AwaitGcs(self.head.name, (state.saved.address, launch.ports["--port"])))
        if launch.serves and self._jobs_resumed_for is not launch:
            self._jobs_resumed_for = launch
            state.do(
                effects.ResumeJobs(
                    launch.ports["--dashboard-port"], launch.ports["--dashboard-agent-listen-port"]
                )
            )

    def gcs_answered(self, event: events.GcsAnswered) -> None:
        leadership = self._state.saved.leadership
        if event.name == self.own.name:
            self.own.gcs_answered(event)
        elif event.healthy and self._guarded and leadership:
            self._state.do(effects.UseStore("mark opened", self._guarded.session, leadership.first_epoch))
        else:
            self._guard_at = 0.0

    def store_used(self, used: events.StoreUsed) -> None:
        state, voter, leadership = self._state, self._voter, self._state.saved.leadership
        if not (voter and leadership and leadership.first_epoch == used.asked.epoch):
            return
        if used.asked.use == "prepare":
            self.head.store_prepared(used)
        elif self._guarded:
            self._guarded.opened |= not used.error
            self._guard_at = state.now + STORE_RETRY * bool(used.error)
            if used.error not in ("", self._store_complaint) and not used.superseded_by:
                state.note(Fault(state.name, "head store", used.error, minor=True))
            self._store_complaint = used.error
        if used.superseded_by:
            voter.raise_epoch(used.superseded_by)
            voter.resign(used.error, rest=False)
        elif used.error and self.session is None and voter.has_successor():
            voter.resign("it cannot use the head store, and another voter may")

    # Roll calls

    def _answer_roll_call(self, roll: int) -> None:
        """The answer waits until any fault that this node's Ray has now has been noted."""
        state = self._state
        if roll != self._roll_begun:
            since = max(self._roll_wall, state.wall - WORKER_FAULT_WINDOW)
            self._roll_begun, self._roll_wall = roll, state.wall
            self._roll_look = self._health.look_again()
            for name, slot in self.slots.items():
                if slot is self.own or slot.healthy:
                    self._examining.add(name)
                    state.do(effects.ExamineRay(name, since))
        if self._examining or not self._health.has_looked(self._roll_look):
            return
        if any(slot.diagnosing for slot in self.slots.values()):
            return
        if not any(slot.ailing for slot in self.slots.values()) or state.passed(self._ailing_until):
            state.roll = roll

    def examined(self, exam: events.RayExamined) -> None:
        self.slots[exam.name].examined(exam)
        if exam.asked:
            self._examining.discard(exam.name)
            self._ailing_until = self._state.now + AILING_WAIT
        if exam.worker_fault and self.slots[exam.name].healthy and not self.slots[exam.name].diagnosing:
            self._state.note(exam.worker_fault)


def _key(leadership: Leadership) -> str:
    return f"head since {leadership.first_epoch}"
