"""Being a voter: the election, held back until the disk has each promise, and the watch on a quiet head."""

import math

from msgspec.structs import replace

from raybootd.core.election import ballots as votes
from raybootd.core.election import voter_change
from raybootd.core.election.ballots import TICK, Election, Rules
from raybootd.core.hostlist import fold
from raybootd.core.protocol.effects import (
    AskFormerVoters,
    CallVoter,
    Effect,
    ProbeHead,
    ProveStore,
    Reply,
    StoreVote,
)
from raybootd.core.protocol.events import (
    FormerVotersAnswered,
    HeadProbed,
    StoreProved,
    VoterReplied,
    VoteStored,
)
from raybootd.core.protocol.messages import Claim, Decisions, Fault, Leader, VoterRecord, VoterRequest
from raybootd.core.protocol.silence import HeadWatch
from raybootd.core.saved import Leadership
from raybootd.core.state import State
from raybootd.core.work.attempts import LEASE

# In silence timeouts. Replacing a head without a store costs all running work, so one that may return gets longer.
PATIENCE_WITHOUT_STORE = 3
DISK_LIMIT = 5.0
DISK_RETRY = 1.0
# A voter that is drained, has bad hardware or cannot use the store stands only once the others have had this long to.
LAST_RESORT_AFTER = 5.0
STORE_PROOF_PERIOD = 5.0
FORMER_VOTERS_PERIOD = 0.5


def _promise(record: VoterRecord) -> object:
    """The part of a record that others rely on. The rest only says where the head is."""
    return record.epoch, record.head and record.head.epoch, record.claim, record.decisions


class Voter:
    def __init__(self, state: State, record: VoterRecord) -> None:
        me, config, leadership = state.me, state.config, state.saved.leadership
        assert me.rank is not None
        self._state = state
        rules = Rules(config.voters, config.retries if config.mode == "run" else None, config.store)
        myself = Leader(0, me.rank, me.hostname, me.incarnation, state.saved.address, me.port)
        if leadership and leadership.lead.rank != me.rank:
            state.saved.leadership = leadership = replace(
                leadership, lead=replace(leadership.lead, rank=me.rank)
            )
        on_disk, record = record, voter_change.carried_over(record, state.saved.voters, config.voter_names)
        self.election = Election(rules, myself, record, state.now, leadership.lead if leadership else None)
        self.rank_confirmed = leadership is not None
        self.tick_at = state.now
        # The record on disk, and the one on its way there.
        self._stored = (
            record if not record.former_voters and on_disk.voters in ((), record.voters) else on_disk
        )
        if self._stored is record:
            state.saved.voters = record.voters
        self._writing: VoterRecord | None = None
        self._write_began = self._write_again_at = 0.0
        self.disk_problem = ""
        # Words that wait for the write that is under way, and for the one after it.
        self._after_this_write: list[Effect | votes.Elected] = []
        self._after_next_write: list[Effect | votes.Elected] = []
        self._suspect: Leader | None = None
        # Once a head's lease has run out, its attempt is over, and waiting longer for it would save no work.
        patience = LEASE if config.mode == "run" and config.retries else PATIENCE_WITHOUT_STORE
        self._watch = HeadWatch(config.silence_timeout, 1 if config.store else patience)
        self._probing = False
        self._headless_since = self._without_majority_at = state.now
        self._silent_rank: int | None = None
        self._accused: tuple[Leader, Fault, float] | None = None
        # When to ask the former voters, and to prove the store, next; never, while that is under way.
        self._ask_former_at = self._prove_store_at = 0.0

    @property
    def head(self) -> Leader | None:
        """The head that this voter believes to be alive. It is not head itself until its disk says so."""
        if self.election.lead:
            return self._state.saved.leadership.lead if self._state.saved.leadership else None
        return self.election.head

    @property
    def confirmed_claim(self) -> Claim | None:
        """This head's claim, once a majority has it on disk."""
        claim = self.election.confirmed
        return claim if claim == self._stored.claim else None

    @property
    def decisions_are_safe(self) -> bool:
        return self.election.decisions_are_safe and self._stored.decisions == self.election.record.decisions

    def outlook(self) -> object:
        """All that the other deciders see of the election. While it stays the same, they need not look again."""
        election = self.election
        confirmed = election.record.claim and election.confirmed
        return election.lead, election.head, election.suspects_head, confirmed, election.record.decisions

    def has_successor(self) -> bool:
        return bool(self.election.successors(self._state.now))

    # Events

    def tick(self) -> None:
        # A lone head has no one to send beats to.
        alone = self.election.lead and self.election.rules.voters == 1
        self.tick_at = math.inf if alone else self._state.now + TICK
        self._apply(self.election.tick(self._state.now))

    def asked(self, number: int, request: VoterRequest) -> None:
        state = self._state
        # A voter that knows how a run ended must not help the next one elect a head with what it remembers.
        run_is_over = state.saved.outcome and request.kind != "lead"
        other_list = voter_change.is_change_of(request.voters, state.config.voter_names)
        if request.rank >= state.config.voters or run_is_over or other_list:
            state.do(Reply(number, error=f"{state.name} does not vote"))
            return
        reply, effects = self.election.receive(request, state.now)
        self._apply(effects)
        self._once_stored(Reply(number, reply))

    def replied(self, event: VoterReplied) -> None:
        self._note_majority()
        self._apply(self.election.answered(event.request, event.reply, self._state.now))

    def head_probed(self, probed: HeadProbed) -> bool:
        """False if it is too early to tell."""
        state, head = self._state, self._suspect
        self._probing = False
        if head != probed.asked.head or head is None:
            return True
        self._watch.probed(probed.agent, probed.gcs)
        if not self._watch.verdict:
            self._probe(head)
            return False
        self._silent_rank = head.rank
        self.election.head_gone(head)
        if state.saved.assignment and state.saved.assignment.lead.incarnation == head.incarnation:
            self._accused = head, state.say_fault(self._watch.fault(head.name)), state.now
        self._apply(self.election.consider(state.now))
        return True

    def former_voters_answered(self, event: FormerVotersAnswered) -> None:
        state, record = self._state, self.election.record
        self._ask_former_at = state.now + FORMER_VOTERS_PERIOD
        if voter_change.is_complete(record, event.answers, at_start=state.me.first_agent):
            state.cannot_vote = ""
            state.say(f"the voters are now {fold(record.voters)}")
            answers = list(filter(None, event.answers))
            epoch = max((answer.epoch for answer in answers), default=0)
            self._apply(self.election.complete_change(epoch, [answer.decisions for answer in answers]))
        else:
            former = fold(record.former_voters)
            state.cannot_vote = (
                f"the voters are changing; waiting for a majority of {former} to have the new peers"
            )

    def store_proved(self, proof: StoreProved) -> bool:
        """False if nothing has changed."""
        state, before = self._state, self._state.store_problem
        self._prove_store_at = state.now + STORE_PROOF_PERIOD
        state.passed(self._prove_store_at)
        state.store_problem = proof.error
        if proof.error and not before:
            state.note(
                Fault(state.name, "head store", proof.error, minor=True), "it cannot take over as head"
            )
        return proof.error != before

    # Orders from the other deciders

    def record_decisions(self, decisions: Decisions) -> None:
        self._apply(self.election.record_decisions(decisions))

    def resign(self, reason: str, favourite: int | None = None, rest: bool = True) -> None:
        if self.election.lead:
            self.tick_at = min(self.tick_at, self._state.now + TICK)
            self._apply(self.election.resign(reason, self._state.now, favourite, rest))

    def claim(self, claim: Claim) -> None:
        self._apply(self.election.claim(claim))

    def announce(self, gcs_port: int) -> None:
        self._apply(self.election.announce(gcs_port))

    def raise_epoch(self, epoch: int) -> None:
        self._apply(self.election.raise_epoch(epoch))

    def decide(self) -> None:
        state, saved, election = self._state, self._state.saved, self.election
        self._keep_disk()
        self._keep_asking()
        # A lone voter stands even when it has failed, since no one else could tell the others.
        unfit = bool(saved.failure) and election.rules.voters > 1
        held_back = bool(state.leaving or saved.outcome or (saved.assignment and saved.assignment.drain))
        if self._headless_since == math.inf or election.head:
            self._headless_since = math.inf if election.head else state.now
        last_resort = state.is_unfit or state.store_problem or self._is_set_aside()
        if last_resort and election.rules.voters > 1 and not held_back:
            # After a power cut this voter may be up long before the others, who have had no chance until they are.
            self._note_majority()
            held_back = not state.passed(
                max(self._headless_since, self._without_majority_at) + LAST_RESORT_AFTER
            )
        eligible = (
            self.rank_confirmed and bool(saved.address) and not (held_back or unfit or self.disk_problem)
        )
        is_new = election.record.head is None and bool(election.record.voters)
        election.led_from_outside = is_new and state.in_touch
        if election.head and election.head.incarnation == state.retired_head:
            election.head_gone(election.head)
        if election.me.address != saved.address:
            election.me = replace(election.me, address=saved.address)
        if eligible != election.eligible:
            election.eligible = eligible
            self._apply(election.consider(state.now))
        if unfit and election.record.claim is None and not saved.outcome:
            self.resign(saved.failure)
        suspect = election.head if election.suspects_head else None
        if suspect != self._suspect:
            self._suspect = suspect
            self._watch.heard()
        if suspect and not self._probing:
            self._probe(suspect)
        if self._accused and (head := self.head):
            (accused, fault, noticed), self._accused = self._accused, None
            if head.incarnation != accused.incarnation:  # else it was this voter that had been cut off
                state.tell_head(fault, noticed)

    def _note_majority(self) -> None:
        if not self.election.hears_majority(self._state.now):
            self._without_majority_at = self._state.now

    def _is_set_aside(self) -> bool:
        """Drained or removed. Known from the disk, and so also after a power cut, before any head has said it."""
        decisions, expected = self.election.record.decisions, self._state.config.expected
        name = expected[self.election.me.rank] if self.election.me.rank < len(expected) else ""
        return decisions is not None and name in decisions.drained + decisions.removed

    def _keep_asking(self) -> None:
        state = self._state
        if (former := self.election.record.former_voters) and state.passed(self._ask_former_at):
            self._ask_former_at = math.inf
            state.do(AskFormerVoters(former))
        if state.config.store and state.passed(self._prove_store_at):
            self._prove_store_at = math.inf
            state.do(ProveStore())

    def _probe(self, head: Leader) -> None:
        self._probing = True
        self._state.do(ProbeHead(head, "voter"))

    # Nothing leaves this voter before its disk has what it implies

    def _apply(self, effects: list[votes.Effect]) -> None:
        state = self._state
        for effect in effects:
            if isinstance(effect, CallVoter):
                self._once_stored(effect)
            elif isinstance(effect, StoreVote):
                self._keep_disk()
            elif isinstance(effect, votes.Elected):
                self._once_stored(effect)
            elif state.saved.leadership:
                state.saved.leadership = None
                state.say(f"{state.name} is head no longer: {effect.reason}", "warning")
        if effects:
            self._update_leadership()

    def _update_leadership(self) -> None:
        saved, lead = self._state.saved, self.election.lead
        if saved.leadership and lead and saved.leadership.lead != lead and self._is_stored(lead):
            saved.leadership = replace(saved.leadership, lead=lead)

    def _is_stored(self, lead: Leader) -> bool:
        return self._stored.head is not None and self._stored.head.epoch == lead.epoch

    def _once_stored(self, word: Effect | votes.Elected) -> None:
        record, stored = self.election.record, self._stored
        if record is stored or _promise(record) == _promise(stored) or self._promises_nothing(word):
            self._release(word)
        elif self.disk_problem:
            self._withhold(word)
        else:
            (self._after_this_write if record is self._writing else self._after_next_write).append(word)

    def _promises_nothing(self, word: Effect | votes.Elected) -> bool:
        """True of a survey, by which a head also says that it has resigned, and of a beat that repeats the disk."""
        if not isinstance(word, CallVoter):
            return False
        lead = word.request.lead
        return word.request.kind == "survey" or bool(
            lead and self._is_stored(lead) and word.request.claim == self._stored.claim
        )

    def _release(self, word: Effect | votes.Elected) -> None:
        state = self._state
        if not isinstance(word, votes.Elected):
            state.do(word)
        elif self.election.lead and self.election.lead.epoch == word.lead.epoch:
            lead = word.lead
            first = Leadership(lead, lead.epoch, self._silent_rank, state.now - word.quiet)
            state.saved.leadership, self._silent_rank = state.saved.leadership or first, None
            votes_for = f" ({word.reason})" if state.config.voters > 1 else ""
            state.say(f"{state.name} is head, epoch {lead.epoch}{votes_for}")

    def _withhold(self, word: Effect | votes.Elected) -> None:
        if isinstance(word, Reply):
            self._state.do(Reply(word.request, error=f"{self._state.name} {self.disk_problem}"))

    def _keep_disk(self) -> None:
        state = self._state
        if self._writing:
            if not self.disk_problem and state.passed(self._write_began + DISK_LIMIT):
                self._disk_failed("its disk does not answer")
        elif self.election.record != self._stored and state.passed(self._write_again_at):
            self._writing, self._write_began = self.election.record, state.now
            self._after_this_write, self._after_next_write = self._after_next_write, []
            state.do(StoreVote(self._writing))
            state.passed(state.now + DISK_LIMIT)
        if self.disk_problem and self.election.lead and not state.saved.leadership:
            self.resign(self.disk_problem)

    def vote_stored(self, event: VoteStored) -> None:
        assert self._writing
        written, self._writing = self._writing, None
        if event.error:
            self._write_again_at = self._state.now + DISK_RETRY
            self._disk_failed(event.error)
            return
        self._stored = self._state.saved.vote = written
        self._state.saved.voters = written.voters
        if self.disk_problem:
            self.disk_problem = self._state.cannot_vote = ""
        words, self._after_this_write = self._after_this_write, []
        if self.election.record == written:
            words, self._after_next_write = words + self._after_next_write, []
        for word in words:
            self._release(word)
        self._update_leadership()

    def _disk_failed(self, cause: str) -> None:
        if not self.disk_problem:
            self.disk_problem = f"cannot store its vote ({cause})"
            fault = Fault(self._state.name, "disk", self.disk_problem, minor=True)
            self._state.cannot_vote = str(self._state.note(fault, "it does not vote until it can"))
        for word in self._after_this_write + self._after_next_write:
            self._withhold(word)
        self._after_this_write, self._after_next_write = [], []
