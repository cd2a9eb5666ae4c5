"""In each of Ray's workers, before its first line: give way to a twin, or else tell the agent what it imports.

`raybootd.pth` calls `start`. Whatever fails here, the worker goes on cold.
"""

import contextlib
import os
import socket
import sys
from types import FrameType
from typing import Any

from raybootd.keeper import wire
from raybootd.warm import variables
from raybootd.warm.library import found_after, is_installed, is_standard, surroundings

# The agent asks GCS before it answers, and a twin looks at every file that it has loaded.
AGENT_LIMIT = 2.0
TWIN_LIMIT = 10.0
MOST_IMPORTS = 300


def start() -> None:
    # In a virtual environment, Python reads each .pth file twice.
    if any(isinstance(finder, _Reporter) for finder in sys.meta_path):
        return
    this = {"argv": sys.orig_argv, "env": dict(os.environ)}
    with contextlib.suppress(OSError), wire.connect(os.environ[variables.AGENT], AGENT_LIMIT) as agent:
        wire.send(agent, {"start": this})
        if offer := wire.receive(agent)[0]:
            with wire.connect(offer["twin"], TWIN_LIMIT) as twin:
                _hand_over(twin, this | offer["start"])
    report_imports()


def _hand_over(twin: socket.socket, this: dict[str, Any]) -> None:
    """This process stays as the raylet's child, as small as it can be. Each of the two ends with the other."""
    wire.send(twin, this, wire.STDIO)
    if wire.receive(twin)[0]:
        return
    wire.send(twin, "confirmed")
    twin.settimeout(None)
    os.dup2(twin.fileno(), 0)
    with contextlib.suppress(OSError):
        os.execvp("cat", ["cat"])
    os.read(0, 1)
    os._exit(0)


def read_rays_settings_again() -> None:
    """Ray's library has read RAY_JOB_ID and RAY_RAYLET_PID as it was loaded."""
    if library := sys.modules.get("ray._raylet"):
        library.Config.initialize("")


def report_imports() -> None:
    sys.meta_path.insert(0, _Reporter())


class _Reporter:
    """A finder that finds nothing. It reports each library that is imported by anything but another library."""

    def __init__(self) -> None:
        self._agent, self._pid = os.environ[variables.AGENT], os.getpid()
        self._env, self._path = surroundings(), set(sys.path)
        self._reported: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if is_standard(name) or name in self._reported or len(self._reported) > MOST_IMPORTS:
            return
        if os.getpid() != self._pid or not _is_outermost_import(sys._getframe(1)):
            return
        self._reported.add(name)
        now = surroundings()
        seen = {
            "module": name,
            "changed": sorted(variables.differing(self._env, now)),
            "working_folder": now.get(variables.FOLDER),
            "threads": os.environ.get(variables.THREADS),
            "folders": [
                folder for folder in sys.path if isinstance(folder, str) and folder not in self._path
            ],
        }
        with contextlib.suppress(Exception):  # the import itself will say what is wrong
            spec = found_after(self, name, path, target)
            if spec and is_installed(spec.origin or next(iter(spec.submodule_search_locations or ()), "")):
                with wire.connect(self._agent, 0) as agent:
                    wire.send(agent, {"imported": seen})


def _is_outermost_import(frame: FrameType | None) -> bool:
    """`importlib.util.find_spec` only asks whether a library is there."""
    importing = False
    while frame:
        code = frame.f_code
        if code.co_name == "find_spec" and frame.f_globals.get("__name__") == "importlib.util":
            return False
        importing = importing or code.co_name == "_find_and_load"
        is_library = code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"
        if is_library and is_installed(code.co_filename):
            return False
        frame = frame.f_back
    return importing
