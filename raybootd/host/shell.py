"""Running a user's shell line to its end, for `--check` and `--on-event`."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping
from typing import NamedTuple

from raybootd import memory_file

_LAST_BYTES = 4096
_LONGEST_LINE = 300


class Ended(NamedTuple):
    # As in `subprocess`.
    status: int
    # Of its output and its errors together; empty if it has printed nothing.
    last_line: str


async def run(line: str, env: Mapping[str, str], given: bytes = b"", *, spares_children: bool) -> Ended:
    """`given` is its standard input. If this is cancelled, its whole process group is killed."""
    # Files in memory stand in for pipes, which would stay open for as long as anything that the line has started.
    with (
        os.fdopen(memory_file.create("input"), "w+b") as source,
        os.fdopen(memory_file.create("output"), "w+b") as output,
    ):
        source.write(given)
        source.seek(0)
        child = await asyncio.create_subprocess_shell(
            line, env=dict(env), stdin=source, stdout=output, stderr=output, start_new_session=True
        )
        try:
            status = await child.wait()
        finally:
            if child.returncode is None or not spares_children:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
        output.seek(max(0, output.seek(0, os.SEEK_END) - _LAST_BYTES))
        lines = output.read().decode(errors="replace").strip().splitlines()
    return Ended(status, lines[-1].strip()[:_LONGEST_LINE] if lines else "")
