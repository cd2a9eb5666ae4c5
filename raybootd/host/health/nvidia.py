"""NVIDIA GPUs. A wedged GPU hangs whoever calls NVML, so `nvml_watch` does that in a process of its own."""

import asyncio
import contextlib
import json
import sys
from pathlib import Path

from raybootd.core.protocol.findings import HealthFinding
from raybootd.host import gpus
from raybootd.host.health.subject import Subject


class Watch:
    def __init__(self, subject: Subject) -> None:
        self._environ, self._listed = dict(subject.environ), gpus.listed(subject.environ)
        self._child: asyncio.subprocess.Process | None = None
        self._seen, self._crashed = subject.seen_working, False

    async def look(self) -> list[HealthFinding]:
        """Returns with the child's next line: at once after an Xid, and otherwise every few seconds."""
        if self._crashed:
            await asyncio.sleep(5)
        if self._child is None:
            # By its path, so that it imports nothing of raybootd's and stays small.
            script = str(Path(__file__).with_name("nvml_watch.py"))
            self._child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", script, json.dumps(self._listed), *self._seen.of("nvidia")),
                env=self._environ,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,
            )
        assert self._child.stdout
        # One that hangs is kept: another would only hang beside it, and this one may come back.
        line = await self._child.stdout.readline()
        self._crashed = not line
        if self._crashed:
            self._child = None
            return [HealthFinding("warning", "NVML crashes, so the GPUs cannot be checked")]
        findings, parts = json.loads(line)
        self._seen.add("nvidia", parts)
        return [HealthFinding(*fields) for fields in findings]

    def hurry(self) -> None:
        if self._child and self._child.stdin:
            with contextlib.suppress(OSError, RuntimeError):  # it has just ended
                self._child.stdin.write(b"\n")

    def close(self) -> None:
        if self._child:
            with contextlib.suppress(ProcessLookupError):
                self._child.kill()


def make(subject: Subject) -> Watch | None:
    return (
        Watch(subject)
        if subject.uses_gpus and gpus.listed(subject.environ) != [] and gpus.has_driver()
        else None
    )
