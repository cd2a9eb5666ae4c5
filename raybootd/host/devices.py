"""Variables that name network devices, held against the devices of this host.

A site sets one value for all of its hosts, and a launcher passes the login node's on. A job learns that the value
does not fit a host only in its first collective, which then fails or hangs.
"""

import contextlib
import os
import re
import socket
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from raybootd.host.checks import Finding
from raybootd.host.health import rdma

CHECK = "variables"
_SYSFS = Path("/sys")
_SITE_FILE = "/etc/nccl.conf"
# A device as `eth0`, or an RDMA port as `mlx5_0:1`.
Devices = list[str]


def _is_named(entry: str, device: str, exact: bool = True) -> bool:
    (name, port, *_), (its_name, its_port, *_) = f"{entry}:".split(":"), f"{device}:".split(":")
    return (its_name == name if exact else its_name.startswith(name)) and (
        not (port and its_port) or port == its_port
    )


def _entries(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(",") if entry.strip()]


def _as_nccl(text: str, devices: Devices) -> tuple[Devices, list[str]]:
    """Those that it selects, and its entries that name none. An entry is a prefix, unless `=` leads; `^` excludes."""
    excludes, text = text.startswith("^"), text.removeprefix("^")
    exact, entries = text.startswith("="), _entries(text.removeprefix("="))
    chosen = [d for d in devices if any(_is_named(entry, d, exact) for entry in entries) != excludes]
    lacking = [e for e in entries if not (excludes or any(_is_named(e, d, exact) for d in devices))]
    return chosen, lacking


def _as_gloo(text: str, devices: Devices) -> tuple[Devices, list[str]]:
    """Every entry must be there."""
    lacking = [entry for entry in _entries(text) if entry not in devices]
    return [] if lacking else _entries(text), lacking


def _as_ucx(text: str, devices: Devices) -> tuple[Devices, list[str]]:
    if text == "all":
        return devices, []
    return _as_nccl(f"^={text[1:]}" if text.startswith("^") else f"={text}", devices)


Reader = Callable[[str, Devices], tuple[Devices, list[str]]]
_OF_INTERFACES: dict[str, Reader] = {
    "NCCL_SOCKET_IFNAME": _as_nccl,
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": _as_nccl,
    "HCCL_SOCKET_IFNAME": _as_nccl,
    "GLOO_SOCKET_IFNAME": _as_gloo,
    "TP_SOCKET_IFNAME": _as_gloo,
}
_OF_RDMA_PORTS: dict[str, Reader] = {
    "NCCL_IB_HCA": _as_nccl,
    "NVSHMEM_HCA_LIST": _as_nccl,
    "UCX_NET_DEVICES": _as_ucx,
}


def _interfaces() -> Devices:
    up = {name for name, stats in psutil.net_if_stats().items() if "up" in stats.flags.split(",")}
    return sorted(
        name
        for name, entries in psutil.net_if_addrs().items()
        if name in up and any(entry.family in (socket.AF_INET, socket.AF_INET6) for entry in entries)
    )


def _rdma_ports() -> Devices:
    """One that will not tell its state is not taken for down."""
    usable = (port for port in rdma.ports(_SYSFS) if rdma.is_active(port) is not False)
    return [f"{port.parents[1].name}:{port.name}" for port in usable]


def _in_force(environ: Mapping[str, str]) -> dict[str, str]:
    """NCCL also reads two files, which the environment beats."""
    found: dict[str, str] = {}
    for file in (_SITE_FILE, environ.get("NCCL_CONF_FILE") or f"{environ.get('HOME', '')}/.nccl.conf"):
        with contextlib.suppress(OSError):
            found |= re.findall(r"^(NCCL_\w+)=(.*)", Path(file).read_text(errors="replace"), re.MULTILINE)
    found = {name: value.strip() for name, value in (found | dict(environ)).items() if value.strip()}
    if found.get("NCCL_IB_DISABLE") == "1" or found.get("NCCL_NET", "IB").upper() == "SOCKET":
        found.pop("NCCL_IB_HCA", None)
    return found


def unusable_interfaces(environ: Mapping[str, str]) -> dict[str, str]:
    values, interfaces = _in_force(environ), _interfaces()
    return {
        name: values[name]
        for name, read in _OF_INTERFACES.items()
        if name in values and not read(values[name], interfaces)[0]
    }


def put_right(address: str, interface: str | None) -> dict[str, str]:
    """Values in place of those that cannot work here. Ray's own interface is the one that the peers are known to reach."""
    values = dict.fromkeys(unusable_interfaces(os.environ), interface) if interface else {}
    for name in values:
        # As a prefix, `eth1` would select `eth10` too.
        values[name] = f"={interface}" if _OF_INTERFACES[name] is _as_nccl else interface or ""
    return values | {"VLLM_HOST_IP": address}


def _selections(environ: Mapping[str, str]) -> dict[str, tuple[str, Devices, list[str]]]:
    """For each variable that names RDMA ports: its value, what it selects here, and what it names in vain."""
    values, ports = _in_force(environ), _rdma_ports()
    return {
        name: (values[name], *read(values[name], ports + _interfaces() * (read is _as_ucx)))
        for name, read in _OF_RDMA_PORTS.items()
        if name in values
    }


def findings(environ: Mapping[str, str]) -> list[Finding]:
    """A warning for what is put right, or does no harm. Which RDMA ports reach the peers cannot be guessed."""
    found = []
    for name, value in unusable_interfaces(environ).items():
        text = f"{name}={value} does not fit this host, which has {', '.join(_interfaces())}"
        remedy = "the job gets the interface of Ray's address instead"
        found.append(Finding(CHECK, "warning", text, remedy))
    for name, (value, chosen, lacking) in _selections(environ).items():
        there = ", ".join(_rdma_ports()) or "none"
        remedy = f"its active RDMA ports are: {there}; mend the host, or the variable there"
        if lacking:
            text = f"{name}={value} names {', '.join(lacking)}, which this host lacks or has down"
            found.append(Finding(CHECK, "warning" if chosen else "fault", text, remedy))
        elif not chosen and _rdma_ports():
            found.append(Finding(CHECK, "fault", f"{name}={value} leaves this host no port", remedy))
    return found
