"""The file in a node's state folder by which its quarantine outlasts a restart and a reboot."""

import contextlib
from pathlib import Path

import msgspec

from raybootd.core.protocol.findings import Quarantine
from raybootd.core.protocol.messages import FORMAT
from raybootd.host.folders import write_whole

FILE = "quarantine.json"
# The last one that has ended, so that a host that fails again after a reboot is known to have failed before.
ENDED = "last-quarantine.json"


class _Stored(msgspec.Struct, frozen=True):
    format: int
    quarantine: Quarantine


def read(node: Path, name: str = FILE) -> Quarantine | None:
    with contextlib.suppress(FileNotFoundError):
        try:
            return msgspec.json.decode((node / name).read_bytes(), type=_Stored).quarantine
        except msgspec.DecodeError:
            return Quarantine("unknown", f"{node / name} is damaged, so the reason is unknown")
    return None


def times(node: Path) -> tuple[float, ...]:
    last = read(node) or read(node, ENDED)
    return last.times if last else ()


def write(node: Path, quarantine: Quarantine | None) -> None:
    if quarantine:
        write_whole(node / FILE, msgspec.json.encode(_Stored(FORMAT, quarantine)), durable=True)
    else:
        with contextlib.suppress(FileNotFoundError):
            (node / FILE).replace(node / ENDED)
