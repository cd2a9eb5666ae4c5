"""`events`: the cluster's history, from its nodes if it runs, and else from the journals."""

import datetime
import sys
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from raybootd.cli import events_page, journal_files
from raybootd.cli.parser import Arguments
from raybootd.cli.tables import table
from raybootd.core.hostlist import fold
from raybootd.errors import UsageError
from raybootd.host import history
from raybootd.host.journals import Entry


def events(args: Arguments) -> int:
    entries, live = _entries(args)
    until = max([time.time()] * live + [entry.time for entry in entries[-1:]], default=time.time())
    spans = history.spans(entries, until)
    seconds = history.totals(spans)
    summary = replace(history.event(until, "summary", None, _in_words(seconds)), seconds=seconds)
    if args.html:
        try:
            Path(args.html).write_text(events_page.render(entries, spans, summary), "utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {args.html}: {error.strerror}") from None
    if args.json:
        for event in (*map(history.as_event, entries), summary):
            print(msgspec.json.encode(event).decode())
    elif args.html:
        print(f"wrote {args.html}; {summary.message}")
    else:
        print(
            table(["TIME", "KIND", "NODE", ""], [_row(entry) for entry in entries]),
            summary.message,
            sep="\n\n",
        )
    return 0


def _entries(args: Arguments) -> tuple[list[Entry], bool]:
    """Also whether the cluster still runs."""
    if gathered := journal_files.ask_cluster(args, "events", history.Gathered):
        if gathered.silent:
            print(
                f"raybootd: the journals of {fold(gathered.silent, most=8)} cannot be read", file=sys.stderr
            )
        return gathered.entries, True
    journals = journal_files.of_latest_cluster(args)
    if not args.log_dir:
        print("raybootd: no head answers, so this is what this host's own journals hold", file=sys.stderr)
    return history.merge(entry for journal in journals for entry in journal), False


def _row(entry: Entry) -> list[str]:
    event, when = history.as_event(entry), datetime.datetime.fromtimestamp(entry.time)
    # A message may hold what a job has printed, and that must not steer the terminal.
    text = "".join(c if c.isprintable() else " " for c in event.message)
    return [when.isoformat(" ", "seconds"), event.kind, event.node or "", text]


def _in_words(seconds: dict[history.Activity, float]) -> str:
    total = sum(seconds.values()) or 1.0
    parts = (
        f"{activity} {datetime.timedelta(seconds=round(spent))} ({spent / total:.0%})"
        for activity, spent in seconds.items()
    )
    return f"where the time went: {', '.join(parts)}"
