"""Plain aligned tables, coloured on a terminal."""

import os
import sys
from collections.abc import Sequence

_COLOURS = {
    "ready": 32,
    "ok": 32,
    "warning": 33,
    "degraded": 33,
    "unready": 33,
    "fault": 31,
    "lost": 31,
    "failed": 31,
    "missing": 31,
    "quarantined": 31,
}


def paint(word: str, text: str | None = None) -> str:
    text = word if text is None else text
    coloured = word in _COLOURS and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[{_COLOURS[word]}m{text}\x1b[0m" if coloured else text


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[-1] = 0
    return "\n".join(
        "  ".join(paint(cell, cell.ljust(width)) for cell, width in zip(line, widths, strict=True)).rstrip()
        for line in lines
    )
