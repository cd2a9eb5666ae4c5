"""Being a member: asking the voters who is head, and holding a poll on the head."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from raybootd.agent import head_watch
from raybootd.agent.directory import Directory
from raybootd.agent.node import Node
from raybootd.config.plan import DEFAULT_PORT
from raybootd.core.hostlist import fold
from raybootd.core.messages import Fault, Find, Join, JoinReply, Leader, Outcome, Sighting
from raybootd.core.silence import HeadWatch
from raybootd.core.units import show_duration
from raybootd.errors import UNAVAILABLE, RaybootdError
from raybootd.net.signing import Foreign, Unreachable

HOLD = 30.0
RETRY = 0.2
FIRST_CALLS_A_SECOND = 2000
RENEWALS_A_SECOND = 100
# On a shared host, this cluster's own agent may be about to take another port.
FOREIGN_PATIENCE = 3.0
EXCUSE = 5.0
WITNESSES = 3
PATIENCE = 3


class Membership:
    def __init__(
        self, node: Node, directory: Directory, join_self: Callable[[Join], Awaitable[JoinReply]]
    ) -> None:
        self._node, self._directory, self._join_self = node, directory, join_self
        self.lead: Leader | None = node.place.lead if node.place else None
        self.said_goodbye = False
        self._seen = ""
        self._lost_touch = time.monotonic() if node.place else node.started
        self._head_gone: Fault | None = None
        self._problems: dict[int, RaybootdError] = {}
        self._foreign_since: float | None = None
        # In a large cluster, the first voter's answer spares the others thousands of calls.
        self._ask_all = False

    async def run(self) -> None:
        if self._node.rank not in range(self._node.plan.voters):
            # A launcher starts thousands in one instant, and a listening socket queues only 4,096.
            await asyncio.sleep(random.uniform(0, self._node.plan.crowd / FIRST_CALLS_A_SECOND))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._poll())
            tasks.create_task(self._watch_head())
            for rank in range(self._node.plan.voters):
                if rank != self._node.rank:
                    tasks.create_task(self._ask_voter(rank))

    def suggest(self, head: Leader | None, first_hand: bool) -> None:
        """A member stays with a head that answers. Hearsay of an older one counts only once this one is gone."""
        if head is None or self._node.in_touch or head == self.lead:
            return
        if self.lead is None or first_hand or head.epoch >= self.lead.epoch or self._head_gone:
            self.lead = head
            self._node.changed()

    def lead_self(self, lead: Leader) -> None:
        if lead != self.lead:
            self.lead = lead
            self._node.changed()

    # The head

    async def _poll(self) -> None:
        node = self._node
        await node.changed.until(lambda: self.lead and node.address)
        while True:
            lead, report = self.lead, node.report()
            assert lead
            news = report.fault or (node.left and not self.said_goodbye)
            hold = max(HOLD, node.plan.crowd / RENEWALS_A_SECOND)
            join = Join(report, "" if news or not node.in_touch else self._seen, hold)
            try:
                placed = await node.changed.unless(
                    lambda: self.lead != lead or node.report() != report,
                    self._join(lead, join),
                )
            except RaybootdError as error:
                self._out_of_touch(f"the head {lead.name} is not answering: {error}")
                await self._pause(lead)
                continue
            if placed is not None and not self._take(lead, join, placed):
                await self._pause(lead)

    async def _join(self, lead: Leader, join: Join) -> JoinReply:
        if join.report.fault:
            fault, noticed = self._node.faults[0]
            aged = replace(fault, lag=fault.lag + time.monotonic() - noticed)
            join = replace(join, report=replace(join.report, fault=aged))
        if lead.incarnation == self._node.incarnation:
            return await self._join_self(join)
        client = self._directory.client
        return await client.call(lead.address, lead.port, "/v1/join", join, JoinReply, join.hold + 15)

    async def _pause(self, lead: Leader) -> None:
        await self._node.changed.until(lambda: self.lead != lead, self._retry_delay())

    def _retry_delay(self) -> float:
        """Longer in a large cluster, so that its retries do not swamp a voter that is starting."""
        return max(RETRY, self._node.plan.crowd / 1000) * random.uniform(0.5, 1.0)

    def _take(self, lead: Leader, join: Join, placed: JoinReply) -> bool:
        node = self._node
        if placed.refusal:
            node.end(Outcome(UNAVAILABLE, placed.refusal))
        if placed.place is None:
            self._head_gone = self._head_gone or Fault(
                lead.name, "agent", "the head has stepped down or restarted"
            )
            self._out_of_touch(f"{lead.name} is head no longer")
            return False
        if not node.in_touch and node.excused_until:
            node.excused_until = min(node.excused_until, time.monotonic() + EXCUSE)
        if join.report.fault:
            del node.faults[0]
        before, node.place = node.place, placed.place
        if (
            before and before.lead.incarnation
        ) != placed.place.lead.incarnation and placed.place.role != "head":
            node.journal.say(
                f"{node.name} joined {lead.name} as a {placed.place.role}, rank {placed.place.rank}"
            )
        node.in_touch, node.progress, node.journal.node = True, placed.progress, node.name
        self.lead, self._seen, self._head_gone = placed.place.lead, placed.number, None
        self.said_goodbye = node.left and join.report.phase in ("left", "failed")
        node.keeper.remember("place", node.place)
        node.reached("rendezvous")
        if placed.place.outcome:
            node.end(placed.place.outcome)
        node.changed()
        return True

    def _out_of_touch(self, why: str) -> None:
        node = self._node
        self._widen()
        if node.in_touch:
            node.in_touch, self._lost_touch = False, time.monotonic()
        if time.monotonic() - self._lost_touch >= node.plan.settings.silence_timeout / 2:
            node.excused_until = float("inf")
        if not self._head_gone:
            node.progress = why
        node.changed()

    async def _watch_head(self) -> None:
        """Under `run`, a head whom no other can follow takes the run with it."""
        node = self._node
        while True:
            await node.changed.until(lambda: not node.in_touch and node.place)
            assert node.place
            head, watch = node.place.lead, HeadWatch(node.plan.settings.silence_timeout, PATIENCE)
            fault = await node.changed.unless(
                lambda: node.in_touch or self._head_gone, head_watch.until_gone(head, watch)
            )
            if fault:
                self._head_gone = fault = replace(fault, time=time.time())
                node.journal.record("fault", str(fault), "error", fault=fault)
            while not node.in_touch:
                if self._head_gone and node.place.final and (not watch.silent or await self._witnessed(head)):
                    text = f"{self._head_gone}; the outcome of the command is unknown"
                    node.end(Outcome(UNAVAILABLE, text, self._head_gone))
                await node.changed.until(lambda: node.in_touch, 1.0)

    async def _witnessed(self, head: Leader) -> bool:
        """Whether it is the head that is cut off, and not this node."""
        plan = self._node.plan
        listed = min(max(len(plan.peers), plan.voters), WITNESSES + 2)
        asked = (
            self._directory.discover(rank)
            for rank in range(listed)
            if rank not in (head.rank, self._node.rank)
        )
        answers = await asyncio.gather(*asked, return_exceptions=True)
        if any(isinstance(answer, Sighting) and answer.head for answer in answers):
            return False
        return any(isinstance(a, Sighting) or (isinstance(a, Unreachable) and a.refused) for a in answers)

    # The voters

    async def _ask_voter(self, rank: int) -> None:
        node = self._node
        hold = False
        if rank and node.rank != 0:
            await node.changed.until(lambda: self._ask_all, node.plan.crowd / 100)
        while True:
            hold &= not node.in_touch
            await node.changed.until(lambda: not node.in_touch)
            find = Find(hold, self.lead.epoch if self.lead else 0)
            try:
                sighting = await node.changed.unless(lambda: node.in_touch, self._find(rank, find))
            except RaybootdError as error:
                self._problems[rank], hold = error, False
                self._widen()
                self._check_foreign()
            else:
                self._problems.pop(rank, None)
                hold = sighting is not None
                if sighting and sighting.head:
                    self.suggest(sighting.head, first_hand=sighting.head.incarnation == sighting.incarnation)
                elif sighting and not find.hold:
                    self._widen()
                    continue
            await node.changed.until(lambda: node.in_touch, self._retry_delay())

    def _widen(self) -> None:
        if not self._ask_all:
            self._ask_all = True
            self._node.changed()

    async def _find(self, rank: int, find: Find) -> Sighting:
        if not find.hold and rank not in self._directory.known:
            return await self._directory.discover(rank)
        return await self._directory.call(rank, "/v1/find", find, Sighting, HOLD + 15)

    def _check_foreign(self) -> None:
        """Leave, if so many voters are of another cluster that this node's could never have a majority."""
        node, plan = self._node, self._node.plan
        foreign = [error for error in self._problems.values() if isinstance(error, Foreign)]
        shared_host = (
            not plan.settings.port and node.port != DEFAULT_PORT and plan.peers and not plan.peers[0].port
        )
        if len(foreign) <= plan.voters // 2 or node.place or shared_host or not plan.peers:
            self._foreign_since = None
        elif self._foreign_since is None:
            self._foreign_since = time.monotonic()
        elif time.monotonic() - self._foreign_since >= FOREIGN_PATIENCE:
            node.end(Outcome(UNAVAILABLE, f"{node.hostname} is refused: {foreign[0]}"))

    def unanswering(self) -> list[str]:
        return [self._directory.name(rank) for rank in sorted(self._problems)]

    def searching(self) -> str:
        """What a node without a head is waiting for."""
        voters = self._node.plan.voters
        if not self._problems:
            return "waiting for the voters to elect a head"
        ranks = sorted(self._problems)
        worst = next((e for e in self._problems.values() if isinstance(e, Foreign)), self._problems[ranks[0]])
        need = (
            f"; a head needs a majority of the {voters} voters"
            if len(ranks) > voters // 2 and voters > 1
            else ""
        )
        return f"waiting for {fold(self.unanswering())} ({worst}){need}"

    def review(self) -> None:
        """Call often: keeps the progress line true while there is no head, and gives up in time."""
        node, timeout = self._node, self._node.plan.settings.join_timeout
        if node.in_touch:
            return
        if self.lead is None or self._head_gone:
            node.progress = self.searching()
        if node.plan.mode == "run" and time.monotonic() - self._lost_touch >= timeout:
            text = f"gave up after {show_duration(timeout)}: {node.progress}"
            if self._head_gone:
                text = f"{self._head_gone}; {text}"
            unknown = "; the outcome of the command is unknown" if node.place and node.place.run else ""
            node.end(Outcome(UNAVAILABLE, text + unknown, self._head_gone))
