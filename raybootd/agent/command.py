"""Carrying out a run's decisions on the head: the claim, and the command's process."""

import os
import time

from raybootd.agent.head import Head
from raybootd.agent.rays import Rays
from raybootd.agent.voter import Voter
from raybootd.core.run import ClusterFacts, Policy, RecordClaim, Retry, Run, SignalCommand, StartCommand
from raybootd.host import limits
from raybootd.rayctl import environment

NAME = "command"
LOG = "command.log"
COPIERS = (f"{NAME}-stdout", f"{NAME}-stderr")
LAST_OUTPUT = 1.0
# Hosts that start together come within this of each other. A run that cannot succeed waits for them, to tell them.
STRAGGLERS = 10.0


class Command:
    def __init__(self, head: Head, voter: Voter, rays: Rays) -> None:
        self._head, self._voter, self._rays, self._node = head, voter, rays, head.node
        plan, node = head.node.plan, head.node
        s = plan.settings
        self.policy = Policy(plan.minimum, s.retries, plan.voters, s.join_timeout, s.silence_timeout, s.grace)
        claim = voter.election.record.claim
        self.run = head.memory.run = head.memory.run or Run.take_over(
            node.incarnation, node.hostname, node.incarnation, claim, self.policy, time.monotonic()
        )

    async def step(self) -> None:
        node, run = self._node, self.run
        while effects := run.step(self._facts(), self.policy, time.monotonic()):
            for effect in effects:
                match effect:
                    case RecordClaim(claim):
                        self._voter.apply(self._voter.election.claim(claim))
                    case StartCommand():
                        node.journal.say(
                            f"{self._head.progress}; starting the command"
                            + f", attempt {run.attempt}" * (run.attempt > 0)
                        )
                        memory = self._head.memory
                        memory.formed, memory.verdict.spent, memory.oom_kills = True, True, limits.oom_kills()
                    case SignalCommand(number, reason):
                        node.journal.say(f"signalling the command: {reason}", "warning")
                        node.keeper.signal(NAME, number)
                    case Retry(reason):
                        node.journal.say(
                            f"the cluster failed first, so the command will run again: {reason}", "warning"
                        )
            await self._keep_process()
        await self._keep_process()

    async def _keep_process(self) -> None:
        """The phase is remembered first, and the keeper starts a child of one name once. So no new agent repeats it."""
        node, run = self._node, self.run
        node.keeper.remember("head", self._head.memory)
        if run.phase in ("waiting", "recording", "done"):
            await self.sweep()
        elif run.phase == "running" and NAME not in node.keeper.children:
            await node.changed.until(lambda: node.place and node.place.session, 5.0)
            env = environment.inherited(os.environ) | node.cluster_env()
            env |= {
                "RAYBOOTD_NODE_COUNT": str(len(self._head.roster.ready)),
                "RAYBOOTD_ATTEMPT": str(run.attempt),
            }
            copied = node.plan.settings.log_dir and not node.keeper.recall("terminal", bool, False)
            await node.keeper.spawn(
                NAME, list(node.plan.command), env, node.logs / LOG if copied else None, foreground=True
            )
            if error := node.keeper.children[NAME].error:
                node.journal.say(f"cannot start the command: {error}", "error")

    async def sweep(self) -> None:
        """The copiers of its output end by themselves, but only once their reader has taken all of it."""
        keeper = self._node.keeper
        if NAME in keeper.children:
            await keeper.sweep(NAME)
            await keeper.changed.until(lambda: not any(map(keeper.running, COPIERS)), LAST_OUTPUT)

    def _facts(self) -> ClusterFacts:
        node, head, roster, election = self._node, self._head, self._head.roster, self._voter.election
        child, session, own = (
            node.keeper.children.get(NAME),
            self._rays.session,
            roster.members.get(roster.head_rank),
        )
        now = time.monotonic()
        all_came = len(roster.members) >= node.plan.size or now - node.started > STRAGGLERS
        # With --on-missing, a host that was given up may yet be replaced.
        short = roster.hopeless() and not node.plan.settings.on_missing
        called = self.run.phase == "roll call"
        return ClusterFacts(
            ready=len(roster.ready),
            progress=head.progress,
            session=self._session_id(session.id if session else ""),
            head_ready=bool(own and own.ready and self._rays.head.state.node_id),
            hopeless=all_came and (short or bool(node.failure and not node.faults)),
            stop_signal=head.memory.stop_signal,
            exit=child.status if child else None,
            confirmed=election.confirmed,
            unconfirmed=election.unconfirmed,
            roll_answered=called
            and head.knows_everyone
            and all(m.gone or m.report.roll == self.run.roll for m in roster.members.values() if m.seated),
            cause=head.memory.verdict.cause(now),
        )

    def _session_id(self, offered: str) -> str:
        """With a store the tables outlast a restart of the head's Ray, and so does the command's driver."""
        running = self.run.phase in ("running", "roll call")
        return self.run.session if self._node.terms.store and running and not self._node.failure else offered
