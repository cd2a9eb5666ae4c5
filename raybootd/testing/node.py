"""One node of a test cluster, and the faults that a test can do to it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from raybootd.errors import RaybootdError
from raybootd.keeper import tree
from raybootd.rayctl import handoff, logs


class Node:
    """A process is named as in Ray: `raylet`, `gcs_server`, `log_monitor`, `dashboard` or `monitor`.

    The node's agent is real, so it starts again what a test kills. `Cluster.remove_node` ends it for good.
    """

    def __init__(self, rank: int, args: list[str], env: dict[str, str], state: Path) -> None:
        self.rank = rank
        self._state = state
        self._log = state / "output"
        self._seen: dict[int, str] = {}
        self._node_id = ""
        state.mkdir()
        python = [sys.executable, "-P", "-m"]
        argv = [
            *python,
            "raybootd.testing.warden",
            str(os.getpid()),
            str(state.parent),
            *python,
            "raybootd",
            "serve",
            f"--state-dir={state}",
            *args,
        ]
        with self._log.open("wb") as log:
            self._warden = subprocess.Popen(
                argv, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    def __repr__(self) -> str:
        return f"<raybootd test node {self.rank}>"

    def _progress(self) -> handoff.Progress:
        found = (handoff.read_progress(folder) for folder in self._state.glob("*/*/*/ray"))
        progress = next(found, None) or handoff.Progress()
        self._seen |= {pid: name for name, pid in progress.pids.items()}
        self._node_id = progress.node_id or self._node_id
        return progress

    @property
    def node_id(self) -> str:
        """Its id in Ray, which is a new one after each restart of its raylet."""
        self._progress()
        return self._node_id

    unique_id = node_id

    def live_processes(self) -> list[tuple[str, int]]:
        """The name and pid of each of Ray's processes that runs now."""
        return [(name, pid) for name, pid in self._progress().pids.items() if _lives(pid)]

    def dead_processes(self) -> list[tuple[str, int]]:
        """The name and pid of each that was seen running, and has ended."""
        self._progress()
        return [(name, pid) for pid, name in self._seen.items() if not _lives(pid)]

    def any_processes_alive(self) -> bool:
        return bool(self.live_processes())

    def kill(self, process: str = "raylet") -> None:
        """Returns once it is dead."""
        pid = self._signal(process, signal.SIGKILL)
        while _lives(pid):
            os.sched_yield()

    def freeze(self, process: str = "raylet") -> None:
        """After a minute the agent takes it for hung, and replaces it."""
        self._signal(process, signal.SIGSTOP)

    def thaw(self, process: str = "raylet") -> None:
        self._signal(process, signal.SIGCONT)

    def kill_raylet(self) -> None:
        self.kill("raylet")

    def kill_gcs_server(self) -> None:
        self.kill("gcs_server")

    def kill_log_monitor(self) -> None:
        self.kill("log_monitor")

    def _signal(self, process: str, number: int) -> int:
        live = dict(self.live_processes())
        if process not in live:
            raise ValueError(f"{self!r} runs no {process!r}; it runs {', '.join(live) or 'nothing'}")
        os.kill(live[process], number)
        return live[process]

    def _check(self) -> None:
        if self._warden.poll() is not None:
            raise RaybootdError(f"{self!r} has exited: {(logs.tail(self._log) or ('',))[-1]}")

    def _is_up(self) -> bool:
        """Its present raylet is registered, and none of the processes that it needs has died."""
        progress = self._progress()
        vital = [exit for exit in progress.exits if not exit.restarted]
        return bool(progress.node_id) and not vital and all(map(_lives, progress.pids.values()))

    def _end(self, graceful: bool) -> None:
        self._progress()
        self._warden.send_signal(signal.SIGUSR1 if graceful else signal.SIGTERM)


def _lives(pid: int) -> bool:
    process = tree.read(pid)
    return process is not None and process.state != "Z"
