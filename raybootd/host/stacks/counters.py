"""The kernel's counters for a process or a thread, which cost next to nothing to read."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

import psutil

from raybootd.host.health import rdma

_TICKS = os.sysconf("SC_CLK_TCK")


class Counters(NamedTuple):
    cpu_seconds: float = 0.0
    # Of a process only.
    resident_bytes: int = 0
    # Read and written, on files and pipes.
    io_bytes: int = 0
    # How often the thread, or the process's first thread, has gone to sleep.
    sleeps: int = 0


def of(pid: int, thread: int | None = None) -> Counters:
    return _of_process(pid) if thread is None else _of_thread(Path(f"/proc/{pid}/task/{thread}"))


def _of_process(pid: int) -> Counters:
    counters = Counters()
    with contextlib.suppress(psutil.Error, OSError), (process := psutil.Process(pid)).oneshot():
        cpu, sleeps = process.cpu_times(), process.num_ctx_switches().voluntary
        counters = Counters(cpu.user + cpu.system, process.memory_info().rss, 0, sleeps)
        if hasattr(process, "io_counters"):  # a kernel may be built without them
            io = process.io_counters()
            counters = counters._replace(io_bytes=io.read_chars + io.write_chars)
    return counters


def _of_thread(folder: Path) -> Counters:
    """psutil has neither a thread's sleeps nor its bytes, and its CPU time only by reading every thread."""
    counters = Counters()
    with contextlib.suppress(OSError, IndexError):
        stat = (folder / "stat").read_bytes().rpartition(b")")[2].split()
        sleeps = re.findall(rb"\nvoluntary_ctxt_switches:\s*(\d+)", (folder / "status").read_bytes())
        counters = Counters((int(stat[11]) + int(stat[12])) / _TICKS, sleeps=int(sleeps[0]))
        io = re.findall(rb"[rw]char: (\d+)", (folder / "io").read_bytes())
        counters = counters._replace(io_bytes=sum(map(int, io)))
    return counters


def rdma_bytes() -> int:
    return sum(map(rdma.bytes_sent, rdma.ports(Path("/sys"))))


def uses_a_gpu(pid: int) -> bool:
    """psutil would read `smaps`, for which the kernel walks all of the process's pages."""
    with contextlib.suppress(OSError):
        return bool(re.search(rb"libcuda\.so|libamdhip64", Path(f"/proc/{pid}/maps").read_bytes()))
    return False
