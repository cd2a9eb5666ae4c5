"""Voters, their disks, the run and its command on a network that misbehaves: the pure core, wired as the agent wires it."""

import heapq
import itertools
import random
from dataclasses import dataclass, field

from raybootd.core import election as votes
from raybootd.core.election import TICK, Election, Rules
from raybootd.core.messages import Leader, VoterRecord
from raybootd.core.run import ClusterFacts, Policy, RecordClaim, Run, SignalCommand, StartCommand
from raybootd.core.silence import PROBE_PERIOD, HeadWatch, Probe

SILENCE = 2.0
REQUEST_TIMEOUT = 2.0


@dataclass
class Host:
    rank: int
    disk: VoterRecord = field(default_factory=VoterRecord)
    election: Election | None = None
    incarnation: str = ""
    run: Run | None = None
    watch: HeadWatch | None = None
    # None: no command. "running", or its exit status.
    command: str | int | None = None
    outcome: object = None


class Simulation:
    def __init__(self, voters, retries=None, store=False, seed=0, election=Election):
        self.rules = Rules(voters, retries, store)
        self.policy = Policy(1, retries or 0, voters, 10_000, SILENCE, 1)
        self.random, self.now, self._election = random.Random(seed), 0.0, election
        self.hosts = [Host(rank) for rank in range(voters)]
        # Pairs (from, to) between which nothing passes.
        self.cuts = set()
        self.loss = self.duplication = self.delay = 0.0
        self.heads, self.starts, self.outcomes, self.elections = {}, [], {}, []
        self._events, self._order = [], itertools.count()

    # What a test does

    def boot(self, *ranks):
        for rank in ranks or range(len(self.hosts)):
            host = self.hosts[rank]
            if host.election is None:
                # As the agent does: a `run` that is started again owes nothing to the last.
                record = host.disk if self.rules.retries is None else VoterRecord()
                self.hosts[rank] = host = Host(rank, record, incarnation=f"{rank}.{next(self._order)}")
                host.election = self._election(self.rules, self._me(host), record, self.now)
                self._at(self.random.uniform(0, TICK), self._tick, host, 0)

    def crash(self, rank, wipe=False):
        self.hosts[rank] = Host(rank, VoterRecord() if wipe else self.hosts[rank].disk)

    def replace_agent(self, rank):
        host = self.hosts[rank]
        if old := host.election:
            host.election, host.watch = (
                self._election(self.rules, old.me, host.disk, self.now, old.lead),
                None,
            )
            host.election.restore(old.unconfirmed)

    def resign(self, rank, favourite=None):
        host = self.hosts[rank]
        if host.election and host.election.lead:
            self._apply(host, host.election.resign("asked", self.now, favourite))

    def isolate(self, rank):
        self.cuts |= {
            pair
            for other in range(len(self.hosts))
            for pair in [(rank, other), (other, rank)]
            if other != rank
        }

    def calm(self):
        self.cuts, self.loss, self.duplication, self.delay = set(), 0.0, 0.0, 0.0

    def end_command(self, status):
        for host in self.hosts:
            if host.command == "running":
                host.command = status

    def pass_time(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = end

    def leaders(self):
        return [host.rank for host in self.hosts if host.election and host.election.lead]

    # The world

    def _me(self, host):
        return Leader(0, host.rank, f"node{host.rank}", host.incarnation, "", 0)

    def _at(self, delay, action, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action, arguments))

    def _up(self, host):
        return self.hosts[host.rank] is host and host.election is not None

    def _transmit(self, source, target, action, *arguments):
        for _ in range(1 + (self.random.random() < self.duplication)):
            if (source, target) not in self.cuts and self.random.random() >= self.loss:
                self._at(0.001 + self.random.uniform(0, self.delay), action, *arguments)

    def _request(self, sender, agent, receiver, ask, sent):
        # Signatures tie a request to one life of its recipient.
        if self._up(receiver) and not (receiver.outcome and ask.kind != "lead"):
            view, effects = receiver.election.receive(ask, self.now)
            self._apply(receiver, effects)
            assert view.record == receiver.disk, "a voter answered before it had stored"
            self._transmit(receiver.rank, sender.rank, self._reply, sender, agent, ask, view, sent)

    def _reply(self, host, agent, ask, view, sent):
        if self._up(host) and host.election is agent and self.now - sent < REQUEST_TIMEOUT:
            self._apply(host, agent.answered(ask, view, self.now))

    def _apply(self, host, effects):
        for effect in effects:
            match effect:
                case votes.StoreVote(record):
                    host.disk = record
                case votes.CallVoter(to, ask):
                    self._transmit(
                        host.rank, to, self._request, host, host.election, self.hosts[to], ask, self.now
                    )
                case votes.Elected(lead):
                    assert self.heads.setdefault(lead.epoch, lead.rank) == lead.rank, "two heads in one epoch"
                    self.elections.append((self.now, lead))
                    if host.run is None and self.rules.retries is not None:
                        claim = host.election.record.claim
                        host.run = Run.take_over(
                            f"run {self.now}", "", host.incarnation, claim, self.policy, self.now
                        )
                case votes.Deposed():
                    host.run = host.command = None

    def _tick(self, host, count):
        if not self._up(host):
            return
        host.election.eligible = not host.outcome
        self._apply(host, host.election.tick(self.now))
        if count % round(PROBE_PERIOD / TICK) == 0:
            self._probe(host)
        if host.run:
            self._conduct(host)
        self._at(TICK, self._tick, host, count + 1)

    def _probe(self, host):
        head = host.election.head
        if not (head and host.election.suspects_head):
            host.watch = None
            return
        host.watch = host.watch or HeadWatch(SILENCE, 1 if self.rules.store else 3)
        there = self.hosts[head.rank]
        reachable = there.election and not self.cuts & {(host.rank, head.rank), (head.rank, host.rank)}
        if not reachable or self.random.random() < self.loss:
            host.watch.probed(Probe.SILENT, Probe.SILENT)
        else:
            host.watch.probed(
                Probe.ACCEPTS_BUT_NO_REPLY, Probe.ANSWERED if there.election.lead else Probe.REFUSED
            )
        if host.watch.verdict:
            host.election.head_gone(head)

    def _conduct(self, host):
        election, run = host.election, host.run
        status = host.command if isinstance(host.command, int) else None
        facts = ClusterFacts(
            1,
            "",
            "session",
            exit=status,
            confirmed=election.confirmed,
            unconfirmed=election.unconfirmed,
            roll_answered=True,
        )
        for effect in run.step(facts, self.policy, self.now):
            match effect:
                case RecordClaim(claim):
                    self._apply(host, election.claim(claim))
                case StartCommand(attempt):
                    self._start_command(host, attempt)
                case SignalCommand(number):
                    host.command = -number
        if run.phase == "waiting":
            host.command = None
        if run.outcome and not host.outcome:
            host.outcome = run.outcome
            if run.outcome.code != 69:
                assert self.outcomes.setdefault(run.id, run.outcome.code) == run.outcome.code, (
                    "two outcomes of one run"
                )
                assert any(started == run.id for started, _ in self.starts), "an outcome without a command"

    def _start_command(self, host, attempt):
        run = host.run.id
        assert (run, attempt) not in self.starts, "an attempt ran twice"
        assert attempt <= self.rules.retries, "more attempts than --retries allows"
        assert run not in self.outcomes, "the command ran again after its outcome was told"
        assert not any(other.command == "running" and other.run.id == run for other in self.hosts), (
            "two commands at once"
        )
        self.starts.append((run, attempt))
        host.command = "running"
