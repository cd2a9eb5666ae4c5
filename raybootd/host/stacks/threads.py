"""The threads of a process that run the user's code, read with py-spy. Values of variables stay in this file."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from raybootd.core.protocol.stacks import MOST_FRAMES, Frame

READ_LIMIT = 4.0
# A read does not pause the process, so now and then it sees a stack that is half changed.
TRIES = 3
_OUR_PACKAGE = f"{Path(__file__).parents[2]}/"
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
_STANDARD = re.compile(r"<frozen .*|.*/lib(?:64)?/python3\.\d+t?/.*")
# Ray, and the libraries whose threads poll for ever in its processes.
_RAYS = re.compile(
    r"(ray|raybootd|grpc|aiohttp|click|uvloop|uvicorn|anyio|open(telemetry|census)|prometheus_client|tqdm)/.*"
)


class Unreadable(Exception):
    pass


class _Call(msgspec.Struct):
    name: str
    filename: str
    line: int
    locals: Any = None

    @property
    def library(self) -> str:
        """Its file below site-packages, if it is there."""
        return found[1] if (found := _INSTALLED.fullmatch(self.filename)) else ""

    @property
    def is_rays(self) -> bool:
        script = self.filename.endswith(("/bin/ray", "/bin/serve", "/bin/raybootd"))
        return script or self.filename.startswith(_OUR_PACKAGE) or bool(_RAYS.fullmatch(self.library))

    @property
    def is_standard(self) -> bool:
        return not self.library and bool(_STANDARD.fullmatch(self.filename))

    @property
    def is_collective(self) -> bool:
        return self.library.startswith(
            ("torch/distributed/", "ray/util/collective/", "ray/train/collective/")
        )


class _Dump(msgspec.Struct):
    os_thread_id: int | None
    owns_gil: bool
    frames: list[_Call]


class Thread(NamedTuple):
    id: int
    owns_gil: bool
    where: str
    in_collective: bool
    frames: tuple[Frame, ...]
    # Stands for the stack without its innermost line, and for the variables of the job's functions and its libraries'.
    digest: int
    # Those functions with their whole paths. Empty while the thread waits in Ray, a collective or the standard library.
    working_frames: tuple[Frame, ...]


def read(pid: int) -> list[Thread]:
    """Raises Unreadable."""
    dumps = _dump(pid)
    # A job can be wholly an installed package. Where it is not, other packages' threads are only helpers.
    for installed in (False, True):
        threads = []
        for dump in dumps:
            calls = (c for c in dump.frames if not (c.is_rays or c.is_standard))
            if not _is_helper(dump) and (own := [c for c in calls if installed or not c.library]):
                threads.append(_thread(dump, own))
        if threads:
            return threads
    return []


def _is_helper(dump: _Dump) -> bool:
    """multiprocessing starts this with `python -c`, which looks like the user's code."""
    return len(dump.frames) > 1 and dump.frames[-2].filename.endswith("/multiprocessing/resource_tracker.py")


def _dump(pid: int) -> list[_Dump]:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    argv = [shutil.which("py-spy", path=path) or "py-spy", "dump", "--json", "--locals", "--nonblocking"]
    for _ in range(TRIES):
        try:
            done = subprocess.run([*argv, f"--pid={pid}"], capture_output=True, timeout=READ_LIMIT)
        except subprocess.TimeoutExpired:
            raise Unreadable("reading it takes too long") from None
        except OSError as error:
            raise Unreadable(f"py-spy: {error.strerror}") from None
        if done.returncode == 0:
            return msgspec.json.decode(done.stdout, type=list[_Dump])
        if b"ermission" in done.stderr:
            raise Unreadable("permission is denied")
    raise Unreadable("py-spy cannot make out its stack")


def _thread(dump: _Dump, own: list[_Call]) -> Thread:
    calls = dump.frames
    mine = next((call for call in own if not call.is_collective), own[0])
    inside = calls[: next(index for index, call in enumerate(calls) if call is mine)]
    # What the user's line has called, if that is a library's. Decorators are in between.
    called = [c for c in inside if not c.is_standard and not re.search("wrapper|^_", c.name)]
    function = (called or [mine])[-1].name
    if called and called[-1].is_rays:
        function = f"ray.{function}" if function in ("get", "wait") else function
    # A collective may poll in Python while it waits.
    steady = [call for call in calls if not call.is_collective]
    places = [(call.name, call.filename, call.line * (call is not calls[0])) for call in steady]
    # A library may hold the job's loop, and with it the count of its steps.
    working = [call for call in steady if not (call.is_rays or call.is_standard)]
    variables = [call.locals for call in working]
    waits = calls[0].is_standard or any(call.is_rays or call.is_collective for call in inside)
    shown = [call for call in calls if not call.is_rays or call in called[-1:]]
    return Thread(
        dump.os_thread_id or 0,
        dump.owns_gil,
        f"{function} ({Path(mine.filename).name}:{mine.line})",
        len(steady) < len(calls),
        tuple(Frame(c.name, c.library or Path(c.filename).name, c.line) for c in shown[:MOST_FRAMES]),
        hash(msgspec.json.encode((places, variables))),
        () if waits else tuple(Frame(call.name, call.filename, call.line) for call in working),
    )
