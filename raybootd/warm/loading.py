"""Importing a library in a twin, slowly if the host is busy, and noting all that the import reads and does."""

import builtins
import contextlib
import functools
import io
import os
import pathlib
import random
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import BuiltinImporter, FrozenImporter, ModuleSpec, PathFinder
from types import FrameType
from typing import Any

from raybootd.keeper import tree
from raybootd.warm import variables
from raybootd.warm.library import (
    Library,
    found_after,
    is_installed,
    places,
    stamp,
    surroundings,
    was_seeded_since,
)

# Its share of one core while no core is free. An unprivileged process could not undo `nice`.
BUSY_SHARE = 0.05
_WORK_AT_A_TIME = 0.02
_NOT_FILES = ("/proc/", "/sys/", "/dev/")
_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/accel", "/dev/vfio/", "/dev/neuron")
_TAKE_A_PATH = (
    (builtins, "open"),
    (io, "open"),
    (os.path, "exists"),
    (os.path, "isfile"),
    (pathlib.Path, "exists"),
    (pathlib.Path, "is_file"),
)


class Unfit(BaseException):
    """This import cannot be done ahead of time. It passes through a library's own `except Exception`."""


def what_is_loaded() -> Library:
    """The interpreter itself and all that it has imported so far, which a new `.pth` file or module would change."""
    library = Library("Python")
    files = [getattr(module, "__file__", None) for module in sys.modules.values()]
    library.files = {path: stamp(path) for path in (sys.executable, *filter(None, files))}
    for name in sys.modules:
        if "." not in name:
            _note_place(library, name)
    return library


def load(module: str, names: Sequence[str]) -> Library:
    """As `from module import names` would. Raises Unfit, after which this process is of no more use."""
    library = Library(module)
    modules, compiled, before = set(sys.modules), _shared_objects(), _process_state()
    printed = {fd: os.lseek(fd, 0, os.SEEK_CUR) for fd in (1, 2)}
    watch, chance = _Watch(library), random.getstate()
    try:
        with watch.watching():
            __import__(module, fromlist=names)
    except (Exception, SystemExit) as error:  # noqa: BLE001  the cold start will show it to the user
        raise Unfit(watch.unfit or f"importing {module} failed: {error!r}") from None
    if watch.unfit:
        raise Unfit(watch.unfit)
    for what, state in _process_state().items():
        if state != before.get(what, state):
            raise Unfit(f"importing {module} {what}")
    if was_seeded_since(chance):
        raise Unfit(f"importing {module} seeds `random`")
    library.drew_from = chance if random.getstate() != chance else None
    after = surroundings()
    library.written = {name: after.get(name) for name in variables.differing(library.env, after)}
    library.modules = {name: found for name, found in sys.modules.items() if name not in modules}
    library.copied_variables = watch.has_kept_environment()
    library.compiled = _shared_objects() - compiled
    library.files = {path: stamp(path) for path in (*watch.paths, *library.compiled)} | library.files
    sys.stdout.flush()
    sys.stderr.flush()
    library.output = {fd: os.pread(fd, 1 << 20, offset) for fd, offset in printed.items()}
    return library


def _process_state() -> dict[str, object]:
    """What an import must leave alone, since the program would notice that it happened too early."""
    opened = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            opened.append(os.readlink(f"/proc/self/fd/{fd}"))
    return {
        "opens a GPU": any(path.startswith(_GPU_DEVICES) for path in opened),
        "handles a signal": [signal.getsignal(number) for number in signal.valid_signals()],
        "changes the working folder": os.readlink("/proc/self/cwd"),
        "replaces the standard output": (sys.stdout, sys.stderr),
    }


def _shared_objects() -> set[str]:
    with open("/proc/self/maps") as maps:
        rows = (line.rstrip("\n").split(maxsplit=5) for line in maps)
        return {row[5] for row in rows if "x" in row[1] and row[-1].startswith("/")}


def _note_place(library: Library, name: str) -> None:
    if not (BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name)):
        spec = PathFinder.find_spec(name)
        library.found[name] = places(spec) if spec else []


def _words_of_callers() -> Iterator[str]:
    """The words in capitals in the code that is running, up to the module that is being imported."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_filename != __file__:
            with contextlib.suppress(OSError), io.FileIO(frame.f_code.co_filename) as source:
                yield from re.findall("[A-Z][A-Z0-9]+", source.readall().decode(errors="replace"))
            yield frame.f_globals.get("__name__", "").partition(".")[0].upper()
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back


class _Watch:
    """A finder of modules, and wrappers around the calls by which an import learns of its surroundings."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._rested_at = time.process_time()
        self._active = False
        self.paths: set[str] = set()
        self.unfit = ""
        # The very strings that listings of the environment gave out. To look one of those up is not to ask for it.
        self._listed: dict[int, str] = {}

    def has_kept_environment(self) -> bool:
        """Whether a library holds a copy of it all, and so of the keeper's mark. `wsgiref` keeps one, for CGI."""
        marks = [key for key, name in self._listed.items() if name == tree.OWNER]
        kept = sum(sys.getrefcount(self._listed[key]) > 2 for key in marks)
        return kept > ("wsgiref.handlers" in self._library.modules)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """An audit hook would see more, but could never be taken out again."""
        wrapped = [(owner, name, getattr(owner, name)) for owner, name in (*_TAKE_A_PATH, (os, "getcwd"))]
        for owner, name, call in wrapped:
            setattr(owner, name, self._noting(call))
        plain = type(os.environ)
        os.environ.__class__ = self._noting_variables(plain)
        sys.meta_path.insert(0, self)
        self._active = True
        try:
            yield
        finally:
            self._active = False
            sys.meta_path.remove(self)
            os.environ.__class__ = plain
            for owner, name, call in wrapped:
                setattr(owner, name, call)

    def _noting(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def note_and_call(*arguments: Any, **options: Any) -> Any:
            path = arguments[0] if arguments else options.get("file", variables.FOLDER)
            if self._active and isinstance(path, str | bytes | os.PathLike):
                if not (path := os.fsdecode(path)).startswith("/"):
                    self._library.read.add(variables.FOLDER)
                if not path.startswith(_NOT_FILES):
                    self.paths.add(path)
            return call(*arguments, **options)

        return note_and_call

    def _noting_variables(self, plain: Any) -> Any:
        library, listed = self._library, self._listed

        class Noting(plain):  # type: ignore[misc]
            def __getitem__(self, name: str) -> str:
                if id(name) not in listed:
                    library.read.add(name)
                return str(super().__getitem__(name))

            def __iter__(self) -> Iterator[str]:
                library.searched_with.update(_words_of_callers())
                for name in super().__iter__():
                    listed[id(name)] = name
                    yield name

        return Noting

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        self._give_way()
        if path is None:
            _note_place(self._library, name)
        spec = found_after(self, name, path, target)
        if spec and spec.has_location and spec.origin and name.partition(".")[0] != "raybootd":
            if not is_installed(spec.origin):
                self.unfit = f"{self._library.name} needs {spec.origin}, which is the user's own code"
                raise Unfit(self.unfit)
            self._library.files[spec.origin] = stamp(spec.origin)
        return spec

    def _give_way(self) -> None:
        if (worked := time.process_time() - self._rested_at) < _WORK_AT_A_TIME:
            return
        until = time.monotonic() + worked / BUSY_SHARE
        while time.monotonic() < until and not has_spare_core():
            time.sleep(_WORK_AT_A_TIME)
        self._rested_at = time.process_time()


def has_spare_core() -> bool:
    """The count of threads that can run includes this one."""
    with open("/proc/loadavg") as load:
        return int(load.read().split()[3].partition("/")[0]) <= (os.cpu_count() or 1)
