"""An elastic group of commands: the minimum is reserved together, and more start as resources appear."""

import contextlib
import os
import re
import select
import signal
import socket
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raybootd.core.units import shell_code, show_duration, show_exit
from raybootd.errors import RaybootdError
from raybootd.jobs.replicas import Replica
from raybootd.keeper import tree

POLL = 0.5
STOP_GRACE = 5.0
_TORCHRUN = re.compile(rb"(^|[/\0])(torchrun|torch\.distributed\.run)\0")


class Runner:
    """The actor that runs one replica's command."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        tree.become_subreaper()

    def locate(self) -> tuple[str, int]:
        """This node's address, and a port that is free on it."""
        with socket.create_server(("", 0)) as sock:
            return ray.util.get_node_ip_address(), sock.getsockname()[1]

    def start(self, command: list[str], env: dict[str, str]) -> tuple[bytes, int | None]:
        try:
            self._process = subprocess.Popen(
                command,
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                preexec_fn=lambda: tree.signal_on_parent_death(signal.SIGTERM),
            )
        except OSError as error:
            return f"cannot run {command[0]!r}: {error.strerror}\n".encode(), 127
        return b"", None

    def read(self) -> tuple[bytes, int | None]:
        """New output; once there is no more, the exit status."""
        assert self._process and self._process.stdout
        status, pipe = self._process.poll(), self._process.stdout.fileno()
        output = (
            os.read(pipe, 1 << 20) if select.select([pipe], [], [], POLL if status is None else 0)[0] else b""
        )
        if not output and status is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(POLL)
        return output, None if output else status

    def runs_torchrun(self) -> bool:
        processes = tree.everyone()
        family = tree.with_descendants((p for p in processes if p.parent == os.getpid()), processes)
        return any(_TORCHRUN.search(tree.command_line(process)) for process in family)

    def stop(self) -> None:
        if self._process:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_GRACE)
        processes = tree.everyone()
        tree.kill(tree.with_descendants((p for p in processes if p.parent == os.getpid()), processes))


@dataclass
class _Seat:
    index: int
    replica: Replica
    actor: Any = None
    # The call under way.
    call: Any = None
    located: bool = False
    started: bool = False
    unfinished_line: bytes = b""


class Gang:
    def __init__(self, replicas: list[Replica], timeout: float) -> None:
        self._replicas, self._timeout = replicas, timeout
        self._minimum = replicas[0].min_replicas or len(replicas)
        self._seats = {index: _Seat(index, replica) for index, replica in enumerate(replicas)}
        self._master: tuple[str, int] | None = None
        self._finishing = False

    def run(self) -> int:
        ray.init(logging_level="ERROR", log_to_driver=False)
        # One reservation, so that two gangs cannot each hold half of what they need.
        self._group = ray.util.placement_group(
            [r.bundle for r in self._replicas[: self._minimum]], strategy="SPREAD"
        )
        try:
            self._await_reservation()
            for seat in self._seats.values():
                self._hire(seat)
            while self._seats:
                calls = {seat.call: seat for seat in self._seats.values() if seat.call}
                for call in ray.wait(list(calls), timeout=POLL)[0]:
                    if code := self._answered(calls[call]):
                        return code
                self._start_located()
            return 0
        finally:
            self._dismiss(list(self._seats.values()))
            ray.util.remove_placement_group(self._group)
            ray.shutdown()

    def _await_reservation(self) -> None:
        if ray.wait([self._group.ready()], timeout=self._timeout)[0]:
            return
        asked: Counter[str] = Counter()
        for replica in self._replicas[: self._minimum]:
            asked.update(replica.bundle)
        free = ray.available_resources()
        needs, has = (
            ", ".join(f"{amounts.get(key, 0):g} {key}" for key in asked) for amounts in (asked, free)
        )
        raise RaybootdError(
            f"could not reserve {self._minimum} replicas in {show_duration(self._timeout)}: "
            f"they ask for {needs}, and {has} are free"
        )

    def _hire(self, seat: _Seat) -> None:
        reserved = (
            PlacementGroupSchedulingStrategy(self._group, seat.index)
            if seat.index < self._minimum
            else "SPREAD"
        )
        options = {"num_cpus": seat.replica.bundle["CPU"], "num_gpus": seat.replica.num_gpus}
        seat.actor = ray.remote(Runner).options(scheduling_strategy=reserved, **options).remote()
        seat.call, seat.located, seat.started = seat.actor.locate.remote(), False, False

    def _answered(self, seat: _Seat) -> int:
        """The gang's exit code, if this replica has failed."""
        try:
            answer = ray.get(seat.call)
        except ray.exceptions.RayActorError:
            self._replace(seat)
            return 0
        seat.call = None
        if not seat.located:
            seat.located = True
            if seat.index == 0:
                self._master = answer
            return 0
        output, status = answer
        *lines, seat.unfinished_line = (seat.unfinished_line + output).split(b"\n")
        for line in lines + [seat.unfinished_line] * bool(status is not None and seat.unfinished_line):
            sys.stdout.buffer.write(f"{seat.replica.name}: ".encode() + line + b"\n")
        sys.stdout.buffer.flush()
        if status is None:
            seat.call = seat.actor.read.remote()
        elif status:
            _say(f"{seat.replica.name}: the command {show_exit(status)}")
        else:
            self._finishing = True
            over = [other for other in self._seats.values() if other is seat or self._is_surplus(other)]
            self._dismiss([self._seats.pop(other.index) for other in over])
        return shell_code(status or 0)

    def _is_surplus(self, seat: _Seat) -> bool:
        return self._finishing and not seat.started and seat.index >= self._minimum

    def _replace(self, seat: _Seat) -> None:
        """Replica 0 is where the others meet, so they start again with it.

        Under torchrun they do so with any replica: it would start all workers anew itself, but only after
        they have waited for the lost one, and only if its --max-restarts allows.
        """
        _say(f"{seat.replica.name}: its node has died; starting it again")
        together = seat.index == 0 or (seat.started and self._meets_through_torchrun())
        again = [other for other in self._seats.values() if other is seat or (together and other.started)]
        if together:
            self._master = None
        self._dismiss([other for other in again if other is not seat])
        for other in again:
            other.started = False
            if self._is_surplus(other):
                del self._seats[other.index]
            else:
                self._hire(other)

    def _meets_through_torchrun(self) -> bool:
        first = self._seats.get(0)
        with contextlib.suppress(ray.exceptions.RayActorError):
            return bool(first and first.started and ray.get(first.actor.runs_torchrun.remote()))
        return False

    def _start_located(self) -> None:
        for seat in self._seats.values():
            if self._master and seat.located and not seat.started:
                host, port = self._master
                told = {
                    "TORCHX_RANK0_HOST": host,
                    "MASTER_ADDR": host,
                    "MASTER_PORT": str(port),
                    "RAYBOOTD_REPLICA": str(seat.index),
                    # Or torchrun's workers read the addresses of the last round from the store, and hang.
                    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
                }
                seat.call, seat.started = (
                    seat.actor.start.remote(seat.replica.command, told | seat.replica.env),
                    True,
                )

    def _dismiss(self, seats: list[_Seat]) -> None:
        if stopping := [seat.actor.stop.remote() for seat in seats if seat.started]:
            ray.wait(stopping, num_returns=len(stopping), timeout=2 * STOP_GRACE)
        for seat in seats:
            if seat.actor:
                ray.kill(seat.actor)


def _say(text: str) -> None:
    print(f"raybootd: {text}", file=sys.stderr, flush=True)
