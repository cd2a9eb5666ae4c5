"""A site's own check, from `--check NAME=CMD`."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable

from raybootd.core.findings import HealthFinding
from raybootd.core.units import show_exit
from raybootd.host.health.subject import Subject

PERIOD = 10.0
LIMIT = 60.0
_LAST_BYTES = 4096
_LONGEST_REASON = 300


class Command:
    def __init__(self, name: str, line: str, subject: Subject) -> None:
        self._name, self._line, self._environ = name, line, dict(subject.environ)

    async def look(self) -> list[HealthFinding]:
        # To a file in memory: a pipe would stay open for as long as anything that the check has started.
        with os.fdopen(os.memfd_create("check"), "w+b") as output:
            child = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", self._line),
                env=self._environ,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                status = await child.wait()
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
            output.seek(max(0, output.seek(0, os.SEEK_END) - _LAST_BYTES))
            lines = output.read().decode(errors="replace").strip().splitlines()
        reason = lines[-1].strip()[:_LONGEST_REASON] if lines else f"it {show_exit(status)}"
        return [HealthFinding("fault", f"the check {self._name} failed: {reason}")] if status else []


def maker(name: str, line: str) -> Callable[[Subject], Command]:
    return lambda subject: Command(name, line, subject)
