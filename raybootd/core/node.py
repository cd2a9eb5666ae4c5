"""One node's decisions: `step(event, now, wall)` returns effects. It has no I/O and no clock.

An event first changes what some decider knows. Then every decider looks at the whole state and moves
towards what it wants, until none has more to do. Since deciders go by the state and not by the event,
a new agent that inherits the state simply carries on.

A handler returns False to say that its event has changed nothing for the others. That spares an idle
node the full round on each beat and probe.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct

from raybootd.core.cluster.orders import Orders
from raybootd.core.cluster.rendezvous import Rendezvous
from raybootd.core.cluster.table import Table
from raybootd.core.election.voter import Voter
from raybootd.core.head import HOOK, Head
from raybootd.core.health.own import Health
from raybootd.core.member.link import Follower
from raybootd.core.member.shutdown import Life
from raybootd.core.processes.services import Services
from raybootd.core.processes.supervisor import Supervisor
from raybootd.core.protocol import events
from raybootd.core.protocol.effects import Effect, Reply, Say, ShowProgress, TellPeersToStop, TellSupervisor
from raybootd.core.protocol.identity import Config, Identity
from raybootd.core.protocol.messages import (
    Answer,
    Assignment,
    Find,
    JoinReply,
    Leader,
    Order,
    Outcome,
    Report,
    Sighting,
)
from raybootd.core.ray.desired import Rays
from raybootd.core.ray.lifecycle import RaySlot
from raybootd.core.saved import Saved
from raybootd.core.state import State
from raybootd.core.units import show_duration
from raybootd.core.work import command
from raybootd.core.work.attempts import ABORT_GRACE
from raybootd.core.work.left_jobs import LeftJobs
from raybootd.core.work.stall import Stall
from raybootd.core.work.unplaceable import Demand
from raybootd.errors import UNAVAILABLE, RaybootdError

# Deciders that still change the state after this many rounds are undoing each other's work.
MOST_ROUNDS = 50
D = TypeVar("D")
ORDERS_THAT_CHANGE = ("stop", "drain", "undrain", "remove", "handover")


class Snapshot(Struct, frozen=True):
    """What the agent's parts may know of the state."""

    name: str
    report: Report
    assignment: Assignment | None
    in_touch: bool
    is_head: bool
    # This node is head, and its dashboard is not up yet.
    dashboard_starting: bool
    progress: str
    # Why this node is not ready; empty if it is.
    not_ready: str
    # The voters that do not answer, while there is no head.
    unanswering: list[str]
    restarts: dict[str, int]
    bring_up: dict[str, float]
    probe_seconds: dict[str, float]
    # Health findings so far, by check and severity.
    findings: dict[tuple[str, str], int]
    # This node is head, and a majority of the voters has yet to store what an operator has decided.
    decision_pending: bool


class AskHead(Struct, frozen=True):
    """The reply to an order that only the head can take. Without a `head`, there is none to ask."""

    head: Leader | None


class Node:
    def __init__(self, me: Identity, config: Config, saved: Saved, now: float) -> None:
        self.state = state = State(me, config, saved)
        state.now = now
        self.supervisor = Supervisor(state)
        self.services = Services(state, self.supervisor)
        self.health = Health(state)
        self.life = Life(state, self)
        # These exist once the node has its keys; the last two only on a voter, and on the head.
        self.follower: Follower | None = None
        self.rays: Rays | None = None
        self.voter: Voter | None = None
        self.head: Head | None = None
        self.telling_peers = False
        # Whether the last step may have changed what is saved.
        self.decided = False
        self._host_checked = False
        self._held_finds: dict[int, Find] = {}
        self._last_sighting: tuple[int | None, bool] = None, False
        self._progress_shown = self._status_told = ""
        self._ready_said = not me.first_agent

    @property
    def wake_at(self) -> float:
        """When the loop must send `Wake`."""
        ticks = min(
            self.voter.tick_at if self.voter else math.inf, self.head.table.tick_at if self.head else math.inf
        )
        return min(self.state.wake_at, ticks)

    def step(self, event: events.Event, now: float, wall: float) -> list[Effect]:
        state = self.state
        state.now, state.wall = now, wall
        self.decided = _HANDLERS[type(event)](self, event) is not False
        if self.decided:
            self._decide()
        effects, state.effects = state.effects, []
        return effects

    def snapshot(self) -> Snapshot:
        state, saved = self.state, self.state.saved
        return Snapshot(
            state.name,
            state.report(),
            saved.assignment,
            state.in_touch,
            self.head is not None,
            bool(self.head and saved.ray and not saved.ray.serves),
            state.progress,
            state.not_ready(),
            self.follower.unanswering() if self.follower else [],
            dict(saved.restarts),
            dict(saved.bring_up),
            dict(state.probe_seconds),
            dict(self.health.counts),
            bool(self.head and self.voter and not self.voter.decisions_are_safe),
        )

    # Deciding

    def _decide(self) -> None:
        state = self.state
        seen = None
        for _ in range(MOST_ROUNDS):
            state.wake_at = math.inf
            self.life.decide()
            self.health.decide()
            if self.voter:
                self.voter.decide()
            self._follow_leadership()
            if self._host_checked:
                self.services.decide()
            if self.rays:
                self.rays.decide()
            if self.head and state.saved.leadership:
                self.head.decide()
            # What one decider changes for another shows in the effects or in one of these.
            saved = state.saved
            now_seen = (
                len(state.effects),
                state.ray,
                saved.leadership,
                saved.failure,
                len(saved.set_up),
                self.rays and (self.rays.session, self.rays.stopped),
                self.head and (self.head.rendezvous.notice, self.head.everyone_left),
                self.life.stage,
            )
            if now_seen == seen:
                break
            seen = now_seen
        else:
            raise AssertionError(f"the deciders do not settle: {state.effects[-5:]}")
        self._tell_the_world()

    def _follow_leadership(self) -> None:
        state, voter, rays, leadership = self.state, self.voter, self.rays, self.state.saved.leadership
        if not (voter and rays and self.follower):
            return
        if self.head and (leadership is None or leadership.first_epoch != self.head.first_epoch):
            self.head.rendezvous.depose()
            self.head, rays.head_halted = None, False
        if leadership and self.head is None:
            self.head = Head(state, voter, rays, self.supervisor, leadership)
        if leadership:
            self.follower.turn_to(leadership.lead)
        else:
            self.follower.suggest(voter.head, first_hand=not voter.election.suspects_head)
            self.supervisor.stop(command.NAME, min(state.config.grace, ABORT_GRACE))
            self.supervisor.stop(HOOK)

    def _tell_the_world(self) -> None:
        """Once the deciders have settled, so that no one hears of a state that lasted only for a round."""
        state, saved, assignment = self.state, self.state.saved, self.state.saved.assignment
        if not state.not_ready():
            state.reached("ready")
            if state.in_touch and not (saved.unreported or self.head):
                state.journal_whole()
        outcome = saved.outcome
        if self.follower:
            self.follower.decide()
        elif state.config.mode == "run" and state.passed(state.me.started + state.config.join_timeout):
            timeout = show_duration(state.config.join_timeout)
            state.end(Outcome(UNAVAILABLE, f"gave up after {timeout}: {state.progress}"))
        if saved.outcome is not outcome:
            self._decide()
            return
        if self._held_finds:
            self._answer_finds()
        joined = assignment if state.in_touch else None
        settled = joined and joined.state in ("ready", "stopping")
        progress = "" if settled or self.life.outcome else state.progress
        if progress != self._progress_shown:
            self._progress_shown, self._ready_said = progress, self._ready_said and not (progress and joined)
            state.do(ShowProgress(progress))
        if joined and joined.state == "ready" and not self._ready_said:
            self._ready_said = True
            if state.config.mode == "serve":
                state.say(f"ready: {state.progress}")
        status = f"{joined.role}, {state.progress}, head {joined.lead.name}" if joined else state.progress
        if status != self._status_told:
            self._status_told = status
            state.do(TellSupervisor(status))

    # Events of the node as a whole

    def _wake(self, event: events.Wake) -> bool:
        state, changed = self.state, False
        if self.voter and state.now >= self.voter.tick_at:
            changed = self._in_election(self.voter, self.voter.tick)
        if changed or state.now >= state.wake_at:
            return True
        if self.head:
            self.head.table.decide()
        return False

    def _in_election(self, voter: Voter, act: Callable[..., None], *arguments: object) -> bool:
        before = voter.outlook()
        act(*arguments)
        if self.head and self.head.command:
            self.head.command.renew_lease()
        return voter.outlook() != before

    def _voter_replied(self, event: events.VoterReplied) -> bool:
        assert self.voter
        return self._in_election(self.voter, self.voter.replied, event)

    def _head_probed(self, event: events.HeadProbed) -> bool:
        watcher = self.voter if event.asked.watcher == "voter" else self.follower
        assert watcher
        return watcher.head_probed(event)

    def _waiting(self, event: events.Waiting) -> None:
        self.state.progress = self.state.cannot_vote = event.text

    def _connected(self, event: events.Connected) -> None:
        state = self.state
        state.cannot_vote = ""
        state.reached("agent")
        state.saved.topology = state.saved.topology or event.topology
        state.rdma_ports = event.rdma_ports
        if event.quarantine:
            self.health.restored(event.quarantine)
        self.voter = Voter(state, event.record) if event.record is not None else None
        if self.voter is None:
            state.saved.voters = state.config.voter_names
            if state.saved.leadership:
                state.saved.leadership = None
                state.say(f"{state.name} is head no longer: the new peers do not make it a voter", "warning")
        self.rays = Rays(state, self.supervisor, self.voter, self.health)
        self.follower = Follower(state)

    def _secret_loaded(self, event: events.SecretLoaded) -> None:
        state = self.state
        state.profile, state.has_former_secret = state.profile | {"secret": event.digest}, event.has_former

    def _address_chosen(self, event: events.AddressChosen) -> None:
        self.state.saved.address = event.address
        self.state.do(Say(f"the address is {event.address}: {event.reason}", shown=False))

    def _rank_confirmed(self, event: events.RankConfirmed) -> None:
        assert self.voter
        self.voter.rank_confirmed, self.state.cannot_vote = True, ""

    def _noticed(self, event: events.Noticed) -> None:
        self.state.note(event.fault, event.consequence)
        if event.restart_cause:
            self.state.count_restart(event.fault.process, event.restart_cause)

    def _on_host_checked(self, event: events.HostChecked) -> None:
        if event.fault:
            self.state.fail(self.state.note(event.fault), leave=True)
        self._host_checked = True
        self.services.start()

    def _children_changed(self, event: events.ChildrenChanged) -> None:
        child = event.children.get(command.NAME)
        if child and child.error and command.NAME not in self.supervisor.children:
            self.state.say(f"cannot start the command: {child.error}", "error")
        self.state.stop_signal = event.stop_signal
        self.state.killed_after = self.state.config.kill_wait if event.kill_follows else None
        self.supervisor.changed(event.children)

    def _logs_flushed(self, event: events.LogsFlushed) -> None:
        self.state.logs_flushed = max(self.state.logs_flushed, event.number)

    def _peers_told(self, event: events.PeersTold) -> None:
        self.telling_peers = False

    # Requests

    def _request(self, request: events.Request) -> bool:
        state, number, message = self.state, request.number, request.message
        if request.route == "vote":
            if self.voter:
                return self._in_election(self.voter, self.voter.asked, number, message)
            state.do(Reply(number, error=f"{state.name} does not vote"))
        elif request.route == "join":
            if self.head:
                news = self.head.rendezvous.join(number, message)
                self.head.table.decide()
                return news
            state.do(Reply(number, JoinReply(retired=bool(self.follower) and not self.voter)))
        elif request.route == "recheck":
            self.health.undrain(number)
        elif request.route == "find":
            self._held_finds[number] = message
            if not message.hold or self._is_news(message):
                self._answer_find(number)
        else:
            try:
                state.do(Reply(number, self._order(request.route, message)))
            except RaybootdError as error:
                state.do(Reply(number, error=str(error)))
        return request.route in ORDERS_THAT_CHANGE

    def _order(self, route: str, order: Order) -> object:
        state, assignment = self.state, self.state.saved.assignment
        if self.head and self.voter and self.rays:
            return Orders(state, self.voter, self.rays, self.head).take(route, order)
        if assignment and state.in_touch and assignment.lead.incarnation != state.me.incarnation:
            return AskHead(assignment.lead)
        if route != "stop":
            return AskHead(None)
        if not (order.passed_on or state.saved.stop_ordered):
            self.telling_peers = True
            state.do(TellPeersToStop())
        state.saved.stop_ordered = True
        return Answer(
            False, f"there is no head, so {state.name} stops, and tells every node that it can reach"
        )

    def _request_over(self, event: events.RequestOver) -> bool:
        if event.number in self._held_finds:
            self._answer_find(event.number)
        elif self.head:
            self.head.rendezvous.request_over(event.number, event.caller_gone)
            self.head.table.decide()
        return False

    def _known_head(self) -> Leader | None:
        if self.voter:
            return self.voter.head
        return (
            self.state.saved.assignment.lead if self.state.saved.assignment and self.state.in_touch else None
        )

    def _is_news(self, find: Find) -> bool:
        head = self._known_head()
        return self.state.saved.stop_ordered or bool(head and head.epoch != find.unless)

    def _answer_find(self, number: int) -> None:
        state, me = self.state, self.state.me
        find = self._held_finds.pop(number)
        record = self.voter.election.record if self.voter else state.saved.vote
        sighting = Sighting(
            state.name,
            me.incarnation,
            me.rank,
            self._known_head(),
            state.saved.stop_ordered,
            state.config.voter_names,
            voters_settled=bool(self.voter and record and record.head and not record.former_voters),
            epoch=record.epoch if record else 0,
            listed_as=state.config.listed_as,
            decisions=record.decisions if record and find.with_decisions else None,
            sets_no_example=bool(self.life.outcome) or not state.config.kept_unencrypted,
        )
        state.do(Reply(number, sighting))

    def _answer_finds(self) -> None:
        head = self._known_head()
        sighting = head.epoch if head else None, self.state.saved.stop_ordered
        if sighting != self._last_sighting:
            self._last_sighting = sighting
            for number in [number for number, find in self._held_finds.items() if self._is_news(find)]:
                self._answer_find(number)


def _to(
    find: Callable[[Node, Any], D | None], method: Callable[[D, Any], object]
) -> Callable[[Node, Any], object]:
    """An event for a decider that has gone, as after a change of head, is dropped."""
    return lambda node, event: method(decider, event) if (decider := find(node, event)) else False


def _voter(node: Node, event: object) -> Voter | None:
    return node.voter


def _follower(node: Node, event: object) -> Follower | None:
    return node.follower


def _rendezvous(node: Node, event: object) -> Rendezvous | None:
    return node.head.rendezvous if node.head else None


def _table(node: Node, event: object) -> Table | None:
    return node.head.table if node.head else None


def _rays(node: Node, event: object) -> Rays | None:
    return node.rays


def _slot(node: Node, event: events.RayEvent) -> RaySlot | None:
    return node.rays.slots[event.name] if node.rays else None


_HANDLERS: dict[type[events.Event], Callable[[Node, Any], object]] = {
    events.Wake: Node._wake,
    events.Waiting: Node._waiting,
    events.Connected: Node._connected,
    events.SecretLoaded: Node._secret_loaded,
    events.AddressChosen: Node._address_chosen,
    events.RankConfirmed: Node._rank_confirmed,
    events.CannotGoOn: lambda node, event: node.state.end(event.outcome),
    events.Noticed: Node._noticed,
    events.HostChecked: Node._on_host_checked,
    events.Request: Node._request,
    events.RequestOver: Node._request_over,
    events.VoteStored: _to(_voter, Voter.vote_stored),
    events.FormerVotersAnswered: _to(_voter, Voter.former_voters_answered),
    events.StoreProved: _to(_voter, Voter.store_proved),
    events.VoterReplied: Node._voter_replied,
    events.HeadSought: _to(_follower, Follower.head_sought),
    events.PollEnded: _to(_follower, Follower.poll_ended),
    events.HeadProbed: Node._head_probed,
    events.WitnessesAnswered: _to(_follower, Follower.witnesses_answered),
    events.PeersTold: Node._peers_told,
    events.RivalChecked: _to(_rendezvous, Rendezvous.rival_checked),
    events.CallerRefused: _to(_rendezvous, Rendezvous.caller_refused),
    events.MembersProbed: _to(_table, Table.members_probed),
    events.RayletReached: _to(_table, Table.raylet_reached),
    events.TableSynced: _to(_table, Table.synced),
    events.CommandLogRead: _to(
        lambda node, _: node.head.command if node.head else None, command.Command.log_read
    ),
    events.JobsListed: _to(
        lambda node, _: node.head.command.jobs if node.head and node.head.command else None, LeftJobs.listed
    ),
    events.DemandRead: _to(lambda node, _: node.head.demand if node.head else None, Demand.read),
    events.MovementSought: _to(
        lambda node, _: node.head.command.stall if node.head and node.head.command else None, Stall.sought
    ),
    events.StoreUsed: _to(_rays, Rays.store_used),
    events.ChildrenChanged: Node._children_changed,
    events.Swept: lambda node, event: node.supervisor.swept(event.name),
    events.RayLaunched: _to(_slot, RaySlot.launched),
    events.RayReported: _to(_slot, RaySlot.reported),
    events.RayPortClosed: _to(_slot, RaySlot.port_closed),
    events.RayExamined: _to(_rays, Rays.examined),
    events.Diagnosed: _to(_slot, RaySlot.diagnosed),
    events.GcsAnswered: _to(_rays, Rays.gcs_answered),
    events.DrainAnswered: _to(_slot, RaySlot.drain_answered),
    events.LogsFlushed: Node._logs_flushed,
    events.HealthLooked: lambda node, event: node.health.looked(event),
    events.LookedAgain: lambda node, event: node.health.looked_again(event),
    events.ProbesRan: lambda node, event: node.services.probes_ran(event),
}
