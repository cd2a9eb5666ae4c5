"""Reading journals where no cluster can be asked: those on this host, or their copies in --log-dir."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from raybootd import access
from raybootd.cli.parser import Arguments
from raybootd.errors import RaybootdError, UsageError
from raybootd.host.journals import LAST_SEEN, PATTERN, Entry, entries, last_seen
from raybootd.net.signing import Foreign

# The entries of one life of one node, in order.
Journal = list[Entry]
T = TypeVar("T")


def ask_cluster(args: Arguments, route: str, kind: type[T]) -> T | None:
    """None where the journals must answer in its place."""
    if args.log_dir:
        return None
    try:
        return access.find(args.flags).ask(route, kind)
    except RaybootdError as error:
        if isinstance(error, UsageError | Foreign) or "peers" in args.flags:
            raise
        return None


def of_latest_cluster(args: Arguments) -> list[Journal]:
    """One that has no outcome ends with when its node was last seen."""
    lives: dict[str, dict[Path, list[Journal]]] = {}
    for cluster, life, data in _files(args):
        if part := list(entries(data)):
            parts = lives.setdefault(cluster, {}).setdefault(life, [])
            parts.append(part)
            if not args.log_dir:  # a running agent keeps touching that folder
                parts.append([last_seen(part[-1].node, life.stat().st_mtime)])
    if not lives:
        raise RaybootdError(
            f"there is no journal {f'under {args.log_dir}' if args.log_dir else 'on this host; try --log-dir'}"
        )
    clusters = [[_joined(parts) for parts in cluster.values()] for cluster in lives.values()]
    return max(clusters, key=lambda journals: max(journal[-1].time for journal in journals))


def _joined(parts: list[Journal]) -> Journal:
    journal = [entry for part in sorted(parts, key=lambda part: part[0].time) for entry in part]
    written = [entry for entry in journal if entry.message != LAST_SEEN]
    seen = max(journal, key=lambda entry: entry.time)
    ended = any(entry.kind == "outcome" for entry in written)
    return written + [seen] * (seen.message == LAST_SEEN and not ended)


def _files(args: Arguments) -> Iterator[tuple[str, Path, bytes]]:
    wanted = args.flags.get("cluster")
    if not args.log_dir:
        for node in access.local_nodes(args.flags, access.settings_of(args.flags)):
            for file in node.glob(f"logs/*/{PATTERN}"):
                yield node.parent.name, file.parent, file.read_bytes()
        return
    from raybootd.sidecars.destination import read_all

    for path, data in read_all(args.log_dir, f"*/*/*/{PATTERN}") or read_all(args.log_dir, f"*/*/{PATTERN}"):
        if wanted in (None, cluster := Path(path).parts[-4]):
            yield cluster, Path(path).parent, data
