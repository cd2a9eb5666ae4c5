"""Importing a library in a twin, slowly if the host is busy, and noting all that the import reads and does."""

import builtins
import contextlib
import functools
import io
import os
import pathlib
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import BuiltinImporter, FrozenImporter, ModuleSpec, PathFinder
from typing import Any

from raybootd.warm import variables
from raybootd.warm.library import Library, is_installed, places, stamp, surroundings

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
    watch = _Watch(library)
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
    after = surroundings()
    library.written = {name: after.get(name) for name in variables.differing(library.env, after)}
    library.modules = {name: found for name, found in sys.modules.items() if name not in modules}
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
    import random

    return {
        "opens a GPU": any(path.startswith(_GPU_DEVICES) for path in opened),
        "handles a signal": [signal.getsignal(number) for number in signal.valid_signals()],
        "changes the working folder": os.readlink("/proc/self/cwd"),
        "replaces the standard output": (sys.stdout, sys.stderr),
        "seeds or uses `random`": random.getstate(),
    }


def _shared_objects() -> set[str]:
    with open("/proc/self/maps") as maps:
        rows = (line.rstrip("\n").split(maxsplit=5) for line in maps)
        return {row[5] for row in rows if "x" in row[1] and row[-1].startswith("/")}


def _note_place(library: Library, name: str) -> None:
    if not (BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name)):
        spec = PathFinder.find_spec(name)
        library.found[name] = places(spec) if spec else []


class _Watch:
    """A finder of modules, and wrappers around the calls by which an import learns of its surroundings."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._rested_at = time.process_time()
        self._active = False
        self.paths: set[str] = set()
        self.unfit = ""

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
        library = self._library

        class Noting(plain):  # type: ignore[misc]
            def __getitem__(self, name: str) -> str:
                library.read.add(name)
                return str(super().__getitem__(name))

            def __iter__(self) -> Iterator[str]:
                library.listed_variables = True
                yield from super().__iter__()

        return Noting

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        self._give_way()
        if path is None:
            _note_place(self._library, name)
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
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
