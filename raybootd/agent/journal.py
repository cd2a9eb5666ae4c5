"""What the agent says: to a journal file that `why` reads, and to standard error. Neither can hold it up."""

import asyncio
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from raybootd.core.protocol.effects import Level, Record, Say
from raybootd.core.protocol.messages import FORMAT, Fault
from raybootd.host.journals import Entry, append
from raybootd.host.threads import Lane

_PRIORITY = {"info": 6, "warning": 4, "error": 3}
# In a log, a progress line is written only this often, and more rarely while it stays the same.
_PROGRESS_GAP = 3.0
_REPEAT_GAP = 60.0
# Lines that may wait for a terminal or a disk. Later ones are dropped.
_BACKLOG = 10_000
_FLUSH_LIMIT = 1.0
_ERASE_LINE = "\r\x1b[K"


class _Output:
    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write, self._lane, self._room = write, Lane(_FLUSH_LIMIT), threading.Semaphore(_BACKLOG)

    def put(self, data: bytes) -> None:
        if self._room.acquire(blocking=False):
            # An error stays in the future: the terminal may have gone, or the disk be full.
            self._lane.submit(self._write, data).add_done_callback(lambda _: self._room.release())

    async def flush(self) -> None:
        with contextlib.suppress(TimeoutError):
            await self._lane.run(lambda: None)


class Journal:
    def __init__(self, folder: Path, name: Callable[[], str], log_format: str) -> None:
        self._name = name
        self._json = log_format == "json"
        self._live = sys.stderr.isatty() and not self._json
        stream = os.fstat(2)
        self._journald = os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
        self._file, self._screen = (
            _Output(lambda line: append(folder, line)),
            _Output(lambda data: os.write(2, data)),
        )
        self._progress = self._progress_said = ""
        self._progress_said_at = time.monotonic()
        self._on_screen = False

    def _entry(self, said: Say) -> Entry:
        text = said.message.encode(errors="replace").decode()
        return Entry(
            FORMAT,
            time.time(),
            self._name(),
            said.level,
            said.kind,
            text,
            said.fault,
            said.code,
            said.seconds,
        )

    def write(self, said: Say) -> None:
        self._file.put(msgspec.json.encode(self._entry(said)) + b"\n")
        if said.shown:
            self._show(self.line(said) + "\n")

    def record(self, record: Record) -> None:
        entry = self._entry(Say(record.message, seconds=record.seconds_ago))
        entry = msgspec.structs.replace(
            entry, kind="event", event=record.kind, about=record.node, user=record.user
        )
        self._file.put(msgspec.json.encode(entry) + b"\n")

    def say(self, message: str, level: Level = "info") -> None:
        self.write(Say(message, level))

    def line(self, said: Say) -> str:
        text = f"raybootd: {' '.join(said.message.splitlines())}"
        if self._json:
            text = msgspec.json.encode(self._entry(said)).decode()
        return f"<{_PRIORITY[said.level]}>{text}" if self._journald else text

    def show_log(self, fault: Fault) -> None:
        if fault.log_tail and not self._json:
            lines = "".join(f"  | {line}\n" for line in fault.log_tail)
            self._show(f"raybootd: the end of {fault.log} on {fault.node}:\n{lines}")

    def _show(self, text: str, stays: bool = True) -> None:
        erase = _ERASE_LINE if self._on_screen or not stays else ""
        self._on_screen = not stays
        if erase or text:
            self._screen.put((erase + text).encode(errors="replace"))

    def progress(self, text: str) -> None:
        """Live on a terminal, sparse in a log. An empty text ends it."""
        self._progress = text
        if not text:
            self._show("")
        elif self._live:
            with contextlib.suppress(OSError):  # the terminal may have gone
                self._show(f"raybootd: {text}"[: (os.get_terminal_size(2).columns or 80) - 1], stays=False)

    async def repeat_progress(self) -> None:
        """Runs for as long as there is a progress line."""
        while self._progress:
            await asyncio.sleep(0.5)
            gap = _REPEAT_GAP if self._progress == self._progress_said else _PROGRESS_GAP
            if self._live and not self._on_screen:
                self.progress(self._progress)
            elif not self._live and self._progress and time.monotonic() - self._progress_said_at >= gap:
                self._progress_said, self._progress_said_at = self._progress, time.monotonic()
                self.say(self._progress)

    async def flush(self) -> None:
        await asyncio.gather(self._file.flush(), self._screen.flush())
