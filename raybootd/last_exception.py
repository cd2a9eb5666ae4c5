"""How the exception that ends the command of a `run` reaches raybootd, wherever the command's output goes.

`raybootd.pth` calls `install` in each Python process that has the variable, so this imports next to nothing.
"""

import atexit
import os
import sys

VARIABLE = "RAYBOOTD_EXCEPTION_FILE"
MOST_CHARACTERS = 300


def install() -> None:
    atexit.register(_write, os.environ[VARIABLE])


def _write(file: str) -> None:
    """Ray's and Train's errors wrap a worker's traceback, whose last line says the most."""
    if (error := getattr(sys, "last_value", None)) is None:
        return
    import contextlib

    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if "Traceback" in str(error) or hasattr(error, "traceback_str"):
        text = lines[-1]
    else:
        text = ": ".join([type(error).__name__, *lines[:1]])
    with contextlib.suppress(OSError), open(file, "w", encoding="utf-8", errors="replace") as stream:  # noqa: PTH123
        stream.write(text[:MOST_CHARACTERS])
