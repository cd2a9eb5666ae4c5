"""Comparing the job's processes on this host with the last look. Any doubt counts as movement."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from raybootd.core.protocol.stacks import Group, NodeStacks, Stack, merge
from raybootd.host.stacks import counters, loops, threads
from raybootd.host.stacks.counters import Counters
from raybootd.host.stacks.processes import JobProcess
from raybootd.host.stacks.threads import Thread, Unreadable

# An older look says only that something has moved at some time since.
FRESH_FOR = 35.0
# Ray's own threads stay well below these in a worker that waits.
IO_A_SECOND = 50_000
GROWTH_A_SECOND = 500_000
CPU_SHARE = 0.1
# For a program that is not Python, and so has no threads of Ray's.
PROGRAM_CPU_SHARE = 0.02
RDMA_A_SECOND = 1_000_000
# A thread that uses this share of a core without the GIL, and seldom sleeps, is in one long call that computes.
COMPUTING_SHARE = 0.25
SLEEPS_A_SECOND = 100
READERS = min(16, len(os.sched_getaffinity(0)) * 2)

Reading = list[Thread] | Unreadable


class Mark(NamedTuple):
    """One thread, as it was last seen."""

    digest: int
    # The innermost lines on which it has been seen with this digest. A loop that waits soon runs out of new ones.
    lines: frozenset[int]
    counters: Counters
    owns_gil: bool


def stacks(node: str, processes: list[JobProcess]) -> NodeStacks:
    return NodeStacks(_groups(node, _read_all(processes)))


class Watch:
    def __init__(self) -> None:
        self._looked_at = float("-inf")
        self._counters: dict[int, Counters] = {}
        self._rdma = 0
        # By pid: when its threads were last read, and what was seen of each.
        self._marks: dict[int, tuple[float, dict[int, Mark]]] = {}
        self._last_mover = 0

    def look(self, node: str, processes: list[JobProcess]) -> NodeStacks:
        """Stacks are read only if the counters are flat, and first those of the process that moved last."""
        now, before, rdma_before = time.monotonic(), self._counters, self._rdma
        seconds, self._looked_at = now - self._looked_at, now
        self._counters, self._rdma = {p.pid: counters.of(p.pid) for p in processes}, counters.rdma_bytes()
        self._marks = {pid: marks for pid, marks in self._marks.items() if pid in self._counters}
        fresh = seconds < FRESH_FOR
        if fresh and (
            before.keys() != self._counters.keys()
            or self._rdma - rdma_before > RDMA_A_SECOND * seconds
            or any(_works(p, before[p.pid], self._counters[p.pid], seconds) for p in processes)
        ):
            return NodeStacks(moved=True)
        readings: dict[JobProcess, Reading] = {}
        unsure = not fresh
        for first in (True, False):
            batch = _read_all([p for p in processes if (p.pid == self._last_mover) == first])
            movers = []
            for process, reading in batch.items():
                counted = (before[process.pid], self._counters[process.pid]) if fresh else None
                moved = self._compare(process, reading, counted, seconds)
                unsure |= moved is None
                movers += [process.pid] if moved else []
            if movers:
                self._last_mover = movers[0]
                return NodeStacks(moved=True)
            readings |= batch
        return NodeStacks(_groups(node, readings), unsure=unsure)

    def _compare(
        self, process: JobProcess, reading: Reading, counted: tuple[Counters, Counters] | None, seconds: float
    ) -> bool | None:
        """Whether it has moved; None if that cannot be told. `counted` is from the last look and this one."""
        now, busy = self._looked_at, counted is not None and _cpu_share(*counted, seconds) > CPU_SHARE
        if process.stopped:
            return False
        if isinstance(reading, Unreadable):
            # If its main thread has not even woken, there is nothing that its stack could add.
            return busy or (False if counted and counted[0].sleeps == counted[1].sleeps else None)
        read_at, before = self._marks.get(process.pid, (float("-inf"), {}))
        marks, moved = {}, before.keys() != {thread.id for thread in reading}
        for thread in reading:
            last, line = before.get(thread.id), thread.frames[0].line
            same = last is not None and last.digest == thread.digest
            lines = last.lines if last and same else frozenset()
            marks[thread.id] = mark = Mark(
                thread.digest, lines | {line}, counters.of(process.pid, thread.id), thread.owns_gil
            )
            # A thread that runs Python all the while and changes no variable spins, whichever line it is caught on.
            spins = thread.in_collective or bool(last and last.owns_gil and thread.owns_gil)
            moved |= not (same and (line in lines or spins))
            moved |= bool(last and _runs_unseen(process.pid, thread, last, mark, now - read_at))
        self._marks[process.pid] = now, marks
        # With no thread in the user's code, it may run coroutines, or tasks that are too short to be caught.
        return (moved or (busy and not reading)) if now - read_at < FRESH_FOR else None


def _cpu_share(before: Counters, now: Counters, seconds: float) -> float:
    return (now.cpu_seconds - before.cpu_seconds) / seconds


def _works(process: JobProcess, before: Counters, now: Counters, seconds: float) -> bool:
    """It loads, saves or compiles; or it is a server, whose work is to wait."""
    # A helper that only ticks over, as a metrics logger does, must not hide a hang.
    computes = not process.is_python and _cpu_share(before, now, seconds) > PROGRAM_CPU_SHARE
    return (
        computes
        or now.io_bytes - before.io_bytes > IO_A_SECOND * seconds
        or abs(now.resident_bytes - before.resident_bytes) > GROWTH_A_SECOND * seconds
        or process.name.startswith("ServeReplica")
    )


def _runs_unseen(pid: int, thread: Thread, last: Mark, mark: Mark, seconds: float) -> bool:
    """It prints, reads or computes; or it runs, and keeps its count where py-spy cannot see."""
    before, now = last.counters, mark.counters
    if now.io_bytes > before.io_bytes:
        return True
    woke, ran = now.sleeps > before.sleeps, now.cpu_seconds > before.cpu_seconds
    if not (thread.working_frames and (woke or ran)):
        return False
    # A thread that waits for a GPU spins, without the GIL.
    ran = ran and (thread.owns_gil or not counters.uses_a_gpu(pid))
    in_one_call = (
        not (last.owns_gil or mark.owns_gil) and now.sleeps - before.sleeps < SLEEPS_A_SECOND * seconds
    )
    if ran and in_one_call and _cpu_share(before, now, seconds) > COMPUTING_SHARE:
        return True
    progress = loops.progress(thread.working_frames)
    return (progress == "hidden" and (woke or ran)) or (
        progress == "unknown" and woke and not thread.owns_gil
    )


def _read_all(processes: list[JobProcess]) -> dict[JobProcess, Reading]:
    def read(process: JobProcess) -> Reading:
        try:
            return threads.read(process.pid) if process.is_python else []
        except Unreadable as error:
            return error

    with ThreadPoolExecutor(READERS) as pool:
        return dict(zip(processes, pool.map(read, processes), strict=True))


def _groups(node: str, readings: dict[JobProcess, Reading]) -> tuple[Group, ...]:
    def stacks_of(process: JobProcess, reading: Reading) -> set[Stack]:
        kind, name = process.kind, process.name
        if process.stopped and (isinstance(reading, Unreadable) or not reading):
            return {Stack(kind, "stopped", name=name)}
        if isinstance(reading, Unreadable):
            return {Stack(kind, "unreadable", str(reading), name)}
        if not reading:
            return {Stack(kind, "idle", name=name)} if kind == "worker" else set()
        return {
            Stack(kind, "stopped" if process.stopped else "busy", t.where, name, t.in_collective, t.frames)
            for t in reading
        }

    return tuple(
        merge(
            Group(stack, 1, ((node, process.pid),), node)
            for process, reading in readings.items()
            for stack in stacks_of(process, reading)
        )
    )
