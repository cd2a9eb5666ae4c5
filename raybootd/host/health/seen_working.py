"""The GPUs, ports and links that have worked. Only those can be found missing, so the next agent must know of them."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from raybootd.core.protocol.messages import FORMAT
from raybootd.host.folders import write_whole
from raybootd.host.threads import Lane

FILE = "seen-working.json"


class _Stored(msgspec.Struct, frozen=True):
    format: int
    # By the check's name.
    parts: dict[str, frozenset[str]]


class SeenWorking:
    def __init__(self, state: Path | None = None, afresh: bool = False) -> None:
        """Without a state folder nothing is kept. With `afresh`, what an earlier agent has seen is forgotten."""
        self._file = state and state / FILE
        self._parts: dict[str, frozenset[str]] = {}
        # A disk that hangs must not look like a driver that does.
        self._lane = Lane()
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if self._file and afresh:
                self._file.unlink()
            elif self._file:
                self._parts = msgspec.json.decode(self._file.read_bytes(), type=_Stored).parts

    def of(self, check: str) -> frozenset[str]:
        return self._parts.get(check, frozenset())

    def add(self, check: str, parts: Iterable[str]) -> None:
        if new := frozenset(parts) - self.of(check):
            self._parts[check] = self.of(check) | new
            self._lane.submit(self._write)

    def _write(self) -> None:
        if self._file:
            write_whole(self._file, msgspec.json.encode(_Stored(FORMAT, dict(self._parts))))
