"""The kernel's counters for a process or a thread, which cost next to nothing to read."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from raybootd.host.health import rdma
from raybootd.host.health.subject import read

_TICKS, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")


class Counters(NamedTuple):
    cpu_seconds: float = 0.0
    resident_bytes: int = 0
    # Read and written, on files and pipes.
    io_bytes: int = 0
    # How often the thread, or the process's first thread, has gone to sleep.
    sleeps: int = 0


def of(pid: int, thread: int | None = None) -> Counters:
    folder = Path(f"/proc/{pid}" if thread is None else f"/proc/{pid}/task/{thread}")
    counters = Counters()
    with contextlib.suppress(OSError, IndexError):
        stat = (folder / "stat").read_bytes().rpartition(b")")[2].split()
        sleeps = re.findall(rb"\nvoluntary_ctxt_switches:\s*(\d+)", (folder / "status").read_bytes())
        counters = Counters(
            (int(stat[11]) + int(stat[12])) / _TICKS, int(stat[21]) * _PAGE, 0, int(sleeps[0])
        )
        io = re.findall(rb"[rw]char: (\d+)", (folder / "io").read_bytes())
        counters = counters._replace(io_bytes=sum(map(int, io)))
    return counters


def rdma_bytes() -> int:
    words = (read(port / "counters" / "port_xmit_data") for port in rdma.ports(Path("/sys")))
    return 4 * sum(int(count) for count in words if count.isdigit())


def uses_a_gpu(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(re.search(rb"libcuda\.so|libamdhip64", Path(f"/proc/{pid}/maps").read_bytes()))
    return False
