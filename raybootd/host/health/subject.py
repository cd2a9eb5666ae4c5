"""What a check is told of the node that it checks."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct, field

from raybootd.host.health.seen_working import SeenWorking


class Subject(Struct, frozen=True):
    # For the GPUs that this node was given, and for a site's own checks.
    environ: Mapping[str, str]
    # Local folders that Ray and raybootd write to, and those that other nodes share.
    folders: tuple[Path, ...] = ()
    shared_folders: tuple[Path, ...] = ()
    site_checks: tuple[tuple[str, str], ...] = ()
    uses_gpus: bool = True
    sysfs: Path = Path("/sys")
    seen_working: SeenWorking = field(default_factory=SeenWorking)


def read(file: Path) -> str:
    """A file of sysfs. Empty if it is missing or will not tell."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""
