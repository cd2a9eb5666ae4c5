"""What a process has from its parent, apart from its variables: comparing that, and taking it over."""

import ctypes
import fcntl
import os
import resource
import signal
import socket
from pathlib import Path

from raybootd.keeper import tree

_LIMITS = {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
_IDENTITY = ("Umask", "Uid", "Gid", "Groups", "CapEff", "NoNewPrivs", "Cpus_allowed", "Mems_allowed")
# Fields of /proc/PID/stat, counted from the one after the name.
_ARG_START, _ARG_END = 45, 46


def _status(pid: int) -> dict[str, str]:
    return dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())


def _fixed(pid: int) -> dict[str, object]:
    status = _status(pid)
    return {name: status.get(name) for name in _IDENTITY} | {
        "cgroup": Path(f"/proc/{pid}/cgroup").read_text(),
        "mount namespace": Path(f"/proc/{pid}/ns/mnt").readlink(),
        "priority": os.getpriority(os.PRIO_PROCESS, pid),
    }


def difference(pid: int) -> str:
    """What that process has, and this one cannot take on."""
    own, theirs = _fixed(os.getpid()), _fixed(pid)
    return next((f"its {name} differs from the twin's" for name in own if own[name] != theirs[name]), "")


def be_first_to_go() -> None:
    """When the kernel runs out of memory."""
    Path("/proc/self/oom_score_adj").write_text("1000")


def take_on_limits(pid: int) -> None:
    os.chdir(f"/proc/{pid}/cwd")
    for limit in _LIMITS:
        resource.setrlimit(limit, resource.prlimit(pid, limit))
    Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{pid}/oom_score_adj").read_text())


def take_on_signals(pid: int) -> None:
    """Those that it blocks or ignores."""
    status = _status(pid)
    blocked, ignored = (
        {number for number in signal.valid_signals() if int(status[name], 16) >> (number - 1) & 1}
        for name in ("SigBlk", "SigIgn")
    )
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)


def show_owner(owner: str) -> None:
    """The keeper reads this variable from /proc, which shows the memory that the process started with."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    room = len(os.environb[tree.OWNER.encode()])
    ctypes.memmove(getenv(tree.OWNER.encode()), os.fsencode(owner).ljust(room, b"\0"), room)


def show_arguments(argv: list[str]) -> None:
    """For `ps`, and for Ray, which names a job by them. The twin was started with words of the same length."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = int(fields[_ARG_START]), int(fields[_ARG_END])
    ctypes.memmove(start, b"\0".join(map(os.fsencode, argv)).ljust(end - start, b"\0"), end - start - 1)


def end_with(link: socket.socket) -> None:
    """Have the kernel kill this process group when the other end closes. That takes no thread."""
    fcntl.fcntl(link, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(link, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(link, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        link.recv(1)
    except BlockingIOError:
        link.detach()
    else:
        os._exit(1)  # it had closed already
