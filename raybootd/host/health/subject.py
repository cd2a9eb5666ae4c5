"""What a check is told of the node that it checks."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Subject(NamedTuple):
    # For the GPUs that this node was given, and for a site's own checks.
    environ: Mapping[str, str]
    # Local folders that Ray and raybootd write to, and those that other nodes share.
    folders: tuple[Path, ...] = ()
    shared_folders: tuple[Path, ...] = ()
    site_checks: tuple[tuple[str, str], ...] = ()
    uses_gpus: bool = True
    sysfs: Path = Path("/sys")


def read(file: Path) -> str:
    """A file of sysfs. Empty if it is missing or will not tell."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""
