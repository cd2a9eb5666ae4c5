"""What a check is told of the node that it checks."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from raybootd.host.health.seen_working import SeenWorking

# The GPUs may be held open all the time, opened for a moment now and then, or not at all.
GpuAccess = Literal["listen", "glance", "none"]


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
    gpu_access: Callable[[], GpuAccess] = lambda: "listen"


def read(file: Path) -> str:
    """A file of sysfs. Empty if it is missing or will not tell."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""
