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
    if (error := getattr(sys, "last_value", None)) is None:
        return
    import contextlib

    # Ray's errors hold the worker's own as `cause`. Train's hold its traceback as text, whose last line says the most.
    while isinstance(cause := vars(error).get("cause"), BaseException) and cause is not error:
        error = cause
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = lines[-1] if "Traceback" in str(error) else ": ".join([type(error).__name__, *lines[:1]])
    with contextlib.suppress(OSError), open(file, "w", encoding="utf-8", errors="replace") as stream:  # noqa: PTH123
        stream.write(text[:MOST_CHARACTERS])
