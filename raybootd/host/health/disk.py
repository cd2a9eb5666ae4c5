"""The disks that Ray and raybootd write to."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from raybootd.core.protocol.findings import HealthFinding, Severity
from raybootd.host.health.subject import Subject

# With less than this, writes fail now or in a moment.
FULL = 1 << 20


def trouble(folder: Path) -> str:
    """Why it cannot be written to; empty if it can, or is not there."""
    with contextlib.suppress(FileNotFoundError):
        disk = os.statvfs(folder)
        if disk.f_flag & os.ST_RDONLY:
            return f"the disk of {folder} has turned read-only"
        if disk.f_blocks and disk.f_bavail * disk.f_frsize < FULL:
            return f"the disk of {folder} is full"
        if disk.f_files and not disk.f_favail:
            return f"the disk of {folder} has no inodes left"
    return ""


class Disks:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject

    def look(self) -> list[HealthFinding]:
        """A shared disk fails for every host alike, so taking this one out would mend nothing."""
        local = list(_troubles(self._subject.folders, "fault"))
        first = min(local, key=lambda finding: finding.unknown, default=None)
        return [*filter(None, [first]), *_troubles(self._subject.shared_folders, "warning")]


def _troubles(folders: tuple[Path, ...], severity: Severity) -> Iterator[HealthFinding]:
    for folder in folders:
        try:
            if text := trouble(folder):
                yield HealthFinding(severity, text)
        except OSError as error:
            text = f"the disk of {folder} cannot be checked: {error.strerror}"
            yield HealthFinding("warning", text, unknown=severity == "fault")


make = Disks
