"""Who meets whom. A host is judged by its best result, so a good host is cleared by its second partner."""

from collections.abc import Sequence

from msgspec import Struct

# The third is only for those who have sat one out, where the hosts are odd in number.
ROUNDS = 3


class Meeting(Struct, frozen=True):
    hosts: tuple[str, ...]
    # Bytes a second, or 0 with the trouble.
    speed: float = 0.0
    trouble: str = ""


def pairs(names: Sequence[str], earlier: Sequence[Meeting], number: int) -> list[tuple[str, str]]:
    """Of that round, counted from 1: first neighbours, and then the slowest with the fastest that it has not met."""
    met: dict[str, set[str]] = {name: set() for name in names}
    best = dict.fromkeys(names, 0.0)
    for meeting in earlier:
        for name in met.keys() & meeting.hosts:
            met[name] |= set(meeting.hosts) - {name}
            best[name] = max(best[name], meeting.speed)
    free = dict.fromkeys(sorted(names, key=lambda name: -best[name]))
    found = []
    for name in sorted(names, key=lambda name: (len(met[name]), best[name])):
        if name not in free or len(met[name]) >= min(number, 2):
            continue
        if partner := next((other for other in free if other != name and other not in met[name]), None):
            del free[name], free[partner]
            found.append((name, partner))
    return found
