"""InfiniBand and RoCE ports. One that was never active is uncabled or for management, and is not judged."""

import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from raybootd.core.protocol.findings import HealthFinding
from raybootd.host.health.subject import Subject, read

MOST_FLAPS = 3
FLAP_WINDOW = 3600.0


@dataclass
class _History:
    # The kernel's count of times that the link went down, which matters only by its rise.
    downs: int | None
    is_down: bool = False
    flaps: list[float] = field(default_factory=list)


def ports(sysfs: Path) -> list[Path]:
    return sorted(sysfs.glob("class/infiniband/*/ports/*"))


def is_active(port: Path) -> bool | None:
    """None if the port will not tell."""
    if not (state := read(port / "state")):
        return False if not port.exists() else None
    # AWS's EFA always reads active. Its network device tells.
    efa = port.parents[1].name.startswith(("efa", "rdmap"))
    interfaces = [read(file) for file in port.parents[1].glob("device/net/*/operstate")] if efa else []
    return (
        state.endswith("ACTIVE")
        and read(port / "phys_state") in ("", "5: LinkUp")
        and "down" not in interfaces
    )


def summary(sysfs: Path) -> str:
    """For comparing hosts: `8 at 400 Gb/sec`. Empty on a host without such ports."""
    every_port = ports(sysfs)
    rates = Counter(read(port / "rate").partition(" (")[0] for port in every_port if is_active(port))
    if every_port and not rates:
        return "0"
    return ", ".join(f"{count} at {rate}" for rate, count in sorted(rates.items()))


class Ports:
    def __init__(self, subject: Subject) -> None:
        self._sysfs, self._seen = subject.sysfs, subject.seen_working
        self._were_active = {port: _History(None) for port in map(Path, sorted(self._seen.of("rdma")))}

    def look(self) -> list[HealthFinding]:
        for port in ports(self._sysfs):
            if port not in self._were_active and is_active(port):
                self._were_active[port] = _History(_downs(port))
        self._seen.add("rdma", map(str, self._were_active))
        return [finding for port, history in self._were_active.items() if (finding := _judge(port, history))]


def _downs(port: Path) -> int | None:
    text = read(port / "counters" / "link_downed")
    return int(text) if text.isdigit() else None


def _judge(port: Path, history: _History) -> HealthFinding | None:
    """A port must be down in two looks in a row. One that is back has still killed the collective."""
    name, active = f"port {port.name} of {port.parents[1].name}", is_active(port)
    if active is None:
        return None
    was_down, history.is_down = history.is_down, not active
    if not active:
        return (
            HealthFinding("fault", f"{name} is down")
            if was_down
            else HealthFinding("contained", f"{name} went down")
        )
    before, history.downs = history.downs, _downs(port)
    rise = (history.downs or 0) - before if before is not None else 0
    if not (was_down or rise > 0):
        return None
    now = time.monotonic()
    history.flaps = [at for at in history.flaps if now - at < FLAP_WINDOW] + [now] * max(1, rise)
    if len(history.flaps) >= MOST_FLAPS:
        history.flaps.clear()
        return HealthFinding("fault", f"{name} went down {MOST_FLAPS} times within an hour", once=True)
    return None if was_down else HealthFinding("contained", f"{name} went down, and is back")


def make(subject: Subject) -> Ports | None:
    return Ports(subject) if ports(subject.sysfs) or subject.seen_working.of("rdma") else None
