"""The head's side of the rendezvous: it holds each member's poll, and answers with that member's place."""

import asyncio
import contextlib
import time
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from raybootd.agent.node import Node
from raybootd.core.messages import (
    Assignment,
    ClusterState,
    Find,
    Join,
    JoinReply,
    Leader,
    Outcome,
    Session,
    Sighting,
)
from raybootd.core.roster import Effect, Limits, Member, Noted, Roster, Unregister
from raybootd.core.run import Run
from raybootd.core.verdict import Verdict
from raybootd.errors import RaybootdError
from raybootd.net.client import Client

# Up to this many members, each hears of every change in the progress line.
LIVE_PROGRESS = 64
WAKE_BATCH = 256
RETURN_LIMIT = 5.0


class Memory(Struct):
    """What the head's next agent needs. The roster is not in it: the members and Ray's table give that back."""

    first_epoch: int
    verdict: Verdict
    # The versions of the Ray that runs, which an upgrade on disk does not change.
    ray: str
    formed: bool = False
    stop_signal: int = 0
    run: Run | None = None
    outcome: Outcome | None = None
    members: int = 0
    # The kernel's count when the command started.
    oom_kills: int = 0


class Notice(Struct, frozen=True):
    """The part of every member's place that is the same for all."""

    lead: Leader
    state: ClusterState = "forming"
    session: Session | None = None
    run: str = ""
    final: bool = False
    roll: int = 0
    outcome: Outcome | None = None


class Head:
    def __init__(self, node: Node, client: Client, lead: Leader, memory: Memory) -> None:
        self.node, self._client, self.memory = node, client, memory
        plan = node.plan
        limits = Limits(
            plan.minimum,
            plan.maximum,
            _expected(node),
            plan.settings.silence_timeout,
            plan.settings.dedicated_head,
        )
        self.roster = Roster(limits, replace(node.terms, ray=memory.ray), lead.rank, node.hostname)
        self.notice = Notice(lead, outcome=memory.outcome)
        self.progress = self.roster.progress()
        # Workers can join Ray now.
        self.open = False
        self.deposed = False
        # Set by every change to the roster. The head's own loops wait on these, not on the node's pulse.
        self.stirred = asyncio.Event()
        self.unchecked: dict[int, Member] = {}
        self.table_due = asyncio.Event()
        self.to_unregister: dict[str, str] = {}
        self._polls: dict[int, asyncio.Future[None]] = {}
        self._returning_until = time.monotonic() + RETURN_LIMIT + memory.members / 500

    @property
    def knows_everyone(self) -> bool:
        """False for the moment after a new agent has taken over, in which the members find their way back."""
        return len(self.roster.members) >= self.memory.members or time.monotonic() > self._returning_until

    async def join(self, join: Join) -> JoinReply:
        report = join.report
        known = self.roster.members.get(self.roster.rank_for(report))
        stranger = known is None or known.report.incarnation != report.incarnation
        run = self.memory.run
        if run and report.run not in ("", run.id):
            return JoinReply(
                refusal=f"{self.node.name} has begun another run; the outcome of this one is unknown"
            )
        if (
            self.memory.outcome
            and stranger
            and not report.run
            and report.incarnation != self.node.incarnation
        ):
            return JoinReply()  # it is here for the next run
        if refusal := self.roster.mismatch(report) or (stranger and await self._duplicate(join)) or "":
            if self.roster.refusals.get(report.hostname) != refusal:
                self.node.journal.say(f"refused: {refusal}", "warning")
                self.roster.refusals[report.hostname] = refusal
                self.stirred.set()
            return JoinReply(refusal=refusal)
        before = known and known.report
        member, effects = self.roster.report(report)
        self.roster.poll_opened(member)
        broken = True
        try:
            if report != before:
                self._reported(member, effects)
            placed = await self._hold(member, join)
            broken = False
            return placed
        finally:
            self.roster.poll_closed(member, broken)

    def _reported(self, member: Member, effects: list[Effect]) -> None:
        report = member.report
        self.memory.stop_signal = self.memory.stop_signal or report.stop_signal
        if report.node_id and report.node_id not in (member.alive, member.dead):
            self.unchecked[member.rank] = member
            self.table_due.set()
        self.apply(effects)

    async def _duplicate(self, join: Join) -> str:
        """A quick reboot is not a duplicate, so the holder of the rank must still answer."""
        report = join.report
        if rival := self.roster.rival(report):
            with contextlib.suppress(RaybootdError):
                there = await self._client.call(
                    rival.report.address, rival.report.port, "/v1/find", Find(), Sighting, 3.0
                )
                if there.incarnation == rival.report.incarnation:
                    claim = f"{report.hostname} ({report.address}) claims rank {rival.rank}"
                    return f"{claim}, but {rival.name} ({rival.report.address}) has it; give each node its own rank and name"
        return ""

    async def _hold(self, member: Member, join: Join) -> JoinReply:
        # Spread out, so that members who joined together do not all return together for ever.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(join.hold * (1 - member.rank % 97 / 300)):
                while (placed := self._placed(member)).number == join.seen:
                    waiting = self._polls.get(member.rank)
                    if waiting is None or waiting.done():
                        waiting = self._polls[member.rank] = asyncio.get_running_loop().create_future()
                    await asyncio.shield(waiting)
                return placed
        return self._placed(member)

    def _placed(self, member: Member) -> JoinReply:
        if self.deposed or member.refusal:
            return JoinReply(refusal=member.refusal, number="none")
        notice = self.notice
        place = Assignment(
            notice.lead,
            member.rank,
            member.name,
            self.roster.role(member),
            notice.state,
            notice.session,
            start=member.released and self.open,
            drain=member.drain,
            alive=member.alive,
            dead=member.dead,
            run=notice.run,
            final=notice.final,
            roll=notice.roll,
            outcome=notice.outcome,
        )
        live = self.progress if len(self.roster.members) <= LIVE_PROGRESS else ""
        return JoinReply(place, f"{hash((place, live)):x}", self.progress)

    def apply(self, effects: list[Effect]) -> None:
        """Carry out the roster's effects, and wake the members whom its changes concern."""
        for effect in effects:
            match effect:
                case Unregister(node_id, reason):
                    self.to_unregister[node_id] = reason
                    self.table_due.set()
                case Noted(fault) if not self.memory.outcome:
                    fault = replace(fault, time=fault.time or time.time())
                    self.memory.verdict.note(fault, time.monotonic())
                    first = self.memory.verdict.fault is fault
                    event = self.node.journal.record(
                        "verdict" if first else "fault", str(fault), "error", fault=fault
                    )
                    # Every voter reports the loss of the last head, which this one has said itself.
                    news = fault.node != self.node.name and str(fault) != self.node.last_noted
                    if news and (first or len(self.roster.members) <= LIVE_PROGRESS):
                        self.node.journal.show(event)
        if self.open:
            self.roster.release(time.monotonic())
        self._wake(self.roster.touched)
        self.roster.touched.clear()
        self.stirred.set()

    async def publish(self, notice: Notice, open_: bool) -> None:
        progress = self.roster.progress()
        live = progress != self.progress and len(self.roster.members) <= LIVE_PROGRESS
        everyone = live or (notice, open_) != (self.notice, self.open)
        self.notice, self.open, self.progress = notice, open_, progress
        if self.node.in_touch:
            self.node.progress = progress
        if open_:
            self.roster.release(time.monotonic())
        ranks = list(self._polls if everyone else self.roster.touched)
        self.roster.touched.clear()
        for start in range(0, len(ranks), WAKE_BATCH):
            self._wake(ranks[start : start + WAKE_BATCH])
            await asyncio.sleep(0)

    def depose(self) -> None:
        self.deposed = True
        self._wake(list(self._polls))

    def _wake(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            if (waiting := self._polls.pop(rank, None)) and not waiting.done():
                waiting.set_result(None)


def _expected(node: Node) -> tuple[str, ...]:
    plan = node.plan
    if plan.local_nodes:
        return tuple(f"{node.hostname.rpartition('-')[0]}-{rank}" for rank in range(plan.local_nodes))
    return tuple(
        str(plan.peers[rank]) if rank < len(plan.peers) else f"rank{rank}" for rank in range(plan.size)
    )
