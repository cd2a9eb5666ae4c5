"""InfiniBand, RoCE and EFA ports. One that was never active is uncabled or for management, and is not judged."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from raybootd.core.protocol.findings import HealthFinding
from raybootd.host.health import rdma_use
from raybootd.host.health.subject import Subject, read

MOST_FLAPS = 3
FLAP_WINDOW = 3600.0
# A link that has flapped so often is trusted again once it has stayed up for this long.
STEADY = 600.0


@dataclass
class _History:
    # The kernel's counts, which matter only by their rise: of times that the link went down, and of EFA's
    # peers that did not answer.
    downs: int | None = None
    silent_peers: int | None = None
    is_down: bool = False
    efa_has_answered: bool = False
    flaps: list[float] = field(default_factory=list)


def ports(sysfs: Path) -> list[Path]:
    return sorted(sysfs.glob("class/infiniband/*/ports/*"))


def is_active(port: Path) -> bool | None:
    """None if the port will not tell."""
    if not (state := read(port / "state")):
        return False if not port.exists() else None
    return state.endswith("ACTIVE") and read(port / "phys_state") in ("", "5: LinkUp")


def bytes_sent(port: Path) -> int:
    """InfiniBand counts in words of four bytes. EFA has no `counters`."""
    return 4 * (_count(port / "counters/port_xmit_data") or 0) or _count(port / "hw_counters/tx_bytes") or 0


def summary(sysfs: Path, environ: Mapping[str, str] = os.environ) -> str:
    """For comparing hosts: `8 at 400 Gb/sec`. Empty on a host without such ports."""
    every_port = ports(sysfs)
    active = [port for port in every_port if is_active(port)]
    unused = rdma_use.unused(every_port, active, rdma_use.nccl_settings(environ))
    rates = Counter(read(port / "rate").partition(" (")[0] for port in active if port not in unused)
    if not rates and unused != set(every_port):
        return "0"
    return ", ".join(f"{count} at {rate}" for rate, count in sorted(rates.items()))


class Ports:
    def __init__(self, subject: Subject) -> None:
        self._sysfs, self._seen = subject.sysfs, subject.seen_working
        self._nccl = rdma_use.nccl_settings(subject.environ)
        self._were_active = {port: _History() for port in map(Path, sorted(self._seen.of("rdma")))}

    def look(self) -> list[HealthFinding]:
        active = [port for port in ports(self._sysfs) if is_active(port)]
        for port in active:
            self._were_active.setdefault(port, _History())
        for port in rdma_use.unused(list(self._were_active), active, self._nccl):
            del self._were_active[port]
        self._seen.keep("rdma", map(str, self._were_active))
        return [finding for port, history in self._were_active.items() for finding in _judge(port, history)]


def _count(file: Path) -> int | None:
    return int(text) if (text := read(file)).isdigit() else None


def _judge(port: Path, history: _History) -> Iterator[HealthFinding]:
    """A port must be down in two looks in a row. One that is back has still killed the collective."""
    name, active = f"port {port.name} of {port.parents[1].name}", is_active(port)
    if active is None:
        yield HealthFinding("warning", f"{name} does not tell its state", unknown=True)
        return
    was_down, history.is_down = history.is_down, not active
    if not active:
        yield (
            HealthFinding("fault", f"{name} is down")
            if was_down
            else HealthFinding("contained", f"{name} went down")
        )
        return
    if rdma_use.is_efa(port):
        yield from _judge_efa(port, name, history)
    before, history.downs = history.downs, _count(port / "counters/link_downed")
    rise = (history.downs or 0) - before if before is not None else 0
    now = time.monotonic()
    if was_down or rise > 0:
        recent = [at for at in history.flaps if now - at < FLAP_WINDOW]
        history.flaps = (recent + [now] * min(max(1, rise), MOST_FLAPS))[-MOST_FLAPS:]
    if len(history.flaps) == MOST_FLAPS and now - history.flaps[-1] < STEADY:
        yield HealthFinding("fault", f"{name} went down {MOST_FLAPS} times within an hour")
    elif rise > 0 and not was_down:
        yield HealthFinding("contained", f"{name} went down, and is back")


def _judge_efa(port: Path, name: str, history: _History) -> Iterator[HealthFinding]:
    """Its driver calls it active whatever happens. But the counters are fetched from the device itself."""
    if _count(port / "hw_counters/tx_bytes") is not None:
        history.efa_has_answered = True
    elif history.efa_has_answered:
        yield HealthFinding("fault", f"{name} does not answer")
    before, history.silent_peers = (
        history.silent_peers,
        _count(port / "hw_counters/unresponsive_remote_events"),
    )
    if before is not None and (history.silent_peers or 0) > before:
        # The other end may as well be at fault, or merely have exited.
        yield HealthFinding("warning", f"{name} has had no answer from a peer", once=True)


def make(subject: Subject) -> Ports | None:
    return Ports(subject) if ports(subject.sysfs) or subject.seen_working.of("rdma") else None
