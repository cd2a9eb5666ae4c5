"""Which of a host's RDMA ports a job may use. The loss of any other is no fault."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from raybootd.host.health.subject import read

NCCL_FILE = Path("/etc/nccl.conf")


def is_efa(port: Path) -> bool:
    device = port.parents[1]
    return device.name.startswith(("efa", "rdmap")) or (device / "device/driver").resolve().name == "efa"


def nccl_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """A variable wins over the user's file, and that over the host's."""
    own = Path(environ.get("NCCL_CONF_FILE") or f"{environ.get('HOME', '')}/.nccl.conf")
    lines = re.findall(r"^(NCCL_\w+)=(.*)$", f"{read(NCCL_FILE)}\n{read(own)}", re.MULTILINE)
    return dict(lines) | {name: value for name, value in environ.items() if name.startswith("NCCL_")}


def unused(ports: Sequence[Path], active: Sequence[Path], nccl: Mapping[str, str]) -> set[Path]:
    """A port that is gone is judged by its name alone."""
    barred = {port for port in ports if not _is_allowed(port, nccl) or _speeds_up_azures_network(port)}
    infiniband = [_rate(port) for port in active if port not in barred and _layer(port) == "InfiniBand"]
    # Beside InfiniBand, Ethernet is for storage. But a slower InfiniBand port only manages the NVSwitches.
    return barred | {
        port for port in ports if infiniband and _layer(port) == "Ethernet" and _rate(port) <= max(infiniband)
    }


def _is_allowed(port: Path, nccl: Mapping[str, str]) -> bool:
    """NCCL_IB_HCA is `[^][=]NAME[:PORT],...`. With `^` it excludes, and without `=` a name is a prefix."""
    if is_efa(port):  # NCCL reaches it through libfabric
        return True
    if nccl.get("NCCL_IB_DISABLE", "").strip() == "1":
        return False
    text = nccl.get("NCCL_IB_HCA", "").strip()
    excludes, is_exact = text.startswith("^"), text.removeprefix("^").startswith("=")
    entries = [entry.split(":") for entry in text.lstrip("^=").split(",") if entry]
    device = port.parents[1].name
    matches = not entries or any(
        (device == name if is_exact else device.startswith(name)) and rest[:1] in ([], [""], [port.name])
        for name, *rest in entries
    )
    return matches != excludes


def _speeds_up_azures_network(port: Path) -> bool:
    """Such a device serves a synthetic interface, which carries on while Azure takes it away for servicing."""
    drivers = port.parents[1].glob("device/net/*/master/device/driver")
    return any(driver.resolve().name == "hv_netvsc" for driver in drivers)


def _layer(port: Path) -> str:
    return read(port / "link_layer")


def _rate(port: Path) -> float:
    found = re.match(r"\d+(\.\d+)?", read(port / "rate"))
    return float(found[0]) if found else 0.0
