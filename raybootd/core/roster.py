"""The head's list of members: who has a seat, who waits, and who has gone."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from raybootd.core import topology
from raybootd.core.findings import Quarantine
from raybootd.core.hostlist import fold
from raybootd.core.messages import Compatibility, Decisions, Fault, NodeStatus, Report, Role
from raybootd.core.silence import FROZEN_AFTER, KEEPALIVE_SILENCE, PROBE_PERIOD, Probe
from raybootd.core.units import show_duration

# A head that finds most others silent at once may be the one that is cut off, and waits this many timeouts.
SELF_SUSPICION = 3
STARTS_AT_ONCE = 256
START_PATIENCE = 15.0
# Nodes that have gone and are not among the peers are forgotten after this long, or once there are this many.
FORGET_AFTER = 3600.0
MOST_DEPARTED = 256


@dataclass(frozen=True)
class Unregister:
    """Tell Ray that this node is dead."""

    node_id: str
    reason: str


@dataclass(frozen=True)
class Noted:
    fault: Fault


Effect = Unregister | Noted


@dataclass(frozen=True)
class Limits:
    minimum: int
    maximum: int | None
    # The names of the first ranks, as far as the peers give them.
    expected: tuple[str, ...]
    silence_timeout: float
    dedicated_head: bool = False
    # The head runs a raylet for tasks in any case. Only that of a standing cluster with a store need not.
    head_needs_seat: bool = True
    # The voters by name, where the peers may change.
    voters: tuple[str, ...] = ()


@dataclass(eq=False)
class Member:
    rank: int
    name: str
    report: Report
    seated: bool = False
    # It may start its Ray.
    released: bool = False
    drain: bool = False
    # An operator has retired it. It is drained too, and is told to exit.
    removed: bool = False
    polls: int = 0
    # When it sent its report, by its own clock.
    reported_at: float = 0.0
    lost: bool = False
    # It is silent, but the head may be the one that is cut off.
    doubted: bool = False
    # Seconds, counted in probes, for which nothing on its host has answered; and for which its agent has refused.
    silent: float = 0.0
    refused: float = 0.0
    # For how long it has held no poll.
    unheard: float = 0.0
    # This member's node in Ray's table, by its state there.
    alive: str = ""
    dead: str = ""
    # Why the head will not have this member, found after it was admitted.
    refusal: str = ""
    # An order to go into quarantine that it has not obeyed yet; or the kind of finding for which it is spared.
    ordered_out: Quarantine | None = None
    spared: str = ""
    # It has given its seat to a spare, and does not get it back merely because its Ray still runs.
    swapped_out: bool = False

    @property
    def quarantine(self) -> Quarantine | None:
        return self.report.quarantine or self.ordered_out

    @property
    def gone(self) -> bool:
        return self.lost or self.report.phase in ("failed", "left")

    @property
    def in_ray(self) -> bool:
        return bool(self.alive) and self.alive == self.report.node_id

    @property
    def ready(self) -> bool:
        report, in_ray = self.report, self.in_ray and not self.doubted
        return self.seated and in_ray and report.phase == "up" and not report.unready and not self.drain

    @property
    def out_of_touch(self) -> bool:
        """Its raylet has ended, and its agent has said nothing since."""
        return not self.polls and self.dead == self.report.node_id != ""

    @property
    def state(self) -> str:
        if self.drain and (self.gone or self.doubted or self.out_of_touch):
            return "drained"
        if self.lost or self.doubted or (self.out_of_touch and not self.gone):
            return "lost"
        if self.quarantine and not self.gone:
            return "quarantined"
        if self.report.phase != "up":
            return self.report.phase
        return "ready" if self.ready else "unready" if self.report.unready else "starting"


@dataclass
class Roster:
    """Each change costs the same whatever the cluster's size; `touched` collects whom it concerns."""

    limits: Limits
    compatibility: Compatibility
    head_rank: int
    head_name: str
    # The head's own version, secret and settings.
    profile: dict[str, str] = field(default_factory=dict)
    members: dict[int, Member] = field(default_factory=dict)
    ready: set[int] = field(default_factory=set)
    seated: set[int] = field(default_factory=set)
    waiting: set[int] = field(default_factory=set)
    # Members that hold no poll, and so need probing.
    unheard: set[int] = field(default_factory=set)
    touched: set[int] = field(default_factory=set)
    refusals: dict[str, str] = field(default_factory=dict)
    # False while Ray may have nodes from before this head, whose seats must not be given away.
    seating: bool = True
    # True while more nodes than there are seats may be about to come, and their domains decide who gets one.
    gathering: bool = False
    _has_topology: bool = False
    # The nodes whose seats are free.
    _vacated: list[Report] = field(default_factory=list)
    _queue: dict[int, None] = field(default_factory=dict)
    _starting: dict[int, float] = field(default_factory=dict)
    _ranks: dict[tuple[str, int], int] = field(default_factory=dict)
    _names: Counter[str] = field(default_factory=Counter)
    _next_rank: int = 0
    decisions: Decisions | None = None
    drained: frozenset[str] = frozenset()
    removed: frozenset[str] = frozenset()
    # Members that stand for a node in Ray's table until it reports, by its id there.
    _stand_ins: dict[str, Member] = field(default_factory=dict)
    # Ranks that may be forgotten, each with when it was first seen gone.
    _departed: dict[int, float | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._next_rank = len(self.limits.expected)
        self._listed = {name: rank for rank, name in enumerate(self.limits.expected)}

    # Joining

    def rank_for(self, report: Report) -> int:
        # While the peers are being changed, ranks differ between nodes. The head's list counts.
        by_name = report.listed_as and not set(report.voters).isdisjoint(self.limits.voters)
        if by_name and report.listed_as in self._listed:
            return self._listed[report.listed_as]
        if report.rank is not None and not by_name and not self._is_anothers(report):
            holder = self.members.get(report.rank)
            if not (report.rank_given and holder and holder.report.address != report.address):
                return report.rank
        if (known := self._ranks.get((report.hostname, report.port))) is not None:
            return known
        return self.free_rank()

    def _is_anothers(self, report: Report) -> bool:
        """A head once gave it this rank, which a longer list of peers has since given to a host by name."""
        return report.rank_given and bool(self.limits.voters) and (report.rank or 0) < len(self._listed)

    def free_rank(self) -> int:
        while self._next_rank in self.members:
            self._next_rank += 1
        return self._next_rank

    def rival(self, report: Report) -> Member | None:
        """The member that holds this report's rank. Only if it still answers is the report a duplicate."""
        holder = self.members.get(self.rank_for(report))
        if holder is None or holder.gone or holder.report.incarnation in ("", report.incarnation):
            return None
        return holder

    def mismatch(self, report: Report) -> str:
        """Why this node cannot be of this cluster; empty if it can."""
        ours, theirs = self.compatibility, report.compatibility
        differences = [
            (f"runs `raybootd {theirs.mode}`", f"runs `raybootd {ours.mode}`", "use the same line"),
            (_store(theirs), _store(ours), "give the same --head-store"),
            (_tls(theirs), _tls(ours), "give the same"),
        ]
        # A node that has taken a change of the peers earlier or later than the head is no stranger.
        if not (
            report.voters and (report.node_id or report.profile.get("peers") != self.profile.get("peers"))
        ):
            counts = (f"counts {node.voters} voters" for node in (theirs, ours))
            differences.insert(1, (next(counts), next(counts), "give the same --peers and --voters"))
        if ours.retries is not None and theirs.retries is not None:
            differences.append((_retries(theirs), _retries(ours), "give the same"))
        # A Ray that already runs is not affected by an upgrade on disk.
        if not report.node_id:
            differences += [
                (f"has Ray {theirs.ray}", f"has Ray {ours.ray}", "install the same version"),
                (f"has Python {theirs.python}", f"has Python {ours.python}", "install the same version"),
            ]
        rank = "" if report.rank is None else f" (rank {report.rank})"
        for has, head_has, remedy in differences:
            if has != head_has:
                return f"{report.hostname}{rank} {has}, but the head {self.head_name} {head_has}; {remedy} on both"
        return ""

    def report(self, report: Report) -> tuple[Member, list[Effect]]:
        rank = self.rank_for(report)
        effects: list[Effect] = []
        if self._stand_ins and report.incarnation:
            self._clear_stand_ins(report, rank)
        member = self.members.get(rank)
        if member is None:
            member = self.members[rank] = Member(
                rank, self._name(report.hostname, rank), report, drain=report.drain
            )
        elif member.report.hostname != report.hostname:
            self._names[member.name] -= 1
            member.name = self._name(report.hostname, rank)
        was_gone, before, member.report = member.gone, member.report, report
        if before.incarnation != report.incarnation:
            # It is back before its silence was noticed.
            if before.incarnation and before.node_id and not was_gone:
                effects.append(Noted(Fault(member.name, "host", "the node has restarted without a word")))
            member.refusal = ""
            member.drain |= report.drain
        if before.node_id not in ("", report.node_id, member.dead):
            effects.append(Unregister(before.node_id, f"the raylet on {member.name} has ended"))
        if report.fault and (before is report or not before.fault or report.fault.time != before.fault.time):
            effects.append(Noted(report.fault))
        self._has_topology |= bool(report.domain or report.switch)
        member.lost = member.doubted = False
        member.silent = member.refused = member.unheard = 0.0
        self._forget_former_rank(report, rank)
        self.refusals.pop(report.hostname, None)
        self._apply_decisions(member)
        self._update(member)
        return member, effects

    def _clear_stand_ins(self, report: Report, rank: int) -> None:
        """A raylet's label has the rank with which it started, which a change of the peers may have given to another."""
        own, there = self._stand_ins.pop(report.node_id, None), self.members.get(rank)
        if there and there is not own and not there.report.incarnation:
            self._stand_ins.pop(there.report.node_id, None)
            if not is_same_host(there, report.hostname, report.address):
                self._forget(there, free_seat=False)
                self._next_rank = max(self._next_rank, rank + 1)
                self.found_in_ray(replace(there.report, rank=self.free_rank()), there.silent)
        if own and own.rank != rank and self.members.get(own.rank) is own and not own.report.incarnation:
            self._forget(own, free_seat=False)

    def _forget_former_rank(self, report: Report, rank: int) -> None:
        """A node whose name resolves late learns its true rank after it was given one."""
        former = self.members.get(self._ranks.get((report.hostname, report.port), rank))
        self._ranks[report.hostname, report.port] = rank
        if former and former.rank != rank and former.report.incarnation == report.incarnation:
            former.lost = True
            self._update(former)
            self.members[rank].name = self.members.pop(former.rank).name
            self.touched.discard(former.rank)
            self._departed.pop(former.rank, None)

    def found_in_ray(self, report: Report, silent: float) -> None:
        """Keep the seat of a node that Ray has from before this head, until it reports or is found gone."""
        member, _ = self.report(report)
        member.silent, self._stand_ins[report.node_id] = silent, member
        self.table(member, report.node_id, alive=True)

    def poll_opened(self, member: Member) -> None:
        member.polls += 1
        self._update(member)

    def poll_closed(self, member: Member, broken: bool) -> None:
        member.polls -= 1
        if not member.polls and not member.gone:
            self.unheard.add(member.rank)
            if broken:
                member.silent = min(KEEPALIVE_SILENCE, self.limits.silence_timeout / 2)

    # What Ray and the probes say

    def table(self, member: Member, node_id: str, alive: bool) -> None:
        if alive:
            member.alive = node_id
        elif member.report.node_id == node_id:
            member.alive, member.dead = "", node_id
        self._update(member)

    def probed(self, results: dict[int, tuple[Probe, Probe]], cut_off: bool = False) -> list[Effect]:
        """One round of probes of the agent and raylet of members that hold no poll.

        With `cut_off`, the silence may be this head's own, and a successor would inherit whatever it tells Ray.
        """
        effects: list[Effect] = []
        sent = (rank for rank, probes in results.items() if Probe.NOT_SENT not in probes)
        suspects = [self.members[rank] for rank in sent if rank in self.unheard]
        for member in suspects:
            _, raylet = probes = results[member.rank]
            member.silent = member.silent + PROBE_PERIOD if probes == (Probe.SILENT,) * 2 else 0.0
            member.unheard += PROBE_PERIOD
            closed = Probe.REFUSED in probes and Probe.ACCEPTS_BUT_NO_REPLY not in probes
            member.refused = member.refused + PROBE_PERIOD if closed else 0.0
            if raylet is Probe.REFUSED and member.alive:
                effects += self._bury(
                    member, "raylet", "the raylet is gone, and the agent does not say why", 0.0
                )
        timeout = self.limits.silence_timeout
        others = sum(not member.gone for member in self.members.values()) - 1 if suspects else 0
        if others >= 3 and sum(member.silent > 0 for member in suspects) * 2 > others:
            timeout *= SELF_SUSPICION
        for member in suspects:
            if cut_off and member.silent and member.report.node_id not in ("", member.dead):
                # Once the network is back, it still has half of the timeout in which to return.
                member.silent = min(member.silent, self.limits.silence_timeout / 2)
                if member.unheard >= timeout and not member.doubted:
                    member.doubted = True
                    self._update(member)
            elif member.silent >= timeout:
                effects += self._lose(member, "host", "the host stopped answering", member.silent)
            elif member.refused >= self.limits.silence_timeout:
                effects += self._lose(member, "agent", "the agent is gone", member.refused)
            elif member.unheard >= max(FROZEN_AFTER, timeout) and not (member.alive or member.silent):
                effects += self._lose(member, "host", "its agent and raylet are frozen", member.unheard)
        return effects

    def _lose(self, member: Member, process: str, text: str, lag: float) -> list[Effect]:
        effects = self._bury(member, process, text, lag)
        member.lost = True
        self._update(member)
        return effects

    def _bury(self, member: Member, process: str, text: str, lag: float) -> list[Effect]:
        # A host that was drained may be switched off.
        planned = member.drain and not member.report.node_id
        fault = Fault(member.name, process, text, lag=lag, minor=not member.seated)
        effects: list[Effect] = [] if planned else [Noted(fault)]
        if node_id := member.report.node_id:
            effects.append(Unregister(node_id, f"{member.name}: {text}"))
            member.alive, member.dead = "", node_id
            self._update(member)
        return effects

    # Seats

    def obey(self, decisions: Decisions | None) -> None:
        if decisions is None or decisions == self.decisions:
            return
        self.decisions = decisions
        self.drained, self.removed = frozenset(decisions.drained), frozenset(decisions.removed)
        for member in list(self.members.values()):
            if self._apply_decisions(member):
                self._update(member)

    def _apply_decisions(self, member: Member) -> bool:
        """False if nothing has changed. A head that had to stand though it was set aside keeps what it needs."""
        if self.decisions is None:
            return False
        before, name, leads = (
            (member.drain, member.removed),
            self.lasting_name(member),
            member.rank == self.head_rank,
        )
        member.removed = name in self.removed and not leads
        member.drain = (name in self.drained or name in self.removed) and not (
            leads and self.limits.head_needs_seat
        )
        return before != (member.drain, member.removed)

    def lasting_name(self, member: Member) -> str:
        """By which a decision knows it, also while it is away."""
        if member.rank < len(self.limits.expected):
            return self.limits.expected[member.rank]
        return member.report.listed_as or member.name

    def forget_departed(self, now: float) -> float:
        """Returns when to call this again."""
        for rank, since in list(self._departed.items()):
            member, self._departed[rank] = self.members[rank], since or now
            overdue = (
                member.removed or len(self._departed) > MOST_DEPARTED or now >= (since or now) + FORGET_AFTER
            )
            if not member.polls and (overdue or not member.report.incarnation):
                self._forget(member)
        return min((since for since in self._departed.values() if since), default=math.inf) + FORGET_AFTER

    def _forget(self, member: Member, free_seat: bool = True) -> None:
        rank, report = member.rank, member.report
        for ranks in (self.ready, self.seated, self.waiting, self.unheard, self.touched):
            ranks.discard(rank)
        for table in (self.members, self._departed, self._queue, self._starting):
            table.pop(rank, None)
        if self._ranks.get((report.hostname, report.port)) == rank:
            del self._ranks[report.hostname, report.port]
        self._stand_ins.pop(report.node_id, None)
        self._names -= Counter([member.name])
        self.refusals.pop(member.name, None)
        if free_seat and rank >= len(self._listed):
            self._next_rank = min(self._next_rank, rank)

    def order_out(self, member: Member, quarantine: Quarantine) -> None:
        member.ordered_out = quarantine
        self._update(member)

    def swap_for_spare(self, member: Member) -> None:
        """The member becomes a spare in turn. Without a spare, and for the head, nothing changes."""
        spares = [rank for rank in self.waiting if not self.members[rank].report.unready]
        if spares and member.seated and member.rank != self.head_rank:
            fresh = [rank for rank in spares if not self.members[rank].swapped_out] or spares
            (rank,) = topology.choose({r: self.members[r].report for r in fresh}, (), [member.report], 1)
            member.seated, member.swapped_out = False, True
            self.waiting.add(member.rank)
            self._file(member)
            self._seat(self.members[rank])

    def refuse(self, member: Member, reason: str) -> None:
        member.refusal = self.refusals[member.name] = reason
        self._update(member)

    def open_seats(self) -> None:
        self.seating = True
        for rank in sorted(self.members):
            self._update(self.members[rank])

    @property
    def next_release(self) -> float:
        """When a member that waits to start Ray may do so at the latest."""
        return (
            next(iter(self._starting.values())) + START_PATIENCE
            if self._queue and self._starting
            else math.inf
        )

    def release(self, now: float) -> None:
        """Let seated members start Ray, no more at once than GCS keeps up with."""
        while self._starting and now >= next(iter(self._starting.values())) + START_PATIENCE:
            del self._starting[next(iter(self._starting))]
        while self._queue and len(self._starting) < STARTS_AT_ONCE:
            rank = next(iter(self._queue))
            del self._queue[rank]
            self._starting[rank], self.members[rank].released = now, True
            self.touched.add(rank)

    def _counts(self, member: Member) -> bool:
        return not (member.rank == self.head_rank and (self.limits.dedicated_head or member.quarantine))

    def _update(self, member: Member) -> None:
        report, rank = member.report, member.rank
        idle = not report.node_id and (member.drain or report.leaving)
        out = member.quarantine and not (rank == self.head_rank and self.limits.head_needs_seat)
        wanted = not (member.gone or idle or member.refusal or out)
        if self._has_topology and rank in self.seated and (member.quarantine or not wanted):
            self._vacated = [*self._vacated[-len(self.waiting) - 1 :], report]
        member.seated &= wanted
        if member.gone and (member.removed or rank >= len(self._listed)):
            self._departed.setdefault(rank, None)
        else:
            self._departed.pop(rank, None)
        _mark(self.waiting, rank, wanted and not member.seated)
        _mark(self.unheard, rank, not member.polls and not member.gone)
        self._file(member)
        self._fill_seats(member)

    def _file(self, member: Member) -> None:
        _mark(self.seated, member.rank, member.seated and self._counts(member))
        _mark(self.ready, member.rank, member.ready and self._counts(member))
        self.touched.add(member.rank)
        if member.report.node_id or not member.seated:
            member.released = False
            self._queue.pop(member.rank, None)
            self._starting.pop(member.rank, None)
        elif not member.released:
            self._queue[member.rank] = None

    def _fill_seats(self, changed: Member) -> None:
        head = self.members.get(self.head_rank)
        if (
            head
            and self.head_rank in self.waiting
            and (self.limits.head_needs_seat or not self._counts(head))
        ):
            self._seat(head)
        # One that Ray has alive comes first, so that no work is thrown away.
        in_ray = changed.report.node_id and (changed.alive == changed.report.node_id or self._room() > 0)
        if in_ray and changed.rank in self.waiting and not changed.swapped_out:
            self._seat(changed)
        # A spare that has become head needs a seat that another has. The highest rank gives up its own.
        # That waits while a silent member may yet turn out to be gone.
        while self._room() < 0 and self.seating and self.seated.isdisjoint(self.unheard):
            if not (others := self.seated - {self.head_rank}):
                break
            member = self.members[min(others, key=lambda rank: (self.members[rank].in_ray, -rank))]
            member.seated = False
            self.waiting.add(member.rank)
            self._file(member)
        if self.seating and self.waiting and (room := self._room()) > 0:
            for rank in self._next_in_line(room):
                self._seat(self.members[rank])

    def _next_in_line(self, room: int) -> list[int]:
        if not self._has_topology:
            return heapq.nsmallest(room, self.waiting)
        if self.gathering:
            return []
        waiting = {rank: self.members[rank].report for rank in self.waiting}
        seated = (self.members[rank].report for rank in self.seated) if len(waiting) > room else ()
        return topology.choose(waiting, seated, self._vacated, room)

    def _room(self) -> int:
        reserved = (
            self.head_rank not in self.members
            and self.limits.head_needs_seat
            and not self.limits.dedicated_head
        )
        return (self.limits.maximum or len(self.members) + 1) - len(self.seated) - reserved

    def _seat(self, member: Member) -> None:
        member.seated, member.swapped_out = True, False
        self.waiting.discard(member.rank)
        self._file(member)

    def _name(self, hostname: str, rank: int) -> str:
        name = f"{hostname}-{rank}" if self._names[hostname] else hostname
        self._names[name] += 1
        return name

    # Reading

    def find(self, name: str) -> Member | None:
        named = (
            m
            for m in self.members.values()
            if name.lower() in (m.name.lower(), m.report.address, str(m.rank), self.lasting_name(m))
        )
        return next(named, None)

    def role(self, member: Member) -> Role:
        if member.rank == self.head_rank:
            return "head"
        return (
            "spare"
            if self.seating and not (self.gathering and self._has_topology) and member.rank in self.waiting
            else "worker"
        )

    def missing(self) -> list[str]:
        """Hosts that should be here, and have never come or have gone."""
        names = {rank: name for rank, name in self.absent().items() if name not in self.drained}
        for rank, member in self.members.items():
            if (member.gone or member.doubted or member.out_of_touch) and not member.drain:
                names[rank] = member.name
        return [names[rank] for rank in sorted(names)]

    def absent(self) -> dict[int, str]:
        """The peers that have never come and were not removed, by rank."""
        peers = enumerate(self.limits.expected)
        return {rank: name for rank, name in peers if rank not in self.members and name not in self.removed}

    @property
    def needed(self) -> int:
        """The minimum, less the nodes that operators have taken out and that no spare can replace."""
        if not (aside := self.drained | self.removed):
            return self.limits.minimum
        names = self._listed.keys() | map(self.lasting_name, self.members.values())
        known = max(len(names | aside) - self.limits.dedicated_head, self.limits.minimum)
        return max(0, min(self.limits.minimum, known - len(aside)))

    def hopeless(self) -> bool:
        """Whether so many nodes have been given up that the rest cannot make the minimum."""
        failed = sum(
            member.report.phase == "failed" or bool(member.quarantine) for member in self.members.values()
        )
        known = max(len(self.members.keys() | range(len(self.limits.expected))), self.limits.minimum)
        return failed > 0 and known - self.limits.dedicated_head - failed < self.limits.minimum

    def whole(self) -> bool:
        return len(self.ready) >= self.needed and not self._awaited()

    def _awaited(self) -> list[Member]:
        """Those that have a seat and should be ready, but are not."""
        return [m for rank in sorted(self.seated - self.ready) if not (m := self.members[rank]).drain]

    def progress(self) -> str:
        """`14/16 nodes; waiting for gpu[03,07]`."""
        count, needed, slow = len(self.ready), self.needed, self._awaited()
        parts = [f"{count}/{max(needed, count + len(slow))} nodes"]
        if missing := self.missing():
            parts.append(f"{'waiting for' if count < needed else 'without'} {fold(missing, most=8)}")
        out = [member.name for member in self.members.values() if member.quarantine]
        if out:
            parts.append(f"{fold(out, most=8)} quarantined")
        elif not missing and (short := needed - count - len(slow)) > 0:
            parts.append(f"waiting for {short} more")
        if self.drained:
            parts.append(f"{fold(sorted(self.drained), most=8)} drained")
        slow = [member for member in slow if not member.out_of_touch]
        if blocked := next((member for member in slow if member.report.unready), None):
            parts.append(f"{blocked.name}: {blocked.report.unready}")
        elif slow:
            parts.append(f"Ray is starting on {fold((member.name for member in slow), most=4)}")
        parts += list(self.refusals.values())[:1]
        return "; ".join(parts)

    def statuses(self) -> list[NodeStatus]:
        rows = [
            NodeStatus(
                m.name,
                rank,
                m.report.address,
                self.role(m),
                m.state,
                m.report.restarts,
                _reason(m),
                self._differs(m),
            )
            for rank, m in self.members.items()
            if not m.removed
        ]
        away = ((rank, name) for rank, name in self.absent().items() if name in self.drained)
        rows += [NodeStatus(name, rank, "", "worker", "drained", 0) for rank, name in away]
        return sorted(rows, key=lambda row: row.rank)

    def _differs(self, member: Member) -> list[str]:
        ours, theirs = self.profile, member.report.profile
        if theirs == ours or member.gone or not member.report.incarnation:
            return []
        # The first release sent no profile.
        return (
            sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key))
            if theirs
            else ["version"]
        )


def is_same_host(member: Member, name: str, address: str) -> bool:
    return member.report.address == address or name in (member.name, member.report.hostname)


def _reason(member: Member) -> str:
    finding = member.quarantine or member.report.suspicion
    return finding.reason if finding else member.report.unready or member.report.remark


def _store(node: Compatibility) -> str:
    return "has a --head-store" if node.store else "has no --head-store"


def _tls(node: Compatibility) -> str:
    return "has --tls" if node.tls else "has no --tls"


def _retries(node: Compatibility) -> str:
    """With retries, the silence timeout sets the lease that keeps two attempts apart."""
    lease = f" and --silence-timeout {show_duration(node.silence_timeout or 0)}" if node.retries else ""
    return f"has --retries {node.retries}{lease}"


def _mark(ranks: set[int], rank: int, member: bool) -> None:
    if member:
        ranks.add(rank)
    else:
        ranks.discard(rank)
