"""The roster in words: the progress line, and the rows of `raybootd status`."""

from raybootd.core.cluster.member import Member
from raybootd.core.cluster.roster import Roster
from raybootd.core.hostlist import fold
from raybootd.core.protocol.jobs import Job, in_words
from raybootd.core.protocol.messages import NodeStatus


def progress(roster: Roster) -> str:
    """`14/16 nodes; waiting for gpu[03,07]`."""
    count, needed, slow = len(roster.seats.ready), roster.needed, roster.awaited()
    parts = [f"{count}/{max(needed, count + len(slow))} nodes"]
    if missing := roster.missing():
        parts.append(f"{'waiting for' if count < needed else 'without'} {fold(missing, most=8)}")
    out = [member.name for member in roster.members.values() if member.quarantine]
    if out:
        parts.append(f"{fold(out, most=8)} quarantined")
    elif not missing and (short := needed - count - len(slow)) > 0:
        parts.append(f"waiting for {short} more")
    if roster.drained:
        parts.append(f"{fold(sorted(roster.drained), most=8)} drained")
    slow = [member for member in slow if not member.out_of_touch]
    if blocked := next((member for member in slow if member.report.unready), None):
        parts.append(f"{blocked.name}: {blocked.report.unready}")
    elif slow:
        parts.append(f"Ray is starting on {fold((member.name for member in slow), most=4)}")
    parts += list(roster.refusals.values())[:1]
    return "; ".join(parts)


def statuses(roster: Roster, jobs: tuple[Job, ...] = ()) -> list[NodeStatus]:
    rows = [
        NodeStatus(
            m.name,
            rank,
            m.report.address,
            roster.seats.role(m),
            m.state,
            m.report.restarts,
            _reason(m, jobs),
            _differs(roster, m),
        )
        for rank, m in roster.members.items()
        if not m.removed
    ]
    away = ((rank, name) for rank, name in roster.absent().items() if name in roster.drained)
    rows += [NodeStatus(name, rank, "", "worker", "drained", 0) for rank, name in away]
    return sorted(rows, key=lambda row: row.rank)


def _differs(roster: Roster, member: Member) -> list[str]:
    ours, theirs = roster.profile, member.report.profile
    if theirs == ours or member.gone or not member.report.incarnation:
        return []
    return sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key))


def waits_for(member: Member, jobs: tuple[Job, ...]) -> str:
    """The work that keeps it in Ray."""
    return in_words(job for job in jobs if job.is_on(member.name)) if member.report.node_id else ""


def _reason(member: Member, jobs: tuple[Job, ...]) -> str:
    finding = member.quarantine or member.report.suspicion or member.report.finding
    work = waits_for(member, jobs) if member.state == "draining" else ""
    reason = finding.reason if finding else member.report.unready or member.report.remark
    return "; ".join(filter(None, (reason, work and f"it waits for {work}")))
