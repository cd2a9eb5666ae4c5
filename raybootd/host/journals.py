"""The journal's file: one JSON object a line, in the log folder of each life of a node."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from raybootd.core.messages import Fault

FILE = "journal.jsonl"
ENDED_ABRUPTLY = "the node ended without a word, as in a power cut or a crash of its host"


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    format: int
    time: float
    node: str
    level: str
    # One of `EntryKind` in `core.effects`, or of a later release's.
    kind: str
    message: str
    fault: Fault | None = None
    code: int | None = None
    seconds: float | None = None


def entries(data: bytes) -> Iterator[Entry]:
    for line in data.splitlines():
        try:
            yield msgspec.json.decode(line, type=Entry)
        except (msgspec.DecodeError, UnicodeError):
            continue  # a host that lost power leaves half a line


def ended_abruptly(logs: Path) -> bool:
    """Whether the life before the one that logs to this folder was cut short, so that it wrote no outcome."""
    earlier = [file for file in logs.parent.glob(f"*/{FILE}") if file.parent != logs]
    last = max(earlier, key=lambda file: file.stat().st_mtime, default=None)
    return last is not None and not any(entry.kind == "outcome" for entry in entries(last.read_bytes()))
