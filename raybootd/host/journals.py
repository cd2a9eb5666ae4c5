"""The journal's file: one JSON object a line, in the log folder of each life of a node."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from raybootd.core.protocol.messages import FORMAT, Fault
from raybootd.errors import UNAVAILABLE

FILE = "journal.jsonl"
# A file that has reached this size gets the time in its name, and this many such files are kept for each life.
FILE_BYTES = 8 << 20
KEPT_FILES = 3
ROTATED = "journal-*.jsonl"
# In --log-dir, a later file of the same name ends in ~2, ~3 and so on.
PATTERN = "journal*.jsonl*"
# Only in --log-dir: one line, which the copier keeps writing anew while the node lives.
LAST_SEEN_FILE = "journal-last-seen.jsonl"
LAST_SEEN = "the node was last seen alive"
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
    # For an event of the cluster's history: its kind, the node that it concerns, and who gave the command.
    event: str = ""
    about: str | None = None
    user: str = ""


def entries(data: bytes) -> Iterator[Entry]:
    for line in data.splitlines():
        try:
            yield msgspec.json.decode(line, type=Entry)
        except (msgspec.DecodeError, UnicodeError):
            continue  # a host that lost power leaves half a line


def append(folder: Path, line: bytes) -> None:
    file = folder / FILE
    with contextlib.suppress(FileNotFoundError):
        if file.stat().st_size >= FILE_BYTES:
            file.rename(folder / ROTATED.replace("*", str(time.time_ns())))
    with file.open("ab") as stream:
        stream.write(line)


def last_seen(node: str, when: float) -> Entry:
    return Entry(FORMAT, when, node, "info", "note", LAST_SEEN)


def write_outcome(folder: Path, node: str, reason: str) -> None:
    """For a node that ends with no agent to say so."""
    fault = Fault(node, "agent", reason, time.time())
    entry = Entry(FORMAT, fault.time, node, "error", "outcome", str(fault), fault, UNAVAILABLE)
    folder.mkdir(parents=True, exist_ok=True)
    append(folder, msgspec.json.encode(entry) + b"\n")


def ended_abruptly(logs: Path) -> float | None:
    """When the life before the one that logs to this folder was last seen, if it ended with no outcome."""
    earlier = [file for file in logs.parent.glob(f"*/{FILE}") if file.parent != logs]
    last = max(earlier, key=lambda file: file.stat().st_mtime, default=None)
    if last is None or any(entry.kind == "outcome" for entry in entries(last.read_bytes())):
        return None
    return max(last.stat().st_mtime, last.parent.stat().st_mtime)
