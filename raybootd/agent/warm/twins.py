"""The idle twins of this node: making them one at a time, within their memory, and letting them go."""

import asyncio
import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import psutil

from raybootd.agent.warm.recipes import Import
from raybootd.host import limits
from raybootd.keeper import tree
from raybootd.rayctl import warm
from raybootd.warm import launcher, variables
from raybootd.warm.twin import LINK

# Of the node's memory: the most for all twins, and how far below the mark of Ray's memory monitor they all go.
MEMORY_SHARE = 0.1
MEMORY_MARGIN = 0.1
MEMORY_LOOK = 0.2
# After a start, a failure or a shortage of memory, no twin is made for this long.
PAUSE = 15.0
MOST_FAILURES = 3
_NAME = "raybootd-twin"
# The keeper's name for idle twins. It is longer than the names that they take on.
_OWNER = "idle-twin"


@dataclass(frozen=True)
class Wanted:
    """Twins of one kind."""

    key: str
    title: str
    count: int
    # The words before the script, the script, and the driver's arguments. A worker's are not known yet.
    python: tuple[str, ...]
    script: str
    arguments: tuple[str, ...] | None
    env: dict[str, str]
    imports: tuple[Import, ...]
    # The run of Ray Train, and the folder that holds the working folders of the imports.
    run: str = ""
    runs: Path = Path()

    def argv(self) -> list[str]:
        """The driver's twin takes as much room as the command, whose words it will show in their place."""
        if self.arguments is None:
            return [*self.python, "-", _NAME]
        count = max(1, len(self.arguments))
        room = len(b" ".join(map(os.fsencode, (self.script, *self.arguments)))) - len("- ") - (count - 1)
        return [*self.python, "-", _NAME.ljust(room)[:room], *[""] * (count - 1)]


@dataclass(eq=False)
class Twin:
    wanted: Wanted
    link: asyncio.StreamWriter
    socket: str = field(default_factory=lambda: f"{_NAME}-{secrets.token_hex(8)}")
    pid: int = 0
    ready: bool = False
    memory: int = 0
    # Once it has been offered to a start, this hears why it refused, or nothing if it has taken over.
    answer: Callable[[str], None] | None = None

    @property
    def is_free(self) -> bool:
        return self.ready and self.answer is None


class Twins:
    def __init__(self, state: Path, say: Callable[[str], None]) -> None:
        self._state, self._say = state, say
        self.all: list[Twin] = []
        self._paused_until = 0.0
        # For each kind: its imports, how many of them can be done ahead, how often its twin has died, and its size.
        self._imports: dict[str, tuple[Import, ...]] = {}
        self._fit: dict[str, int] = {}
        self._failures: dict[str, int] = {}
        self._sizes: dict[str, int] = {}
        self._mark = warm.memory_mark() - MEMORY_MARGIN

    def pause(self) -> None:
        self._paused_until = time.monotonic() + PAUSE

    def keep_only(self, wanted: list[Wanted]) -> None:
        kinds = {one.key: one for one in wanted}
        for twin in [twin for twin in self.all if twin.answer is None]:
            kind = kinds.get(twin.wanted.key)
            if not kind or (kind.imports, kind.run) != (twin.wanted.imports, twin.wanted.run):
                self.end(twin)
            elif other := variables.overlay(kind.env, twin.wanted.env):
                self._say(f"twins of {kind.title} are made anew, since {', '.join(other)} has changed")
                self.end(twin)
        imports = {key: kind.imports for key, kind in kinds.items()}
        for key in [key for key, known in self._imports.items() if imports.get(key) != known]:
            for notes in (self._fit, self._failures, self._sizes):
                notes.pop(key, None)
        self._imports = imports

    def next_to_make(self, wanted: list[Wanted]) -> Wanted | None:
        if time.monotonic() < self._paused_until or not all(twin.ready for twin in self.all):
            return None
        for kind in wanted:
            missing = sum(twin.wanted.key == kind.key for twin in self.all) < kind.count
            if missing and self._fit.get(kind.key) != 0 and self._failures.get(kind.key, 0) < MOST_FAILURES:
                return kind if self._has_room_for(self._sizes.get(kind.key, 0)) else None
        return None

    def _has_room_for(self, size: int) -> bool:
        total, taken = limits.memory(), sum(twin.memory for twin in self.all)
        fits = limits.memory_in_use() + size / total < self._mark - MEMORY_MARGIN / 2
        return fits and taken + size <= MEMORY_SHARE * total

    def end(self, twin: Twin) -> None:
        """An idle twin also ends by itself once its link has closed."""
        if twin in self.all:
            self.all.remove(twin)
            twin.link.close()
            with contextlib.suppress(ProcessLookupError):
                if twin.pid and twin.answer is None:
                    os.killpg(twin.pid, signal.SIGKILL)

    async def make(self, wanted: Wanted) -> None:
        """Returns when that twin is in use, or gone."""
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours)
        self.all.append(twin := Twin(wanted, writer))
        news: dict[str, object] = {}
        try:
            with contextlib.suppress(OSError, ValueError):
                with theirs:
                    await asyncio.to_thread(self._launch, wanted, theirs.fileno())
                news = await self._follow(twin, reader)
        finally:
            was_ours = twin in self.all
            twin.pid = 0  # it has gone, is in use, or ends with its link
            self.end(twin)
        if twin.answer:
            twin.answer("" if "taken" in news else str(news.get("refused", "its twin has died")))
        elif isinstance(fit := news.get("fit"), int):
            self._fit[wanted.key] = fit
            self._say(f"twins of {wanted.title} stop before {wanted.imports[fit].module}: {news['unfit']}")
        elif was_ours:
            self._failures[wanted.key] = self._failures.get(wanted.key, 0) + (not twin.ready)
            self._say(f"a twin of {wanted.title} has died")
            self.pause()

    def _launch(self, wanted: Wanted, link: int) -> None:
        env = wanted.env | {tree.OWNER: f"{_OWNER}:{self._state}", LINK: str(link)}
        with Path(launcher.__file__).open("rb") as program:
            quiet = subprocess.DEVNULL
            subprocess.call(
                wanted.argv(), env=env, stdin=program, stdout=quiet, stderr=quiet, pass_fds=[link]
            )

    async def _follow(self, twin: Twin, reader: asyncio.StreamReader) -> dict[str, object]:
        """Its last words."""
        wanted = twin.wanted
        imports = [
            msgspec.to_builtins(one)
            | {"working_folder": one.working_folder and str(wanted.runs / one.working_folder)}
            for one in wanted.imports[: self._fit.get(wanted.key)]
        ]
        order = {"socket": twin.socket, "script": wanted.script, "is_worker": wanted.arguments is None}
        twin.link.write(json.dumps(order | {"imports": imports, "run": wanted.run}).encode() + b"\n")
        while line := await reader.readline():
            match news := json.loads(line):
                case {"pid": int(pid)}:
                    twin.pid = pid
                case {"ready": True}:
                    self._measure(twin)
                    twin.ready = True
                    count = sum(other.wanted.key == wanted.key for other in self.all)
                    self._say(
                        f"a twin of {wanted.title} is ready, {count} of {wanted.count}: {twin.memory >> 20} MB"
                    )
                case _:
                    return dict(news)
        return {}

    def _measure(self, twin: Twin) -> None:
        """Pages of files are shared with the job's own processes, and the kernel can drop them."""
        with contextlib.suppress(psutil.Error):
            memory = psutil.Process(twin.pid).memory_info()
            self._sizes[twin.wanted.key] = twin.memory = memory.rss - memory.shared

    async def watch_memory(self) -> None:
        while True:
            await asyncio.sleep(MEMORY_LOOK if self.all else 1.0)
            idle = [twin for twin in self.all if twin.answer is None]
            if idle and limits.memory_in_use() > self._mark:
                self._say(f"memory is short, so {len(idle)} twins are ended")
                self.pause()
                for twin in idle:
                    self.end(twin)
            elif idle and not idle[-1].ready and idle[-1].pid:
                self._measure(idle[-1])
                if sum(twin.memory for twin in self.all) > MEMORY_SHARE * limits.memory():
                    self._say(f"a twin of {idle[-1].wanted.title} would take more memory than twins may")
                    self.end(idle[-1])
