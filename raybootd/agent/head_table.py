"""Keeping the roster and Ray's node table in step, and probing members that hold no poll."""

import asyncio
import contextlib

from raybootd.agent.head import Head
from raybootd.core.messages import Fault, Report, Session
from raybootd.core.roster import Member, Noted
from raybootd.core.silence import PROBE_PERIOD, Probe
from raybootd.net import probes
from raybootd.rayctl.arguments import BARE_LABEL, NAME_LABEL, RANK_LABEL
from raybootd.rayctl.rpc import RayError, RayNode, Rpc

TABLE_PERIOD = 2.0
REACH_TRIES = 4
REACH_TIMEOUT = 1.5


class Table:
    def __init__(self, head: Head, silent_rank: int | None, inherits: bool) -> None:
        """With `inherits`, Ray may hold nodes from before this agent."""
        self._head, self._roster = head, head.roster
        self._silent_rank = silent_rank
        self._roster.seating = not inherits
        self._reaching: set[str] = set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            self._tasks.create_task(self._probe_members())
            await self._follow_table()

    async def _follow_table(self) -> None:
        head, loop = self._head, asyncio.get_running_loop()
        last: Session | None = None
        whole_at = 0.0
        while True:
            head.table_due.clear()
            session = head.notice.session
            if last and not head.node.terms.store and session != last:
                self._forget_session()
            if session:
                gcs = Rpc(session.address, session.gcs_port, head.node.keys.ray_token)
                with contextlib.suppress(RayError):
                    if not self._roster.seating:
                        self._inherit(await gcs.living_nodes())
                    await self._unregister(gcs)
                    whole = loop.time() >= whole_at
                    await self._check(gcs, list((self._roster.members if whole else head.unchecked).values()))
                    if whole:
                        whole_at = loop.time() + TABLE_PERIOD * max(1, len(self._roster.members) / 1000)
            last = session
            with contextlib.suppress(TimeoutError):
                behind = head.unchecked or head.to_unregister or not self._roster.seating
                await asyncio.wait_for(head.table_due.wait(), 0.2 if behind else TABLE_PERIOD)

    def _forget_session(self) -> None:
        self._head.to_unregister.clear()
        for member in self._roster.members.values():
            self._roster.table(member, member.report.node_id, alive=False)
        self._head.apply([])

    def _inherit(self, nodes: list[RayNode]) -> None:
        head, roster = self._head, self._roster
        for found in nodes:
            # A node that was started by hand is not ours to judge, and GCS itself buries a former head.
            if not (rank := found.labels.get(RANK_LABEL, "")).isdigit() or BARE_LABEL in found.labels:
                continue
            member = roster.members.get(int(rank))
            if member is None:
                name = found.labels.get(NAME_LABEL, found.address)
                report = Report(
                    name,
                    "",
                    found.address,
                    0,
                    roster.terms,
                    int(rank),
                    phase="up",
                    node_id=found.id,
                    raylet_port=found.raylet_port,
                )
                # The election has already waited out this one's silence.
                roster.found_in_ray(
                    report, roster.limits.silence_timeout if int(rank) == self._silent_rank else 0.0
                )
            elif member.report.node_id == found.id:
                roster.table(member, found.id, alive=True)
            elif member.report.phase != "starting":
                head.to_unregister[found.id] = f"the raylet on {member.name} has ended"
        roster.open_seats()
        head.apply([])

    async def _unregister(self, gcs: Rpc) -> None:
        async def one(node_id: str, reason: str) -> None:
            await gcs.unregister(node_id, reason)
            self._head.to_unregister.pop(node_id, None)

        batch = list(self._head.to_unregister.items())[:100]
        await asyncio.gather(*(one(*item) for item in batch), return_exceptions=True)

    async def _check(self, gcs: Rpc, members: list[Member]) -> None:
        asked = [(m, m.report.node_id) for m in members if m.report.node_id not in ("", m.dead)]
        flags = await gcs.alive([node_id for _, node_id in asked]) if asked else []
        for member in members:
            if member.report.node_id in ("", member.dead):
                self._head.unchecked.pop(member.rank, None)
        news = False
        for (member, node_id), alive in zip(asked, flags, strict=True):
            if member.report.node_id != node_id or member.dead == node_id:
                continue
            self._head.unchecked.pop(member.rank, None)
            if not alive:
                self._roster.table(member, node_id, alive=False)
                news = True
            elif member.alive != node_id and node_id not in self._reaching:
                self._reaching.add(node_id)
                self._tasks.create_task(self._admit(member))
        if news:
            self._head.apply([])

    async def _admit(self, member: Member) -> None:
        """Behind a one-way firewall a node gets into Ray's table, and then gets no work."""
        report, reached = member.report, False
        for _ in range(REACH_TRIES):
            if (
                reached := await probes.connect(report.address, report.raylet_port, REACH_TIMEOUT)
                is Probe.ACCEPTS_BUT_NO_REPLY
            ):
                break
            await asyncio.sleep(PROBE_PERIOD)
        self._reaching.discard(report.node_id)
        if member.report.node_id != report.node_id or member.dead == report.node_id:
            return
        if reached:
            self._roster.table(member, report.node_id, alive=True)
            self._head.apply([])
        elif member.polls:
            text = (
                f"it reaches the head, but the head {self._head.node.name} cannot reach it on {report.address} "
                f"port {report.raylet_port}; open Ray's ports in that direction"
            )
            self._roster.refuse(member, f"{member.name}: {text}")
            self._head.apply([Noted(Fault(member.name, "network", text))])

    async def _probe_members(self) -> None:
        roster = self._roster
        suspects: set[int] = set()
        while True:
            # Between an answer and the next poll every member is unheard for a moment.
            ranks = [r for r in roster.unheard if r in suspects or roster.members[r].silent]
            suspects = set(roster.unheard)
            probing = asyncio.gather(*(_probe(roster.members[rank].report) for rank in ranks))
            results, _ = await asyncio.gather(probing, asyncio.sleep(PROBE_PERIOD))
            if ranks and (effects := roster.probed(dict(zip(ranks, results, strict=True)))):
                self._head.apply(effects)


async def _probe(report: Report) -> tuple[Probe, Probe]:
    agent, raylet = await asyncio.gather(
        *(probes.connect(report.address, p) for p in (report.port, report.raylet_port))
    )
    return agent, raylet
