"""Keeping a node's logs within bounds. Where logs are copied, only what the copy has is ever let go."""

import contextlib
import ctypes
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from raybootd.host import journals

# A file that has grown past this loses that much of its beginning. It is a whole number of blocks on any disk.
PART = 128 << 20
# For the logs of one life of a node, and for those of one session of Ray.
MOST_BYTES = 2 << 30
MOST_FILES = 10_000
# For each node, in --log-dir.
MOST_COPIED_BYTES = 20 << 30
MOST_COPIED_FILES = 200_000
KEPT_LIVES = 5
# A file that was written more lately may be about to be opened again.
QUIET_FOR = 60.0
_COLLAPSE_RANGE = 0x08


def files(folder: str, inside: str = "") -> Iterator[tuple[os.DirEntry[str], str]]:
    """Each file under the folder, with its path from there."""
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_file(follow_symlinks=False):
                yield entry, inside + entry.name
            elif entry.is_dir(follow_symlinks=False):
                yield from files(entry.path, f"{inside}{entry.name}/")


def cut_beginning(path: str, size: int) -> None:
    """Its writers keep it open and append, so it cannot be renamed. ext4 and XFS do this in one step."""
    with Path(path).open("a+b", buffering=0) as file:
        span = ctypes.c_int64(0), ctypes.c_int64(size)
        if ctypes.CDLL(None).fallocate(file.fileno(), _COLLAPSE_RANGE, *span) != 0:
            # Elsewhere, as with logrotate's copytruncate, a line written in this very instant is lost.
            file.seek(size)
            rest = file.readall()
            file.truncate(0)
            file.write(rest)


def rotate_large(folder: Path) -> None:
    """For a node whose logs are copied nowhere: the part that is cut off stays as NAME.1 until the next."""
    for entry, _ in files(str(folder)):
        with contextlib.suppress(OSError):
            size = entry.stat().st_size
            if size > PART and os.access(entry.path, os.W_OK):
                cut = (size - 1) // PART * PART
                with Path(entry.path).open("rb") as source, Path(f"{entry.path}.1").open("wb") as older:
                    os.sendfile(older.fileno(), source.fileno(), cut - PART, PART)
                cut_beginning(entry.path, cut)


def delete_oldest(folder: Path, may_go: Callable[[os.stat_result], bool] = lambda _: True) -> bool:
    """Only files that no process has open. True if any was deleted."""
    found = []
    for entry, _ in files(str(folder)):
        with contextlib.suppress(FileNotFoundError):
            found.append((entry.stat(), Path(entry.path)))
    found.sort(key=lambda item: item[0].st_mtime)
    old_journals = [path for _, path in found if path.match(journals.ROTATED)][: -journals.KEPT_FILES]
    count, size = len(found), sum(stat.st_size for stat, _ in found)
    if count <= MOST_FILES and size <= MOST_BYTES and not old_journals:
        return False
    in_use = _open_files()
    for stat, path in found:
        over = (count > MOST_FILES or size > MOST_BYTES) and not path.match(journals.PATTERN)
        quiet = time.time() - stat.st_mtime > QUIET_FOR and (stat.st_dev, stat.st_ino) not in in_use
        # Whether another user's driver has its log open cannot be seen.
        if (path in old_journals or (over and quiet and stat.st_uid == os.getuid())) and may_go(stat):
            path.unlink(missing_ok=True)
            count, size = count - 1, size - stat.st_size
    return count < len(found)


def _open_files() -> set[tuple[int, int]]:
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            for link in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    stat = link.stat()
                    found.add((stat.st_dev, stat.st_ino))
    return found


def delete_old_lives(life: Path) -> None:
    """The folders of a node's earlier lives lie beside that of the present one."""
    for old in sorted(life.parent.glob("*/"))[: -KEPT_LIVES - 1]:
        shutil.rmtree(old, ignore_errors=True)


def without_copies(life: Path, sessions: list[Path]) -> None:
    delete_old_lives(life)
    for folder in (life, *(session / "logs" for session in sessions)):
        rotate_large(folder)
        delete_oldest(folder)
