"""What operators have decided about hosts. The voters store it, so it outlasts every head and every reboot."""

from raybootd.core.cluster.roster import Roster
from raybootd.core.protocol.asks import RecordDecisions
from raybootd.core.protocol.messages import Decisions
from raybootd.core.turn import Turn
from raybootd.errors import RaybootdError

# They travel in each beat, and a request may have 64 KB.
MOST_BYTES = 48_000


def decide(turn: Turn, roster: Roster, name: str, drained: bool = False, removed: bool = False) -> None:
    """With neither `drained` nor `removed`, the host is back in use."""
    election = turn.seen.election
    assert election.leadership
    before = election.record.decisions or Decisions()
    drains = set(before.drained) - {name}
    removals = set(before.removed) - {name}
    after = Decisions(
        election.leadership.lead.epoch,
        before.number + 1,
        tuple(sorted(drains | {name} if drained else drains)),
        tuple(sorted(removals | {name} if removed else removals)),
    )
    if (drained or removed) and sum(len(name) + 3 for name in after.drained + after.removed) > MOST_BYTES:
        raise RaybootdError(
            "too many hosts are drained or removed; take some out of --peers, and `raybootd undrain` them"
        )
    turn.ask(RecordDecisions(after))
    roster.obey(after)
