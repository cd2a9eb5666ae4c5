"""The imports that come before any of the user's code. A twin and a cold start both do them here."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from raybootd import patches
from raybootd.patches.job.warm import variables

THREADS = "OMP_NUM_THREADS"
# Open only once a runtime has started, and has read which GPUs it may use. Asking NVML opens neither.
_GPU_RUNTIMES = ("/dev/nvidia-uvm", "/dev/kfd")

# Whether a worker's early imports were done, and whether their thread pools have yet to be sized.
are_done = False
pools_are_minimal = False


class Failed(Exception):
    """A module could not be imported early."""


def preload() -> list[str]:
    return list(filter(None, os.environ.get(patches.PRELOAD, "").split(",")))


def in_command(folder: str) -> None:
    """`folder` is the one that Python will put first on `sys.path`, if any."""
    with _path([folder] if folder else []), _without(variables.late(os.environ, is_worker=False)):
        import_all(preload())


def in_worker(rays_modules: Sequence[str] = ()) -> None:
    """Import Ray, then --preload, and then those of Ray's modules with which the actor's class would begin."""
    global are_done, pools_are_minimal
    # Ray sets it from the actor's CPUs, which are not known yet. `actor` then sizes the pools.
    threads = {} if THREADS in os.environ else {THREADS: "1"}
    are_done, pools_are_minimal = True, bool(threads)
    arguments, sys.argv[1:] = sys.argv[1:], []
    os.environ.update(threads)
    try:
        with _without(variables.late(os.environ, is_worker=True)):
            import_all(["ray"])
            with _path(_drivers_folders()):
                import_all([*preload(), *rays_modules])
    finally:
        sys.argv[1:] = arguments
        for name, _ in threads.items() & os.environ.items():
            del os.environ[name]


def import_all(modules: Sequence[str]) -> None:
    for module in modules:
        try:
            __import__(module)
        except (Exception, SystemExit) as error:
            raise Failed(f"{module} cannot be imported: {type(error).__name__}: {error}") from error


def read_rays_settings_again() -> None:
    """Ray's library has read RAY_JOB_ID and RAY_RAYLET_PID as it was loaded, when they were unset."""
    if library := sys.modules.get("ray._raylet"):
        library.Config.initialize("")


def has_started_gpu() -> bool:
    opened = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            opened.append(str(link.readlink()))
    return any(path in _GPU_RUNTIMES for path in opened)


def _drivers_folders() -> list[str]:
    """The last is the node's working folder. A job with a `working_dir` runs elsewhere, and Ray adds none for it."""
    folders = list(filter(None, os.environ.get(variables.FOLDERS, "").split(os.pathsep)))
    return folders if folders and Path(folders[-1]) == Path.cwd() else []


@contextlib.contextmanager
def _path(folders: list[str]) -> Iterator[None]:
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in folders:
            with contextlib.suppress(ValueError):
                sys.path.remove(folder)


@contextlib.contextmanager
def _without(unset: dict[str, str]) -> Iterator[None]:
    for name in unset:
        del os.environ[name]
    try:
        yield
    finally:
        os.environ.update(unset)
