"""The cluster's history, put together from its nodes' journals, and where its time went."""

import bisect
import datetime
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from raybootd.host import journals, order
from raybootd.host.journals import Entry

Activity = Literal["forming", "working", "recovering", "stalled", "queued"]
ACTIVITIES: tuple[Activity, ...] = ("forming", "working", "recovering", "stalled")
# What one node sends when it is asked, at most.
MOST_ENTRIES = 20_000
# Two nodes that write down the same words within this many seconds mean the same thing.
SAME_WITHIN = 120.0
# A node's own word that it is ready again. It ends an outage, and is not listed among the events.
WELL = "well"


class Event(Struct, frozen=True, omit_defaults=True):
    # RFC 3339, in UTC.
    time: str
    kind: str
    # None for the whole cluster.
    node: str | None
    message: str
    # Who gave the command.
    user: str = ""
    # Only in the last line of `events`.
    seconds: dict[Activity, float] | None = None


class Gathered(Struct, frozen=True):
    entries: list[Entry]
    # The nodes that did not answer.
    silent: list[str] = []


class Span(NamedTuple):
    activity: Activity
    start: float
    end: float
    # The event with which it began.
    cause: str


def event(time: float, kind: str, node: str | None, message: str, user: str = "") -> Event:
    moment = datetime.datetime.fromtimestamp(time, datetime.UTC).isoformat(timespec="milliseconds")
    return Event(moment.replace("+00:00", "Z"), kind, node, message, user)


def as_event(entry: Entry) -> Event:
    if entry.event:
        return event(entry.time, entry.event, entry.about, entry.message, entry.user)
    if entry.kind == "outcome":
        return event(entry.time, "exit", entry.node, entry.message)
    return event(entry.time, "fault", entry.fault.node if entry.fault else entry.node, _words(entry))


def _words(entry: Entry) -> str:
    return str(entry.fault) if entry.fault and entry.kind != "outcome" else entry.message


def _as_told(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Those that belong to the history."""
    for entry in entries:
        if entry.event or entry.kind in ("fault", "verdict", "outcome"):
            yield entry
        elif entry.kind == "whole":
            yield replace(entry, event=WELL, about=entry.node)


def of_node(state: Path) -> list[Entry]:
    """From each life of the node whose state folder that is, without the ends of logs that faults carry."""
    logs = state / "logs"
    lives = [life for life in journals.find(logs, "*") if life.is_dir()]
    found: list[Entry] = []
    next_began = math.inf
    for life in reversed(order.as_first_seen(lives, journals.order_file(logs / "any"))):
        files = (*journals.rotated(life), *journals.find(life, journals.FILE))
        if not (written := [entry for file in files for entry in journals.entries(file.read_bytes())]):
            continue
        # Readers go by time. So a life whose clock was ahead is moved back, to before the one that followed it.
        ahead = written[-1].time - next_began + 1 if written[0].time > next_began else 0.0
        next_began = written[0].time - ahead
        found[:0] = (
            replace(entry, time=entry.time - ahead, fault=entry.fault and replace(entry.fault, log_tail=()))
            for entry in _as_told(written)
        )
    return found[-MOST_ENTRIES:]


def merge(entries: Iterable[Entry]) -> list[Entry]:
    """All that heads have recorded, and what other nodes wrote down that no head lived to hear."""
    kept: list[Entry] = []
    said: dict[str, list[float]] = {}
    # The heads' records come first.
    for entry in sorted(dict.fromkeys(_as_told(entries)), key=lambda entry: (not entry.event, entry.time)):
        is_end = entry.event in ("outcome", "leave") or entry.kind == "outcome"
        keys = [f"end of {entry.about if entry.event else entry.node}"] if is_end else [_words(entry)]
        keys += ["end of None"] * (is_end and not entry.event)
        if entry.event or not any(_is_near(said.get(key, []), entry.time) for key in keys):
            kept.append(entry)
            bisect.insort(said.setdefault(keys[0], []), entry.time)
    return sorted(kept, key=lambda entry: entry.time)


def _is_near(times: list[float], time: float) -> bool:
    return bisect.bisect_left(times, time - SAME_WITHIN) < bisect.bisect_right(times, time + SAME_WITHIN)


def interrupts(entry: Entry) -> bool:
    return bool(entry.event) and entry.seconds is not None


def began(entry: Entry) -> float:
    return entry.time - (entry.seconds or 0.0)


def spans(entries: list[Entry], until: float) -> list[Span]:
    """A fault counts from when it began, and not from when it was noticed. Time between two runs is left out,
    unless they are allocations of one job.
    """
    changes = [
        (began(entry), entry.event, entry.message)
        for entry in entries
        if interrupts(entry) or (entry.event in ("working", "outcome") and not entry.job)
    ]
    found: list[Span] = []
    activity: Activity | None = None
    since, cause = 0.0, ""
    for time, kind, message in [*sorted(changes, key=lambda change: change[0]), (until, "outcome", "")]:
        if kind == "allocation":
            # A head that died has left no outcome.
            last = max((entry.time for entry in entries if entry.time < time), default=time)
            found += [Span(activity, since, last, cause)] if activity and last > since else []
            found += [Span("queued", found[-1].end, time, message)] if found else []
            activity, since, cause = "forming", time, ""
            continue
        before = activity
        if kind == "outcome":
            activity = None
        elif kind in ("working", "stall"):
            activity = "working" if kind == "working" else "stalled"
        elif activity in (None, "forming"):
            activity = "forming" if activity or kind == "head" else None
        else:
            activity = "recovering"
        if activity != before:
            if before and time > since:
                found.append(Span(before, since, time, cause))
            since, cause = time, message
    return found


def totals(found: Iterable[Span]) -> dict[Activity, float]:
    seconds = dict.fromkeys(ACTIVITIES, 0.0)
    for span in found:
        seconds[span.activity] = seconds.get(span.activity, 0.0) + span.end - span.start
    return {activity: round(total, 1) for activity, total in seconds.items()}
