"""What operators have decided about hosts. The voters store it, so it outlasts every head and every reboot."""

import msgspec
from msgspec.structs import replace

from raybootd.core.cluster.roster import Roster
from raybootd.core.protocol.asks import RecordDecisions
from raybootd.core.protocol.messages import Decisions, DrainNote
from raybootd.core.turn import Turn
from raybootd.errors import RaybootdError

# They travel in each beat, and a request may have 64 KB.
MOST_BYTES = 48_000


def decide(
    turn: Turn, roster: Roster, names: set[str], drain: DrainNote | None = None, removed: bool = False
) -> None:
    """With neither `drain` nor `removed`, the hosts are back in use."""
    election = turn.seen.election
    assert election.leadership
    before = election.record.decisions or Decisions()
    drains, removals = set(before.drained) - names, set(before.removed) - names
    notes = [
        replace(note, nodes=tuple(name for name in note.nodes if name in drains)) for note in before.notes
    ]
    if drain:
        notes.append(replace(drain, nodes=tuple(sorted(names))))
    after = Decisions(
        election.leadership.lead.epoch,
        before.number + 1,
        tuple(sorted(drains | names if drain else drains)),
        tuple(sorted(removals | names if removed else removals)),
        tuple(note for note in notes if note.nodes),
    )
    # A drain counts for more than the words on an earlier one.
    while after.notes and len(msgspec.json.encode(after)) > MOST_BYTES:
        after = replace(after, notes=after.notes[1:])
    if (drain or removed) and len(msgspec.json.encode(after)) > MOST_BYTES:
        raise RaybootdError(
            "too many hosts are drained or removed; take some out of --peers, and `raybootd undrain` them"
        )
    turn.ask(RecordDecisions(after))
    roster.obey(after)


def notes_by_host(roster: Roster) -> dict[str, DrainNote]:
    return {name: note for note in (roster.decisions or Decisions()).notes for name in note.nodes}
