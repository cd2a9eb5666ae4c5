"""One time as head: the deciders that only a head has, and their order."""

from typing import Any

from msgspec.structs import replace

from raybootd.core.cluster.announcer import Announcer
from raybootd.core.cluster.cluster import Cluster
from raybootd.core.cluster.on_missing import OnMissing
from raybootd.core.cluster.orders import Orders
from raybootd.core.cluster.rendezvous import LIVE_PROGRESS, Rendezvous
from raybootd.core.election.succession import Succession
from raybootd.core.health.quarantines import Quarantines
from raybootd.core.health.rdma_ports import RdmaPorts
from raybootd.core.incidents.history import History
from raybootd.core.incidents.verdict import Verdict
from raybootd.core.processes.supervisor import Supervisor
from raybootd.core.protocol.asks import Interrupted, MemberReported
from raybootd.core.protocol.stored import Leadership
from raybootd.core.saved import HeadMemory
from raybootd.core.turn import Turn
from raybootd.core.work.command import Command
from raybootd.core.work.drains import Drains
from raybootd.core.work.losses import Losses
from raybootd.core.work.record import Record
from raybootd.core.work.stall import Stalls
from raybootd.core.work.unplaceable import Unplaceable

# Some deciders look at every member, so a large cluster calls them less often.
MEMBERS_A_SECOND = 10_000
# A decider, with the field of `Views` that has its view, if it shows one.
Place = tuple[str, Any]


class Head:
    def __init__(
        self, turn: Turn, supervisor: Supervisor, leadership: Leadership, inherited: HeadMemory | None
    ) -> None:
        self._turn, self.first_epoch = turn, leadership.first_epoch
        adopted = inherited is not None and inherited.first_epoch == leadership.first_epoch
        if inherited is None or not adopted:
            assignment = turn.seen.link.assignment
            formed = assignment is not None and assignment.state != "forming"
            inherited = HeadMemory(leadership.first_epoch, Verdict(), turn.me.compatibility.ray, formed)
            turn.ask(Interrupted("head", turn.name, f"{turn.name} is head, epoch {leadership.lead.epoch}"))
        self._inherited = was = inherited
        self.rendezvous = Rendezvous(
            turn, leadership.lead, was.ray, was.members, was.outcome, was.stop_signal, was.killed_after
        )
        self.rendezvous.stop_ordered = was.stop_ordered
        inherits_ray = turn.config.store or (adopted and not turn.seen.ray.head_stopped)
        self.cluster = Cluster(turn, self.rendezvous, was.formed, inherits_ray)
        self.announcer = Announcer(turn, self.rendezvous, self.cluster.table, was.starting)
        self.orders = Orders(turn, self.cluster)
        self.record, self.losses, self.drains = Record(turn), Losses(turn, was.lost), Drains(turn)
        self.quarantines = Quarantines(turn, was.strikes)
        self.rdma_ports = RdmaPorts(turn)
        self.history = History(turn, was.verdict, was.working)
        self.command: Command | None = None
        if turn.config.mode == "run":
            self.command = Command(
                turn, supervisor, was.run, was.command_ran_out_of_memory, was.earlier_jobs, was.awaited_jobs
            )
        self.stalls = Stalls(turn)
        self.unplaceable = Unplaceable(turn)
        self.on_missing = OnMissing(turn, supervisor)
        self.succession = Succession(turn)
        self._reviewed_at = 0.0

    def order(self) -> list[Place]:
        turn, members = self._turn, self._turn.seen.cluster.members
        always: list[Place] = [
            ("", self.announcer),
            ("unplaceable", self.unplaceable),
            ("succession", self.succession),
        ]
        # The passes of one step count as one review.
        is_due = members <= LIVE_PROGRESS or turn.now == self._reviewed_at
        if not (is_due or turn.waited_until(self._reviewed_at + members / MEMBERS_A_SECOND)):
            return always
        self._reviewed_at = turn.now
        return [
            ("cluster", self.cluster),
            ("losses", self.losses),
            ("work", self.record),
            ("may_drain", self.drains),
            ("quarantines", self.quarantines),
            ("", self.rdma_ports),
            ("blame", self.history),
            *([("attempt", self.command)] if self.command else []),
            ("stalls", self.stalls),
            ("", self.on_missing),
            ("", self.orders),
            *always,
        ]

    def show(self) -> None:
        seen = self._turn.seen
        seen.is_head = True
        seen.cluster = self.cluster.view()
        seen.quarantines = self.quarantines.view()
        seen.work, seen.losses, seen.may_drain = self.record.view(), self.losses.view(), self.drains.view()
        seen.blame = self.history.view()
        if self.command:
            seen.attempt = self.command.view()
        seen.unplaceable, seen.gpus = self.unplaceable.view(), self.unplaceable.gpus
        seen.demand_known = self.unplaceable.known
        seen.stalls = self.stalls.view()
        seen.succession = self.succession.view()

    def depose(self) -> None:
        self.rendezvous.depose()
        self.orders.depose()

    def member_reported(self, ask: MemberReported) -> bool:
        self.rdma_ports.member_reported(ask)
        return self.history.member_reported(ask)

    def kept(self) -> dict[str, object]:
        memory = replace(
            self._inherited,
            **self.rendezvous.kept(),
            **self.cluster.kept(),
            **self.announcer.kept(),
            **self.quarantines.kept(),
            **self.history.kept(),
            **self.losses.kept(),
            **(self.command.kept() if self.command else {}),
        )
        return {"head": memory}
