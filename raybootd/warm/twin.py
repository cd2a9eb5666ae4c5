"""A twin's life: it imports what the agent has ordered, waits, and takes the place of one process that starts.

It tells the agent `ready`, `unfit`, `refused` or `taken`, and it ends when the agent does.
"""

import builtins
import contextlib
import importlib
import os
import select
import signal
import socket
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NoReturn, NotRequired, TypedDict

from raybootd import memory_file
from raybootd.keeper import tree, wire
from raybootd.warm import hidden, loading, process, variables, worker
from raybootd.warm.library import Library, is_installed, stamp

# The variable with the descriptor of its link to the agent.
LINK = "RAYBOOTD_TWIN_FD"
HANDOVER_LIMIT = 10.0


class Import(TypedDict):
    module: str
    names: list[str]
    # What the job's processes had changed by the time of this import: variables, OMP_NUM_THREADS, and `sys.path`.
    changed: list[str]
    threads: str | None
    folders: list[str]
    # The folder of the order's run of Ray Train, if they had moved there.
    working_folder: str | None


class Order(TypedDict):
    # The name of the socket on which it is to wait.
    socket: str
    script: str
    imports: list[Import]
    # A worker's twin is asked by the process that Ray has started, and the driver's by the keeper.
    is_worker: bool
    run: str


class Start(TypedDict):
    argv: list[str]
    env: dict[str, str]
    # It is one of Ray's helpers, which run none of the user's code.
    is_helper: bool
    # The run of Ray Train that it is for, if that is known.
    run: NotRequired[str]


def wait_for_a_start() -> tuple[str, dict[str, Any]]:
    """Returns only when this process is to run a script: with its path, and the variables of its `__main__`."""
    if os.fork():
        os._exit(0)  # so that the keeper becomes its parent, and it outlives this agent once it is in use
    os.setsid()
    signal.signal(signal.SIGTTOU, signal.SIG_DFL)  # the keeper ignores it, but not for its commands
    process.be_first_to_go()
    with socket.socket(fileno=int(os.environ.pop(LINK))) as agent:
        agent.set_inheritable(False)
        order: Order = wire.receive(agent)[0]
        wire.send(agent, {"pid": os.getpid()})
        twin = _Twin(order, agent)
        twin.load()
        with wire.listen(order["socket"]) as listener:
            wire.send(agent, {"ready": True})
            caller, pid = twin.accept(listener)
        twin.take_over(caller, pid)
    return _as_main(order["script"])


class _Twin:
    def __init__(self, order: Order, agent: socket.socket) -> None:
        self._order, self._agent = order, agent
        self._env = dict(os.environ)
        self._libraries: list[Library] = []
        for fd in (1, 2):
            os.dup2(output := memory_file.create("output"), fd)
            os.close(output)
        self._python = loading.what_is_loaded()
        self._python.files[order["script"]] = stamp(order["script"])
        if not sys.flags.safe_path:
            sys.path.insert(0, os.path.dirname(os.path.realpath(order["script"])))
        sys.argv = [order["script"]]
        self._installed = {folder: _names_in(folder) for folder in sys.path if is_installed(folder)}

    def _end(self, **news: object) -> NoReturn:
        with contextlib.suppress(OSError):
            wire.send(self._agent, news)
        os._exit(0)

    def load(self) -> None:
        written: set[str] = set()
        for count, wanted in enumerate(self._order["imports"]):
            if select.select([self._agent], [], [], 0)[0]:
                os._exit(0)
            hidden.set_variable(variables.THREADS, wanted["threads"])
            if folder := wanted["working_folder"]:
                os.makedirs(folder, exist_ok=True)
                os.chdir(folder)
            try:
                library = loading.load(wanted["module"], wanted["names"])
            except loading.Unfit as unfit:
                self._end(unfit=str(unfit), fit=count)
            changed = set(wanted["changed"]) - written - {variables.THREADS}
            # What a later .pth file adds looks like the job's doing, but this process has it too.
            added = [folder for folder in wanted["folders"] if folder not in sys.path]
            if reason := library.reads_any(changed) or library.finds_other_modules([*added, *sys.path]):
                self._end(unfit=f"{reason}, and the job changes that first", fit=count)
            written.update(library.written)
            self._libraries.append(library)

    def accept(self, listener: socket.socket) -> tuple[socket.socket, int]:
        while self._agent not in select.select([self._agent, listener], [], [])[0]:
            caller = listener.accept()[0]
            with contextlib.suppress(PermissionError):
                return caller, wire.peer(caller)
            caller.close()
        os._exit(0)

    def take_over(self, caller: socket.socket, pid: int) -> None:
        caller.settimeout(HANDOVER_LIMIT)
        start: Start
        start, fds = wire.receive(caller)
        if not self._order["is_worker"]:
            # From here on this process is the command, warm or cold. A keeper that has stopped waiting never confirms.
            wire.send(caller, "")
            wire.receive(caller)
        for fd, target in zip(fds, wire.STDIO, strict=True):
            os.dup2(fd, target)
            os.close(fd)
        try:
            reason = self._become(start, pid)
        except Exception as error:  # noqa: BLE001  whatever fails here, the start must go on cold
            reason = f"the twin failed: {error!r}"
        with contextlib.suppress(OSError):
            wire.send(self._agent, {"refused": reason} if reason else {"taken": True})
        if self._order["is_worker"]:
            _settle_with_worker(caller, reason)
        elif reason:
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.execvpe(start["argv"][0], start["argv"], start["env"])
        caller.close()

    def _become(self, start: Start, pid: int) -> str:
        """Returns why it cannot."""
        process.show_owner(start["env"][tree.OWNER])
        process.take_on_limits(pid)
        importlib.invalidate_caches()
        if reason := process.difference(pid) or self._difference(start):
            return reason
        for name in variables.differing(os.environ, start["env"]):
            hidden.set_variable(name, start["env"].get(name))
        at = len(sys.orig_argv) - sys.orig_argv[::-1].index("-") - 1
        sys.orig_argv[:], sys.argv[:] = start["argv"], start["argv"][at:]
        if self._order["is_worker"]:
            process.take_on_signals(pid)
            worker.read_rays_settings_again()
        else:
            process.show_arguments(start["argv"])
        hidden.Hidden(self._libraries, None if start["is_helper"] else _complain)
        if self._order["is_worker"]:
            worker.report_imports()
        return ""

    def _difference(self, start: Start) -> str:
        if other := variables.overlay(self._env, start["env"]):
            return f"its {next(iter(other))} differs from the twin's"
        if any(_names_in(folder) != names for folder, names in self._installed.items()):
            return "a package has been installed or removed"
        changed = variables.differing(self._env, start["env"])
        home = self._python.env[variables.FOLDER]
        for library in (self._python, *self._libraries):
            if library.env[variables.FOLDER] == home:
                has_moved = os.getcwd() != home
            else:
                has_moved = not start["is_helper"] and start.get("run") != self._order["run"]
            read = library.reads_any(changed | {variables.FOLDER} if has_moved else changed)
            if reason := read or library.finds_other_modules(sys.path) or library.changed_file():
                return reason
        return ""


def _names_in(folder: str) -> set[str]:
    with contextlib.suppress(OSError):
        return set(os.listdir(folder)) - {"__pycache__"}
    return set()


def _settle_with_worker(caller: socket.socket, refusal: str) -> None:
    """It may have given up waiting, and started cold. Then it never confirms, and only one of the two goes on."""
    try:
        wire.send(caller, refusal)
        if not refusal:
            wire.receive(caller)
            caller.settimeout(None)
            return process.end_with(caller)
    except OSError:
        pass
    os._exit(0)


def _complain(library: Library, difference: str) -> None:
    print(
        f"raybootd: this process was started warm, with {library.name} loaded before the program imported it, but "
        f"{difference}. --no-warm-start rules that out.",
        file=sys.stderr,
        flush=True,
    )


def _as_main(script: str) -> tuple[str, dict[str, Any]]:
    """A `__main__` like the one that Python makes for a script."""
    path = os.path.join(os.getcwd(), script)
    main = ModuleType("__main__")
    vars(main).update(
        __loader__=SourceFileLoader("__main__", path), __builtins__=builtins, __file__=path, __cached__=None
    )
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    _launcher.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    return path, vars(main)


# Its frame goes on running below the script's.
_launcher: list[ModuleType] = []
