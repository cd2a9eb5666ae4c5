"""Folders that should be shared between hosts: telling a missing mount, and seeing past NFS's caches."""

import contextlib
import os
from pathlib import Path

from raybootd.host.folders import is_shared

_FSTAB = Path("/etc/fstab")


def nearest_folder(path: Path) -> Path:
    """The path itself, or the first above it that exists."""
    return next(folder for folder in (path, *path.absolute().parents) if os.path.isdir(folder))  # noqa: PTH112


def refresh(folder: Path) -> None:
    """NFS asks its server about a folder that is opened, and then forgets names that it has wrongly kept."""
    os.scandir(nearest_folder(folder)).close()


def _points(table: Path) -> set[Path]:
    rows = (line.split() for line in table.read_text(errors="replace").splitlines())
    named = (row[1] for row in rows if len(row) > 2 and not row[0].startswith("#"))
    return {Path(point.replace("\\040", " ")) for point in named if point.startswith("/")}


def missing_mount(path: Path) -> Path | None:
    """The mount point above it that /etc/fstab lists, if nothing is mounted there or further down."""
    with contextlib.suppress(OSError):
        real, mounted = path.resolve(), _points(Path("/proc/self/mounts"))
        listed = _points(_FSTAB)
        for folder in (real, *real.parents[:-1]):
            if folder in mounted:
                break
            if folder in listed:
                return folder
    return None


def looks_unmounted(path: Path) -> str:
    """For a path that cannot be written: the words for it, if a missing mount is likelier than a wrong owner."""
    with contextlib.suppress(OSError):
        folder = nearest_folder(path)
        is_empty = not any(folder.iterdir())
        bare = folder != path or (is_empty and folder.stat().st_uid == 0 and not folder.is_mount())
        if bare and not is_shared(folder) and (is_empty or not folder.is_mount() or folder == Path("/")):
            state = "is empty" if folder == path else "does not exist"
            return (
                f"it {state}, and {folder} is on this host's own disk, as when a mount is missing; mount it"
            )
    return ""
