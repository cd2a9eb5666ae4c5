"""`jobs`: who holds which GPUs, since when, and whether it moves."""

import msgspec

from raybootd import access
from raybootd.cli.parser import Arguments
from raybootd.cli.tables import table
from raybootd.cli.watch import show
from raybootd.core.hostlist import fold
from raybootd.core.protocol.messages import JobRow

MOST_CHARACTERS = 70


def jobs(args: Arguments) -> int:
    def look() -> str:
        rows = access.find(args.flags).ask("jobs", list[JobRow])
        return "\n".join(msgspec.json.encode(row).decode() for row in rows) if args.json else render(rows)

    return show(args, look)


def render(rows: list[JobRow]) -> str:
    header = ["JOB", "USER", "STATE", "GPUS", "HOSTS", "AGE", "LAST STEP", "COMMAND"]
    return table(header, [_cells(row) for row in rows]) if rows else "no job runs or waits"


def _cells(row: JobRow) -> list[str]:
    hosts = fold(sorted({*row.hosts, *filter(None, [row.driver])}), most=3)
    step = "none yet" if row.last_progress is None else f"{_rough(row.last_progress)} ago"
    what = (
        f"left {', '.join(row.detached) or 'a placement group'}" if row.state == "detached" else row.command
    )
    cells = row.id, row.user or "?", row.state, f"{row.gpus:g}", hosts, _rough(row.age), step, what
    # Users have chosen these words, and they must not steer the terminal.
    return ["".join(c if c.isprintable() else " " for c in cell)[:MOST_CHARACTERS] for cell in cells]


def _rough(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.0f}s"
