"""Choosing ports that are free, outside the kernel's ephemeral range, and wanted by no other node here."""

import contextlib
import errno
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path

from raybootd.errors import RaybootdError
from raybootd.host.addresses import family

UNIT = 250
# Where few others are; then the rest below torch's ports and Kubernetes' node ports; then whatever is left.
_STRETCHES = ((23500, 29000), (21250, 23500), (2000, 21250), (29000, 65536 - UNIT))
_BASES = [base for stretch in _STRETCHES for base in range(*stretch, UNIT)]
# People count up from a round number, as with 29500 + rank.
_COUNTED_UP = 20
# Defaults that no rule in `is_habitual` covers.
_OF_OTHERS = frozenset(
    (
        *(2049, 2375, 2376, 2379, 2380, 3306, 4317, 4318, 5432, 6379, 6380, 6443),  # NFS, etcd, databases
        *(6817, 6818, 6819, 10248, 10249, 10250, 10255, 10256, 11211, 26379, 27017),  # Slurm, kubelet, caches
        *(5555, 5556, 5557, 5559, 5601, 13345, 14579, 29550, 8998, 12355, 50051),  # vLLM, SGLang, torch, gRPC
        *(7860, 8080, 8081, 8088, 8188, 8265, 8786, 8787, 9090, 9091, 9093, 11434, 19530, 24224),  # services
        *range(8888, 8899),  # Jupyter
    )
)


def is_habitual(port: int) -> bool:
    """Whether people pick it without asking if it is free: it is round, a pattern, or some program's default."""
    digits = str(port)
    pattern = len(set(digits)) == 1 or digits in "0123456789" or digits in "9876543210"
    return port % 100 == 0 or port % 500 < _COUNTED_UP or pattern or port in _OF_OTHERS


def left_to_ray(block: range) -> list[int]:
    """Those of the block that no one else is likely to want. A variable such as MASTER_PORT names more."""
    values = (value for name, value in os.environ.items() if name.endswith("PORT"))
    named = [int(value) for value in values if re.fullmatch(r"[0-9]{4,5}", value)]
    wanted = {port + step for port in named for step in range(_COUNTED_UP)}
    return [port for port in block if not (is_habitual(port) or port in wanted)]


def ephemeral() -> range:
    low, high = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()
    return range(int(low), int(high) + 1)


def bind(port: int, address: str = "") -> socket.socket:
    """With no address, on every one, IPv4 and IPv6."""
    dual = not address and socket.has_dualstack_ipv6()
    sock = socket.socket(socket.AF_INET6 if dual else family(address))
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if dual:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind((address, port))
    except OSError:
        sock.close()
        raise
    return sock


def is_free(port: int) -> bool:
    try:
        bind(port).close()
    except OSError:
        return False
    return True


def listen(candidates: Iterable[int], address: str = "") -> socket.socket:
    """Listen on the first of these ports that is free."""
    problems = []
    for port in candidates:
        try:
            sock = bind(port, address)
            sock.listen(socket.SOMAXCONN)
        except OSError as error:
            problems.append((port, error))
        else:
            return sock
    port, first = problems[0]
    raise RaybootdError(
        taken(port) if first.errno == errno.EADDRINUSE else f"cannot listen on port {port}: {first.strerror}"
    )


def taken(port: int) -> str:
    """`port 8265 is held by nginx (pid 4711)`."""
    import psutil

    holder = "another user's process"
    for connection in psutil.net_connections("tcp"):
        if connection.laddr and connection.laddr.port == port and connection.pid:
            with contextlib.suppress(psutil.Error):
                holder = f"{psutil.Process(connection.pid).name()} (pid {connection.pid})"
    return f"port {port} on {socket.gethostname()} is held by {holder}; stop it, or give another port"


class Claims:
    """Ray binds its ports seconds after they are chosen, so nodes on one host claim them first.

    A claim is an abstract Unix socket: seen by every user of the network namespace, and gone with its holder.
    """

    def __init__(self) -> None:
        self._held: dict[str, socket.socket] = {}

    @property
    def names(self) -> list[str]:
        return list(self._held)

    def hold(self, name: str) -> bool:
        if name in self._held:
            return False
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.bind(f"\0raybootd/{name}")
        except OSError:
            sock.close()
            return False
        self._held[name] = sock
        return True

    def release(self, names: Iterable[str] | None = None) -> None:
        for name in self.names if names is None else names:
            self._held.pop(name).close()

    def port(self, port: int) -> bool:
        return port not in ephemeral() and is_free(port) and self.hold(f"port/{port}")

    def block(self, units: int, reserved: set[int]) -> range:
        """Those that are `left_to_ray` are free, and the first twenty are among them.

        They are ephemeral ones only where the kernel leaves no others.
        """
        avoid = ephemeral()
        for base in sorted(_BASES, key=lambda base: base in avoid or base + units * UNIT - 1 in avoid):
            block = range(base + _COUNTED_UP, base + units * UNIT)
            held = [name for start in range(base, block.stop, UNIT) if self.hold(name := f"block/{start}")]
            if len(held) == units and block[-1] < 65536 and reserved.isdisjoint(block):
                usable = left_to_ray(block)
                if usable[:_COUNTED_UP] == list(block[:_COUNTED_UP]) and all(map(is_free, usable)):
                    return block
            self.release(held)
        raise RaybootdError(f"{socket.gethostname()} has no {units * UNIT} free ports in a row for Ray")
