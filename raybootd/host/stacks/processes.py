"""Which processes on this host are the job's: the driver, Ray's workers, and what those have started."""

import contextlib
import os
from collections.abc import Mapping
from typing import NamedTuple

from raybootd.core.stacks import ProcessKind
from raybootd.keeper import tree

_NOT_AT_WORK = ("IDLE", "DashboardAgent", "RuntimeEnvAgent", "SPILL", "RESTORE", "DELETE")


class JobProcess(NamedTuple):
    pid: int
    kind: ProcessKind
    # Its actor class or task, or that of the worker that started it.
    name: str
    stopped: bool
    is_python: bool


def find(keeper: int, children: Mapping[str, int], raylet_below: str, command: str) -> list[JobProcess]:
    """`children` are the keeper's, and the last two arguments name two of them."""
    families = tree.families(keeper, children, "", set())
    found: dict[int, JobProcess] = {}
    for process in families.get(command, []):
        parent = found.get(process.parent)
        below_python = parent is not None and (parent.is_python or parent.kind == "subprocess")
        found[process.pid] = _describe(process, "subprocess" if below_python else "driver", "")
    raylets = set()
    for process in families.get(raylet_below, []):  # a parent comes before its children
        title = os.fsdecode(tree.command_line(process).partition(b"\0")[0])
        name = title.removeprefix("ray::").partition(".")[0].partition("(")[0].strip()
        if parent := found.get(process.parent):
            found[process.pid] = _describe(process, "subprocess", parent.name)
        elif title.endswith("/raylet"):
            raylets.add(process.pid)
        elif title.startswith("ray::") and not name.startswith(_NOT_AT_WORK):
            if process.parent in raylets:
                found[process.pid] = _describe(process, "worker", name)
        elif process.parent in raylets and not title.startswith("ray::") and "python" not in title:
            raylets.add(process.pid)  # a wrapper, such as `uv run`
    zombies = {process.pid for family in families.values() for process in family if process.state == "Z"}
    return [process for process in found.values() if process.pid not in zombies]


def _describe(process: tree.Process, kind: ProcessKind, name: str) -> JobProcess:
    program = "python"  # one that hides its program is then listed as unreadable
    with contextlib.suppress(OSError):
        program = os.readlink(f"/proc/{process.pid}/exe").rpartition("/")[2]  # noqa: PTH115
    return JobProcess(process.pid, kind, name, process.state == "T", program.startswith("python"))
