"""Carrying out the election's effects: the vote file, the messages, and probes of a quiet head."""

import asyncio
import contextlib
import time

import msgspec

from raybootd.agent import head_watch, identity
from raybootd.agent.directory import Directory
from raybootd.agent.node import Node
from raybootd.core.election import TICK, CallVoter, Deposed, Effect, Elected, Election, Rules, StoreVote
from raybootd.core.messages import FORMAT, Fault, Leader, VoterRecord, VoterReply, VoterRequest
from raybootd.core.silence import HeadWatch
from raybootd.errors import RaybootdError
from raybootd.host.folders import write_whole

ASK_TIMEOUT = 2.0
PATIENCE_WITHOUT_STORE = 3


class _VoteFile(msgspec.Struct, frozen=True):
    format: int
    incarnation: str
    record: VoterRecord


class Term(msgspec.Struct, frozen=True):
    """One unbroken time as head, which may span epochs."""

    lead: Leader
    first_epoch: int
    # The rank of the head before, if its host went silent.
    silent_rank: int | None = None


class Voter:
    def __init__(self, node: Node, directory: Directory) -> None:
        assert node.rank is not None
        self._node, self._directory = node, directory
        plan = node.plan
        self._file = node.folder / f"vote-{plan.mode}.json"
        self.term: Term | None = node.keeper.recall("term", Term | None, None)
        rules = Rules(plan.voters, plan.settings.retries if plan.mode == "run" else None, node.terms.store)
        me = Leader(0, node.rank, node.hostname, node.incarnation, node.address, node.port)
        self.election = Election(rules, me, self._read(), time.monotonic(), self.term and self.term.lead)
        self.election.restore(node.keeper.recall("unconfirmed", float, 0.0))
        self._confirmed = self.term is not None
        self._silent_rank: int | None = None
        self._accused: tuple[Leader, Fault, float] | None = None
        self._sending: dict[tuple[int, str], tuple[VoterRequest, asyncio.Task[None]]] = {}
        self._tasks: asyncio.TaskGroup | None = None
        self._state: object = None

    def _read(self) -> VoterRecord:
        try:
            stored = msgspec.json.decode(self._file.read_bytes(), type=_VoteFile)
        except FileNotFoundError:
            return VoterRecord()
        except msgspec.DecodeError:
            self._node.journal.say(f"{self._file} is damaged; this voter starts blank", "warning")
            return VoterRecord()
        # The same line, typed again, is a new run.
        earlier_run = self._node.plan.mode == "run" and stored.incarnation != self._node.incarnation
        return VoterRecord() if earlier_run else stored.record

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            self._tasks.create_task(self._confirm_rank())
            self._tasks.create_task(self._watch_head())
            while True:
                self._review()
                self.apply(self.election.tick(time.monotonic()))
                await asyncio.sleep(TICK)

    async def receive(self, ask: VoterRequest) -> VoterReply:
        self._review()
        view, effects = self.election.receive(ask, time.monotonic())
        self.apply(effects)
        return view

    def resign(self, reason: str, favourite: int | None = None, rest: bool = True) -> None:
        if self.election.lead:
            self.apply(self.election.resign(reason, time.monotonic(), favourite, rest))

    def _review(self) -> None:
        """A lone voter stands even when it has failed, since no one else could tell the others."""
        node, election = self._node, self.election
        unfit = bool(node.failure) and election.rules.voters > 1
        held_back = node.leaving or node.outcome or unfit or (node.place and node.place.drain)
        election.eligible = self._confirmed and bool(node.address) and not held_back
        election.me = msgspec.structs.replace(election.me, address=node.address)
        if unfit and election.record.claim is None and not node.outcome:
            self.resign(node.failure)

    def apply(self, effects: list[Effect]) -> None:
        node = self._node
        for effect in effects:
            match effect:
                case StoreVote(record):
                    self._store(record)
                case CallVoter(rank, ask):
                    self._send(rank, ask)
                case Elected(lead, reason):
                    self.term = self.term or Term(lead, lead.epoch, self._silent_rank)
                    node.journal.say(
                        f"{node.name} is head, epoch {lead.epoch}" + f" ({reason})" * (node.plan.voters > 1)
                    )
                case Deposed(reason):
                    self.term = None
                    node.journal.say(f"{node.name} is head no longer: {reason}", "warning")
        if self._accused and (head := self.election.head):
            (accused, fault, noticed), self._accused = self._accused, None
            if head.incarnation != accused.incarnation:  # else it was this voter that had been cut off
                node.tell_head(fault, noticed)
        if self.term and self.election.lead:
            self.term = msgspec.structs.replace(self.term, lead=self.election.lead)
        if self.term and node.plan.settings.retries:
            node.keeper.remember("unconfirmed", self.election.unconfirmed)
        state = self.term, self.election.head, self.election.suspects_head, self.election.confirmed
        if state != self._state:
            self._state = state
            node.keeper.remember("term", self.term)
            node.changed()

    def _store(self, record: VoterRecord) -> None:
        try:
            stored = _VoteFile(FORMAT, self._node.incarnation, record)
            write_whole(self._file, msgspec.json.encode(stored), durable=True)
        except OSError as error:
            # Like a voter that loses its disk, which the election allows for.
            self._node.journal.say(f"cannot store the vote in {self._file}: {error.strerror}", "error")
            with contextlib.suppress(OSError):
                self._file.unlink()

    def _send(self, rank: int, ask: VoterRequest) -> None:
        """A request that only repeats one under way is dropped."""
        key = rank, ask.kind
        if key in self._sending and not self._sending[key][1].done():
            if msgspec.structs.replace(self._sending[key][0], beat=ask.beat, serving=ask.serving) == ask:
                return
            self._sending[key][1].cancel()
        if self._tasks:
            self._sending[key] = ask, self._tasks.create_task(self._exchange(rank, ask))

    async def _exchange(self, rank: int, ask: VoterRequest) -> None:
        try:
            view = await self._directory.call(rank, "/v1/vote", ask, VoterReply, ASK_TIMEOUT)
        except RaybootdError:
            return
        if view.rank == rank:
            self.apply(self.election.answered(ask, view, time.monotonic()))

    async def _watch_head(self) -> None:
        node, election = self._node, self.election
        patience = 1 if node.terms.store else PATIENCE_WITHOUT_STORE
        while True:
            await node.changed.until(lambda: election.suspects_head and election.head)
            head = election.head
            assert head
            watching = head_watch.until_gone(head, HeadWatch(node.plan.settings.silence_timeout, patience))
            fault = await node.changed.unless(
                lambda: not election.suspects_head or election.head != head, watching
            )
            if fault:
                self._silent_rank = head.rank
                election.head_gone(head)
                if head.incarnation == (node.place and node.place.lead.incarnation):
                    self._accused = head, node.say_fault(fault), time.monotonic()
                self.apply(election.tick(time.monotonic()))

    async def _confirm_rank(self) -> None:
        """A node that is told its rank stands only once it is the one that the others would find."""
        node, plan = self._node, self._node.plan
        assert node.rank is not None
        listed = node.plan.rank is None or plan.local_nodes or self._is_listed()
        while not (self._confirmed or listed):
            try:
                holder = await self._directory.discover(node.rank)
            except RaybootdError as error:
                if not plan.peers:
                    break
                node.progress = f"waiting to be found as rank {node.rank}: {error}"
                await asyncio.sleep(TICK)
                continue
            if holder.incarnation == node.incarnation:
                break
            raise RaybootdError(
                f"{node.hostname} claims rank {node.rank}, but {holder.name} has it; give each node its own"
            )
        if not plan.peers:
            await self._directory.post(node.rank, node.port)
        self._confirmed = True
        self._review()
        self.apply(self.election.tick(time.monotonic()))

    def _is_listed(self) -> bool:
        with contextlib.suppress(RaybootdError):
            return identity.rank_by_name(self._node.plan) == self._node.rank
        return False
