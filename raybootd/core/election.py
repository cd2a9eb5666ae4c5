"""One voter's part in choosing the head, and in recording the head's claim to the command.

Each epoch belongs to one rank (epoch 1 to voter 0, 2 to voter 1, and so on round), so two heads
never share one, even where a voter has lost its disk.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from raybootd.core.messages import Claim, Leader, VoterRecord, VoterReply, VoterRequest, VoterRequestKind

TICK = 0.25
TICKS_A_BEAT = 4
FRESH = 2.5
COLD_START_WAIT = 30.0
# For each voter ahead in line: if it answers, and so should stand soon; and if it does not.
TURN_WAIT = 3.0
ABSENT_WAIT = 1.0
RESIGNED_WAIT = 10.0


@dataclass(frozen=True)
class StoreVote:
    """Write this to disk before any later effect, and before answering."""

    record: VoterRecord


@dataclass(frozen=True)
class CallVoter:
    to: int
    ask: VoterRequest


@dataclass(frozen=True)
class Elected:
    lead: Leader
    reason: str


@dataclass(frozen=True)
class Deposed:
    reason: str


Effect = StoreVote | CallVoter | Elected | Deposed


@dataclass(frozen=True)
class Rules:
    voters: int
    # Attempts at the command beyond the first; None under `serve`, which has no command.
    retries: int | None
    store: bool

    @property
    def majority(self) -> int:
        return self.voters // 2 + 1


@dataclass
class _Campaign:
    epoch: int
    started: float
    votes: dict[int, VoterRecord] = field(default_factory=dict)


def highest(claims: Iterable[Claim | None]) -> Claim | None:
    held = (claim for claim in claims if claim)
    return max(held, key=lambda c: (c.epoch, c.attempt, c.outcome is not None), default=None)


def _last_head(record: VoterRecord) -> int:
    return record.head.epoch if record.head else 0


class Election:
    """Call `tick` every TICK seconds, `receive` for each request, and `answered` for each reply."""

    def __init__(
        self, rules: Rules, me: Leader, record: VoterRecord, now: float, lead: Leader | None = None
    ) -> None:
        self.rules = rules
        self.me = me
        self.record = record
        self.lead = lead
        self.head_alive = record.head is not None and record.head.rank != me.rank
        self.eligible = True
        self.serving = 0
        self._started = now
        self._views: dict[int, tuple[VoterReply, float]] = {}
        self._campaign: _Campaign | None = None
        self._quorum_since: float | None = None
        self._resigned_until = now
        self._favourite: int | None = None
        self._ticks = 0
        self._quiet = 0
        self._cut_off_until = now
        self._beat = 0
        self._acks: dict[int, VoterRequest] = {}
        self._led_since = 0

    @property
    def head(self) -> Leader | None:
        """The head that this voter believes to be alive."""
        return self.lead or (self.record.head if self.head_alive else None)

    @property
    def suspects_head(self) -> bool:
        """The head has missed a beat, so it is time to probe it."""
        return self.head_alive and not self.lead and self._quiet > TICKS_A_BEAT

    @property
    def confirmed(self) -> Claim | None:
        """This head's claim, once a majority has stored it."""
        claim = self.record.claim
        stored = 1 + sum(ask.claim == claim for ask in self._acks.values())
        return claim if self.lead and stored >= self.rules.majority else None

    @property
    def unconfirmed(self) -> float:
        """Seconds, counted in beats sent, since a majority last confirmed this head."""
        beats = [self._beat, *sorted((ask.beat for ask in self._acks.values()), reverse=True)]
        last = beats[self.rules.majority - 1] if len(beats) >= self.rules.majority else 0
        return (self._beat - max(last, self._led_since)) * TICK * TICKS_A_BEAT

    def restore(self, unconfirmed: float) -> None:
        """A head's new agent counts on from where the last one was."""
        self._beat = round(unconfirmed / (TICK * TICKS_A_BEAT)) + 1

    def successors(self, now: float) -> list[int]:
        """The other voters that answer and could be head."""
        return sorted(rank for rank, view in self._fresh(now).items() if view.eligible)

    def failover_possible(self, now: float) -> bool:
        """Whether the others would still be a majority without this voter."""
        return len(self._fresh(now)) >= self.rules.majority and bool(self.successors(now))

    def tick(self, now: float) -> list[Effect]:
        self._ticks += 1
        if self._campaign and now - self._campaign.started > FRESH:
            self._campaign = None
        if self.lead:
            if self._ticks % TICKS_A_BEAT:
                return []
            self._beat += 1
            return self._assert_lead() + self._renew(now)
        self._quiet += 1
        if self.record.head and self._quiet * TICK > FRESH and self.rules.voters > 1 and not self._fresh(now):
            # When the network returns, the head may be a moment later than the others in showing that it lives.
            self._cut_off_until = now + FRESH
        if self.head and not self.suspects_head:
            return []
        return self._survey() + self._consider(now)

    def receive(self, ask: VoterRequest, now: float) -> tuple[VoterReply, list[Effect]]:
        effects: list[Effect] = []
        if ask.kind == "lead" and ask.lead:
            agreed = self._follow(ask.lead, ask, effects)
        else:
            if ask.kind == "survey":
                self._not_leading(ask.rank, ask.incarnation, ask.epoch, ask.favourite)
            agreed = self._would_vote(ask)
            if agreed and ask.kind == "vote":
                agreed = ask.epoch > self.record.epoch
                if agreed:
                    self._campaign = None
                    effects += self._store(epoch=ask.epoch)
        me, eligible = self.me, self._may_stand(now)
        view = VoterReply(
            me.rank, me.incarnation, self.record, agreed, eligible, self.lead, self.serving, self._favourite
        )
        return view, effects

    def answered(self, ask: VoterRequest, view: VoterReply, now: float) -> list[Effect]:
        self._views[view.rank] = view, now
        if self.lead and view.leading and self._outranked_by(view.leading, view.serving):
            return self._yield_to(view.leading)
        if ask.kind == "vote":
            return self._count(ask, view)
        if ask.kind == "lead":
            if view.agreed and self.lead and ask.epoch == self.lead.epoch:
                self._acks[view.rank] = ask
            return []
        if not view.leading:
            self._not_leading(view.rank, view.incarnation, _last_head(view.record), view.favourite)
        elif view.leading == self.record.head:
            self.head_alive, self._quiet = True, 0
        return self._copy_record(now) + self._consider(now)

    def head_gone(self, head: Leader) -> None:
        """Both the agent and the GCS of `head` are silent, or it says that it is head no longer."""
        if self.record.head and self.record.head.epoch == head.epoch:
            self.head_alive = False

    def claim(self, claim: Claim) -> list[Effect]:
        assert self.lead
        return self._store(claim=replace(claim, epoch=self.lead.epoch)) + self._assert_lead()

    def announce(self, gcs_port: int) -> list[Effect]:
        """Tell the voters where GCS listens, so that they can probe it."""
        assert self.lead
        self.lead = replace(self.lead, gcs_port=gcs_port)
        return self._store(head=self.lead) + self._assert_lead()

    def resign(
        self, reason: str, now: float, favourite: int | None = None, rest: bool = True
    ) -> list[Effect]:
        """With `rest`, leave the next election to the others."""
        self._favourite = favourite
        self._resigned_until = now + (RESIGNED_WAIT if rest and self.rules.voters > 1 else 0)
        return self._step_down(reason) + self._survey()

    def raise_epoch(self, epoch: int) -> list[Effect]:
        """The store shows that `epoch` has been used."""
        return self._store(epoch=max(epoch, self.record.epoch))

    # Answering

    def _not_leading(self, rank: int, incarnation: str, last_head: int, favourite: int | None) -> None:
        """That voter is not head. If it was ours, and this is no old message, it has resigned or rebooted."""
        head = self.record.head
        if head and head.rank == rank and (last_head >= head.epoch or incarnation != head.incarnation):
            self.head_alive, self._favourite = False, favourite

    def _would_vote(self, ask: VoterRequest) -> bool:
        if (head := self.head) and head.incarnation != ask.incarnation:
            return False
        return self._claim_allows(ask.incarnation)

    def _claim_allows(self, incarnation: str) -> bool:
        claim = self.record.claim
        if claim is None or claim.claimant == incarnation or claim.outcome:
            return True
        return claim.attempt < (self.rules.retries or 0)

    def _follow(self, lead: Leader, ask: VoterRequest, effects: list[Effect]) -> bool:
        if self.lead:
            if not self._outranked_by(lead, ask.serving):
                return False
            effects += self._yield_to(lead)
        if lead.epoch < self.record.epoch or not self._same_run(ask.claim):
            return False
        self.head_alive, self._quiet = True, 0
        if self._must_copy() and lead.epoch != self.record.epoch:
            return False
        self._campaign = self._favourite = None
        effects += self._store(epoch=lead.epoch, head=lead, claim=highest([ask.claim, self.record.claim]))
        return True

    def _same_run(self, claim: Claim | None) -> bool:
        return claim is None or self.record.claim is None or claim.run == self.record.claim.run

    def _must_copy(self) -> bool:
        """A blank voter may have lost a claim or a promise. Under `serve` there is no claim to lose."""
        return self.record.head is None and self.rules.retries is not None

    def _copy_record(self, now: float) -> list[Effect]:
        records = [view.record for view in self._fresh(now).values() if view.record.head]
        if not self._must_copy() or len(records) < self.rules.majority:
            return []
        heads = [record.head for record in records if record.head]
        head = max(heads, key=lambda lead: lead.epoch)
        self.head_alive = head.rank != self.me.rank
        epoch = max(record.epoch for record in [self.record, *records])
        return self._store(epoch=epoch, head=head, claim=highest(record.claim for record in records))

    # Standing

    def _may_stand(self, now: float) -> bool:
        return self.eligible and now >= self._resigned_until and self._claim_allows(self.me.incarnation)

    def _quorum(self, records: dict[int, VoterRecord]) -> list[VoterRecord] | None:
        """The records of a majority that can speak for the cluster, if these hold one.

        Where there is a command, blank voters cannot vouch for a run that the others know. A
        majority of them starts a new one.
        """
        group = list(records.values())
        if self.rules.retries is not None:
            group = [record for record in group if (record.head is None) == (self.record.head is None)]
        return group if len(group) >= self.rules.majority else None

    def _consider(self, now: float) -> list[Effect]:
        views = self._fresh(now)
        willing = {rank: view.record for rank, view in views.items() if view.agreed}
        led = self.lead or self.head or any(view.leading for view in views.values())
        if led or not self._may_stand(now) or not self._quorum(willing | {self.me.rank: self.record}):
            self._quorum_since = None
            return []
        if self._quorum_since is None:
            self._quorum_since = now
        if self._campaign or now < max(self._cut_off_until, self._turn(views, self._quorum_since)):
            return []
        return self._stand(now)

    def _turn(self, views: dict[int, VoterReply], quorum_since: float) -> float:
        """When this voter may stand, having given those ahead of it in line their chance."""
        line = sorted(range(self.rules.voters), key=lambda rank: (rank != self._favourite, rank))
        former = self.record.head.rank if self.record.head else None
        ahead = [
            rank
            for rank in line[: line.index(self.me.rank)]
            if (views[rank].eligible if rank in views else rank != former)
        ]
        wait = sum(TURN_WAIT if rank in views else ABSENT_WAIT for rank in ahead)
        if ahead and self.record.head is None:
            return max(quorum_since + wait, self._started + COLD_START_WAIT * self.me.rank)
        return quorum_since + wait

    def _renew(self, now: float) -> list[Effect]:
        """A voter that has promised a later epoch ignores this head, until the head wins a later one still."""
        assert self.lead
        views = self._fresh(now).values()
        ignored = any(view.record.epoch > self.lead.epoch for view in views)
        if not ignored or self._campaign or any(view.leading for view in views):
            return []
        return self._stand(now)

    def _stand(self, now: float) -> list[Effect]:
        last = max([self.record.epoch, *(view.record.epoch for view, _ in self._views.values())])
        epoch = last + 1 + (self.me.rank - last) % self.rules.voters
        self._campaign = _Campaign(epoch, now)
        return self._store(epoch=epoch) + self._to_others(self._ask("vote", epoch)) + self._tally()

    def _count(self, ask: VoterRequest, view: VoterReply) -> list[Effect]:
        if not (self._campaign and view.agreed and ask.epoch == self._campaign.epoch):
            return []
        self._campaign.votes[view.rank] = view.record
        return self._tally()

    def _tally(self) -> list[Effect]:
        assert self._campaign
        records = self._quorum(self._campaign.votes | {self.me.rank: self.record})
        if records is None:
            return []
        claim = highest(record.claim for record in records)
        effects: list[Effect] = []
        if self.lead and claim and claim.claimant != self.me.incarnation and claim != self.record.claim:
            effects = [Deposed("another head has carried the run on in the meantime")]
        self.lead = replace(self.lead or self.me, epoch=self._campaign.epoch)
        self._campaign = self._favourite = self._quorum_since = None
        self._acks.clear()
        self._led_since = self._beat
        self.head_alive = False
        effects += self._store(head=self.lead, claim=claim and replace(claim, epoch=self.lead.epoch))
        reason = f"{len(records)} of {self.rules.voters} voters agreed"
        return [*effects, Elected(self.lead, reason), *self._assert_lead()]

    # Leading

    def _outranked_by(self, rival: Leader, serving: int) -> bool:
        assert self.lead
        if self.rules.store:
            return rival.epoch > self.lead.epoch
        return (serving, rival.epoch) > (self.serving, self.lead.epoch)

    def _yield_to(self, rival: Leader) -> list[Effect]:
        effects = self._step_down(f"{rival.name} is head too, and takes precedence")
        self.head_alive = True
        return effects + self._store(head=rival)

    def _step_down(self, reason: str) -> list[Effect]:
        self.lead = self._campaign = None
        self.head_alive = False
        self._views.clear()
        return [Deposed(reason)]

    def _assert_lead(self) -> list[Effect]:
        assert self.lead
        ask = self._ask("lead", self.lead.epoch)
        return self._to_others(
            replace(ask, lead=self.lead, claim=self.record.claim, serving=self.serving, beat=self._beat)
        )

    def _survey(self) -> list[Effect]:
        return self._to_others(self._ask("survey", _last_head(self.record)))

    def _ask(self, kind: VoterRequestKind, epoch: int) -> VoterRequest:
        return VoterRequest(kind, self.me.rank, self.me.incarnation, epoch, favourite=self._favourite)

    def _to_others(self, ask: VoterRequest) -> list[Effect]:
        return [CallVoter(rank, ask) for rank in range(self.rules.voters) if rank != self.me.rank]

    def _fresh(self, now: float) -> dict[int, VoterReply]:
        return {rank: view for rank, (view, at) in self._views.items() if now - at <= FRESH}

    def _store(self, **changes: object) -> list[Effect]:
        before, self.record = self.record, replace(self.record, **changes)
        return [] if self.record == before else [StoreVote(self.record)]
