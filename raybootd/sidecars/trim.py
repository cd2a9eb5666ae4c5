"""Keeping a node's logs within bounds. What a user's program has written is never changed, nor dropped to make room."""

import contextlib
import ctypes
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from raybootd.host import journals, order
from raybootd.sidecars import ray_files

# For the chatter of one session of Ray.
MOST_BYTES = 2 << 30
MOST_FILES = 10_000
# For the chatter of each node, in --log-dir.
MOST_COPIED_BYTES = 20 << 30
MOST_COPIED_FILES = 200_000
KEPT_LIVES = 5
# A disk is nearly full with less than this share left, and less than this much.
FREE_SHARE = 0.1
FREE_BYTES = 2 << 30
FREE_FILES = 10_000
# Faults are explained from the ends of Ray's logs.
KEPT_END = 4 << 20
# A file that was written more lately may be about to be opened again.
QUIET_FOR = 60.0
_PUNCH_HOLE_KEEP_SIZE = 0x03

Found = tuple[Path, os.stat_result]


def files(
    folder: str, inside: str = "", errors: list[OSError] | None = None
) -> Iterator[tuple[str, str, os.stat_result]]:
    """Each file's path, its path from the folder, and its status. What fails is raised, or put in `errors`."""
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from files(entry.path, f"{inside}{entry.name}/", errors)
                elif entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        yield entry.path, inside + entry.name, entry.stat()
    except FileNotFoundError:
        pass
    except OSError as error:
        if errors is None:
            raise
        errors.append(error)


def chatter(logs: Path) -> list[Found]:
    """That in a session's log folder, the oldest first. What cannot be read is not known to be chatter."""
    found = []
    for path, name, stat in files(str(logs), errors=[]):
        with contextlib.suppress(OSError):
            if ray_files.is_chatter(name) or ray_files.has_no_output(Path(path), name):
                found.append((Path(path), stat))
    return sorted(found, key=lambda item: order.by_time(item[1].st_mtime))


def _closed(found: list[Found]) -> list[Found]:
    """Whether another user's driver has its log open cannot be seen, so that counts as open."""
    names, in_use = {path.name for path, _ in found}, set()
    unseen = contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError)
    for process in Path("/proc").glob("[0-9]*"):
        with unseen:
            for link in (process / "fd").iterdir():
                with unseen:
                    if link.readlink().name in names:  # any other file may be on a mount that hangs
                        in_use.add(link.stat().st_ino)
    return [
        (path, stat)
        for path, stat in found
        if stat.st_ino not in in_use
        and stat.st_uid == os.getuid()
        and abs(time.time() - stat.st_mtime) > QUIET_FOR
    ]


def bound_chatter(logs: Path, may_go: Callable[[Found], bool] = lambda _: True) -> int:
    """Returns how many files were deleted."""
    found = chatter(logs)
    count, size = len(found), sum(stat.st_size for _, stat in found)
    if count > MOST_FILES or size > MOST_BYTES:
        for path, stat in filter(may_go, _closed(found)):
            if count > MOST_FILES or size > MOST_BYTES:
                path.unlink(missing_ok=True)
                count, size = count - 1, size - stat.st_size
    return len(found) - count


def bound_journal(life: Path, may_go: Callable[[Found], bool] = lambda _: True) -> None:
    for path in journals.rotated(life)[: -journals.KEPT_FILES]:
        if may_go((path, path.stat())):
            path.unlink()


def is_nearly_full(folder: Path) -> bool:
    disk = os.statvfs(folder)
    few_bytes = disk.f_bavail < min(FREE_SHARE * disk.f_blocks, FREE_BYTES / disk.f_frsize)
    return few_bytes or disk.f_favail < min(FREE_SHARE * disk.f_files, FREE_FILES)


def make_room(sessions: list[Path]) -> int:
    """Drop chatter from a disk that is nearly full, the oldest first. Returns how many files it was taken from."""
    full = [logs for session in sessions if (logs := session / "logs").is_dir() and is_nearly_full(logs)]
    found = [item for logs in full for item in chatter(logs)]
    closed, dropped = dict(_closed(found) if found else []), 0
    for path in closed:
        if is_nearly_full(path.parent):
            path.unlink(missing_ok=True)
            dropped += 1
    for path, stat in found:
        if path not in closed and stat.st_blocks * 512 > 2 * KEPT_END and is_nearly_full(path.parent):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                dropped += _free_beginning(path, stat.st_size - KEPT_END)
    return dropped


def _free_beginning(path: Path, size: int) -> bool:
    """The rest stays where it is, so no writer or follower notices. False on a file system that has no holes."""
    with path.open("r+b") as file:
        file.seek(size)
        span = ctypes.c_int64(0), ctypes.c_int64(size + len(file.readline(1 << 16)))
        return bool(ctypes.CDLL(None).fallocate(file.fileno(), _PUNCH_HOLE_KEEP_SIZE, *span) == 0)


def largest(folder: Path) -> tuple[int, str]:
    """The bytes and the path of the file that takes the most room. On a worker of a Ray before 2.55 sessions are links."""
    found = (
        file for each in (folder, *folder.glob("session_latest")) for file in files(str(each), errors=[])
    )
    return max(((stat.st_blocks * 512, path) for path, _, stat in found), default=(0, ""))


def delete_old_lives(life: Path) -> None:
    for old in journals.earlier_lives(life)[:-KEPT_LIVES]:
        shutil.rmtree(old, ignore_errors=True)


def without_copies(life: Path, sessions: list[Path]) -> int:
    """Returns how many files of chatter were deleted."""
    delete_old_lives(life)
    bound_journal(life)
    return sum(bound_chatter(session / "logs") for session in sessions)
