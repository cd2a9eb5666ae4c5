"""The file in a node's state folder by which its quarantine outlasts a restart and a reboot."""

import contextlib
from pathlib import Path

import msgspec

from raybootd.core.protocol.findings import Quarantine
from raybootd.core.protocol.messages import FORMAT
from raybootd.host.folders import write_whole

FILE = "quarantine.json"


class _Stored(msgspec.Struct, frozen=True):
    format: int
    quarantine: Quarantine


def read(node: Path) -> Quarantine | None:
    with contextlib.suppress(FileNotFoundError):
        try:
            return msgspec.json.decode((node / FILE).read_bytes(), type=_Stored).quarantine
        except msgspec.DecodeError:
            return Quarantine("unknown", f"{node / FILE} is damaged, so the reason is unknown")
    return None


def write(node: Path, quarantine: Quarantine | None) -> None:
    if quarantine:
        write_whole(node / FILE, msgspec.json.encode(_Stored(FORMAT, quarantine)), durable=True)
    else:
        (node / FILE).unlink(missing_ok=True)
