"""Ending a process's calls to a host that is gone, so that Ray runs their tasks again.

Marking a node dead does not end an open call to a worker there: gRPC waits for its own keepalive, for six
minutes. A shorter keepalive would also end calls to workers that are only slow, stopped or briefly cut off.
So each driver and worker closes its own connections, and only once GCS has marked their node dead.

`raybootd.pth` calls `install` in every Python process that has the variable. Nothing runs until it joins Ray.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from typing import Any

from raybootd.rayctl.work import names, patches

VARIABLES = {"RAYBOOTD_ENDS_DEAD_CALLS": "1"}
# In the folder of Ray's session, where the agent writes the id and the address of each dead node on a line.
FILE = "raybootd-dead-nodes"
PERIOD = 0.5
# For this long after a loss, Ray's new attempts to reach the host are ended too. Each would take 20 s.
AFTERMATH = 20.0


def install() -> None:
    def watch_once_connected(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def connect(node: Any, *arguments: Any, **options: Any) -> Any:
            _watch(os.getpid()).turn_to(f"{node.get_session_dir_path()}/{FILE}")
            return original(node, *arguments, **options)

        return connect

    patches.on_import(names.CONNECT, watch_once_connected, "a task on a lost host may wait for six minutes")


@functools.cache
def _watch(pid: int) -> "Watch":
    """One for each process, however often it joins Ray. A forked child has its parent's memory, but not its thread."""
    import threading

    watch = Watch()
    threading.Thread(target=watch.run, name="raybootd-dead-calls", daemon=True).start()
    return watch


class Watch:
    def __init__(self) -> None:
        self._file, self._version = "", (0, 0)
        self._known: set[str] = set()
        # By address: the end of its aftermath.
        self._lost: dict[str, float] = {}

    def turn_to(self, file: str) -> None:
        """What it already says is from before this process had any call."""
        with contextlib.suppress(OSError):
            self._known |= _lines(file)
        self._file = file

    def run(self) -> None:
        while True:
            time.sleep(PERIOD)
            self.look()

    def look(self) -> None:
        try:
            status = os.stat(self._file)  # noqa: PTH116
            version = status.st_ino, status.st_mtime_ns
            new = _lines(self._file) - self._known if version != self._version else set()
            self._lost = {address: end for address, end in self._lost.items() if end > time.monotonic()}
            if new or self._lost:
                from raybootd.rayctl.work import sockets

                addresses = {line.split()[-1] for line in new}
                self._lost |= dict.fromkeys(addresses, time.monotonic() + AFTERMATH)
                sockets.close_silent(established=addresses, connecting=self._lost)
            self._known |= new
            self._version = version
        except OSError:
            pass  # no node has died yet, or this process is out of descriptors and must try again


def _lines(file: str) -> set[str]:
    with open(file) as stream:  # noqa: PTH123
        return set(stream.read().splitlines())
