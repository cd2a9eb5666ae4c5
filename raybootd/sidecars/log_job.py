"""The files through which the agent and its log copier talk, and which of Ray's sessions may be pruned."""

import contextlib
import os
import shutil
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from raybootd.core.protocol.messages import FORMAT
from raybootd.host.folders import write_whole
from raybootd.keeper import tree

KEPT_SESSIONS = 3


class Job(Struct, frozen=True):
    cluster: str
    node: str
    # The keeper's logs, and Ray's temp folder.
    logs: str
    temp: str
    format: int = FORMAT
    # Under `serve`.
    standing: bool = False


class State(Struct, frozen=True):
    # When the last pass that copied everything began, by the monotonic clock.
    copied_at: float = 0.0
    # The last request that a pass has answered.
    flushed: str = ""
    error: str = ""
    format: int = FORMAT


def sessions(temp: Path) -> list[Path]:
    """The folders of this node's Ray sessions, and of a bare head's, the latest last."""
    found = [path for pattern in ("session_2*", "h/session_2*") for path in temp.glob(pattern)]
    return sorted(found, key=lambda path: path.name)


def over(temp: Path) -> list[Path]:
    """The sessions that no Ray of this node uses any more."""
    replaced = [session for session in sessions(temp) if _is_replaced(session)]
    commands = b"".join(map(tree.command_line, tree.everyone())) if replaced else b""
    return [
        session
        for session in replaced
        if not any(os.fsencode(path) in commands for path in (session, session.resolve()))
    ]


def _is_replaced(session: Path) -> bool:
    """A Ray that starts makes its folder first, and only then removes and remakes the link to the latest one."""
    link = session.with_name("session_latest")
    try:
        return (
            link.resolve(strict=True) != session.resolve()
            and session.lstat().st_mtime < link.lstat().st_mtime
        )
    except OSError:
        return False


class LogJob:
    def __init__(self, folder: Path) -> None:
        self._job, self._state, self._request = (
            folder / f"log-{name}" for name in ("job.json", "state.json", "flush")
        )

    def describe(self, job: Job) -> None:
        self._write(self._job, msgspec.json.encode(job))

    def job(self) -> Job:
        return msgspec.json.decode(self._job.read_bytes(), type=Job)

    def request_flush(self) -> str:
        self._write(self._request, (request := os.urandom(8).hex()).encode())
        return request

    def request(self) -> str:
        with contextlib.suppress(FileNotFoundError):
            return self._request.read_text()
        return ""

    def report(self, state: State) -> None:
        self._write(self._state, msgspec.json.encode(state))

    def state(self) -> State:
        with contextlib.suppress(FileNotFoundError):
            return msgspec.json.decode(self._state.read_bytes(), type=State)
        return State()

    def lag(self, started: float) -> float:
        now, copied = time.monotonic(), self.state().copied_at
        return now - (copied if started < copied <= now else started)

    @staticmethod
    def _write(file: Path, data: bytes) -> None:
        with contextlib.suppress(OSError):  # a full disk shows as lag
            write_whole(file, data)


def prune(temp: Path) -> None:
    """For a node whose logs are copied nowhere."""
    for session in over(temp)[:-KEPT_SESSIONS]:
        remove(session)


def remove(session: Path) -> None:
    """On a worker of a Ray before 2.55 it is a link."""
    shutil.rmtree(session.resolve(), ignore_errors=True)
    if session.is_symlink():
        session.unlink()
