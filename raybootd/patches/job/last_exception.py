"""How the exception that ends the command of a `run` reaches raybootd, wherever the command's output goes.

The command's own Python gets this as it starts, whether or not it uses Ray, so this imports next to nothing.
"""

import os
import sys

VARIABLE = "RAYBOOTD_EXCEPTION_FILE"
MOST_CHARACTERS = 300


def install(patch: object = None) -> None:
    if file := os.environ.get(VARIABLE):
        was_loaded = "atexit" in sys.modules
        import atexit

        atexit.unregister(_write)
        atexit.register(_write, file)
        if not was_loaded:
            del sys.modules["atexit"]  # it is built in, and the interpreter keeps the handlers


def _write(file: str) -> None:
    if (error := getattr(sys, "last_value", None)) is None:
        return
    import contextlib

    # Ray's errors hold the worker's own as `cause`. Train's, and that of an actor whose constructor has raised,
    # hold its traceback as text, whose last line says the most.
    while isinstance(cause := vars(error).get("cause"), BaseException) and cause is not error:
        error = cause
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    has_traceback = "Traceback" in str(error) or any(line.startswith('File "') for line in lines)
    text = lines[-1] if has_traceback else ": ".join([type(error).__name__, *lines[:1]])
    with contextlib.suppress(OSError), open(file, "w", encoding="utf-8", errors="replace") as stream:  # noqa: PTH123
        stream.write(text[:MOST_CHARACTERS])
