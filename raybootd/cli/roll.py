"""`roll`: the operator's command for each node in turn, while that node is out of work."""

import contextlib
import hashlib
import math
import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import msgspec

from raybootd import access
from raybootd.cli.control import as_reason
from raybootd.cli.parser import Arguments
from raybootd.cli.watching_nodes import Watch, find, named, still_in_ray
from raybootd.config.settings import Settings
from raybootd.core.hostlist import fold
from raybootd.core.protocol.jobs import in_words
from raybootd.core.protocol.messages import Answer, JobRow, Status
from raybootd.core.units import show_exit
from raybootd.errors import RaybootdError, UsageError
from raybootd.host import folders
from raybootd.net.signing import Unreachable

# The reason of a roll's own drain begins so.
MARK = "roll: "
# A command such as `reboot` returns before the node goes, so a node is back only once it has stayed this long.
STEADY_FOR = 5.0
# The same line is a new roll once the last one has stood still for this long.
RESUMED_WITHIN = 24 * 3600.0


class Progress(msgspec.Struct):
    """What the same line needs in order to go on."""

    done: list[str] = []
    # The node for which the command has succeeded, and that is not back yet.
    ran_for: str = ""
    # This host's boot, while the command runs for this very host.
    boot: str = ""


class Roll:
    def __init__(self, args: Arguments, status: Status) -> None:
        self._args, self._voters = args, status.voters or 1
        self._reason = as_reason(MARK + shlex.join(args.command))
        line = repr((status.cluster, args.names, args.command)).encode(errors="backslashreplace")
        home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
        self._file = Path(home, "raybootd", f"roll-{hashlib.sha256(line).hexdigest()[:16]}.json")
        self._progress = Progress()
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if time.time() < self._file.stat().st_mtime + RESUMED_WITHIN:
                self._progress = msgspec.json.decode(self._file.read_bytes(), type=Progress)
        self._watch = Watch(args.flags)
        self._is_drained = False

    def run(self, nodes: list[str]) -> int:
        if done := [name for name in nodes if name in self._progress.done]:
            print(f"going on with an earlier roll, which has done {fold(done, most=8)}", flush=True)
        while left := [name for name in nodes if name not in self._progress.done]:
            name = self._next(left)
            self._watch = Watch(self._args.flags, f"[{len(nodes) - len(left) + 1}/{len(nodes)}] {name}: ")
            self._is_drained = False
            try:
                self._roll(name)
            except RaybootdError as error:
                raise RaybootdError(f"{name}: {error}; {self._where_it_stands(name)}") from None
            except KeyboardInterrupt:
                self._watch.say(f"interrupted; {self._where_it_stands(name)}")
                return 128 + signal.SIGINT
            self._progress = Progress([*self._progress.done, name])
            self._save()
        with contextlib.suppress(OSError):
            self._file.unlink()
        print(f"rolled {fold(nodes, most=8)}")
        return 0

    def _where_it_stands(self, name: str) -> str:
        return f"{name} is left drained, and " * self._is_drained + "the same line goes on from there"

    def _save(self) -> None:
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            folders.write_whole(self._file, msgspec.json.encode(self._progress), durable=True)
        except OSError as error:
            self._watch.say(f"cannot write {self._file} ({error.strerror}), so a new roll would begin again")

    def _status(self) -> Status:
        return self._watch.until(lambda status: "")

    def _next(self, left: list[str]) -> str:
        """First the node at which a roll has stopped, and the head last, so that it moves only once."""
        status = self._status()

        def place(name: str) -> tuple[bool, bool]:
            node = find(status, name)
            is_begun = name == self._progress.ran_for or (node and node.drain_reason == self._reason)
            return not is_begun, bool(node and node.name == status.head)

        return min(left, key=place)

    def _order(self, route: str, **arguments: object) -> Answer:
        """Through a reload or a failover."""
        answers: list[Answer] = []

        def give(status: Status) -> str:
            answers.append(access.find(self._args.flags).ask(route, Answer, **arguments))
            return ""

        self._watch.until(give)
        return answers[0]

    def _roll(self, name: str) -> None:
        node = find(self._status(), name)
        self._is_drained = bool(node and (node.drained_by or node.state == "drained"))
        stays_out = self._is_drained and not (node and (node.drain_reason or "").startswith(MARK))
        has_rebooted = self._progress.boot not in ("", _boot_id())
        if not (name == self._progress.ran_for and (has_rebooted or not self._progress.boot)):
            self._take_out(name, stays_out)
            self._run_command(name)
        if node is None or node.answers or not stays_out:
            self._await_return(name)
        if stays_out:
            self._watch.say("done, and left drained as it was before")
        else:
            self._put_back(name)

    # Taking a node out

    def _take_out(self, name: str, is_drained: bool) -> None:
        self._watch.until(lambda status: self._lacking_voters(status, name))
        status = self._watch.until(lambda status: self._move_head(status, name))
        if _is_head(status, name) and not self._can_drain_head():
            self._watch.until(self._work_on_the_only_voter)
            self._watch.say("it is the only voter, so it stays head and in Ray")
            return
        if not is_drained:
            self._order("drain", node=name, reason=self._reason)
            self._is_drained = True
            self._watch.say("draining")
        self._watch.until(
            lambda status: (
                still_in_ray(status, [name])
                or self._lacking_voters(status, name)
                or self._move_head(status, name)
                or (self._work_on_the_only_voter(status) if _is_head(status, name) else "")
            )
        )

    def _can_drain_head(self) -> bool:
        return bool(access.find(self._args.flags).ask("settings", Settings).head_store)

    def _lacking_voters(self, status: Status, name: str) -> str:
        """A voter that another roll has drained may go at any moment."""
        node = find(status, name)
        if node is None or node.rank >= self._voters or not node.answers or self._voters < 3:
            return ""
        others = [other for other in status.nodes if other.rank < self._voters and other is not node]
        up = [other for other in others if other.answers and not (other.drain_reason or "").startswith(MARK)]
        if 2 * len(up) > self._voters:
            return ""
        away = [other.name for other in others if other not in up] or status.missing or ["a voter"]
        return f"{fold(away, most=4)} to be back, since the voters would lose their majority"

    def _move_head(self, status: Status, name: str) -> str:
        """The head refuses for as long as that would end work."""
        if self._voters == 1 or not _is_head(status, name):
            return "" if status.session else "the head's Ray"
        done = (find(status, other) for other in self._progress.done)
        successor = next((n.name for n in done if n and n.rank < self._voters and n.state == "ready"), "")
        try:
            answer = access.find(self._args.flags).ask("handover", Answer, node=successor)
        except Unreachable:
            raise
        except RaybootdError as error:
            return f"the head to move: {str(error).removesuffix('; --force goes ahead')}"
        self._watch.say("handing the head over")
        if not answer.done:
            self._watch.until(lambda now: _new_head_lacks(now, status.epoch))
        return "the new head"

    def _work_on_the_only_voter(self, status: Status) -> str:
        try:
            jobs = access.find(self._args.flags).ask("jobs", list[JobRow])
        except RaybootdError as error:
            return f"the head: {error}"
        return f"{in_words(f'job {job.id}' for job in jobs)} to end, since the head cannot move" * bool(jobs)

    # The command, and after it

    def _run_command(self, name: str) -> None:
        command, node = self._args.command, find(self._status(), name)
        host = node.name if node else name
        if host.lower() == socket.gethostname().lower():
            self._progress = Progress(self._progress.done, name, _boot_id())
            self._save()
        self._watch.say(f"running {shlex.join(command)}")
        try:
            code = subprocess.run(command, env=os.environ | {"RAYBOOTD_NODE": host}, check=False).returncode
        except OSError as error:
            raise RaybootdError(f"cannot run {command[0]!r}: {error.strerror}") from None
        self._progress = Progress(self._progress.done, "" if code else name)
        self._save()
        if code:
            raise RaybootdError(f"the command {show_exit(code)}")

    def _await_return(self, name: str) -> None:
        since = math.inf

        def lacking(status: Status) -> str:
            nonlocal since
            node = find(status, name)
            if not (node and node.answers):
                since = math.inf
                return f"it to be back: {status.summary}"
            since = min(since, time.monotonic())
            return "" if time.monotonic() >= since + STEADY_FOR else "it to stay up"

        self._watch.until(lacking, self._args.timeout + STEADY_FOR)

    def _put_back(self, name: str) -> None:
        def lacking(status: Status) -> str:
            node = find(status, name)
            if node is None:
                return f"it to be back: {status.summary}"
            if node.state in ("quarantined", "failed"):
                raise RaybootdError(f"it is {node.state}: {node.reason}")
            if node.state == "ready" or (node.role == "spare" and node.answers and node.state == "waiting"):
                return ""
            return f"it to be ready: it is {node.state}" + f" ({node.reason})" * bool(node.reason)

        was_drained = self._is_drained
        try:
            if was_drained:
                self._is_drained = False
                self._order("undrain", node=name)
            self._watch.until(lacking, self._args.timeout)
        except RaybootdError:
            # The operator may have to mend it with the command, so that runs again.
            self._progress = Progress(self._progress.done)
            self._save()
            if was_drained:
                self._order("drain", node=name, reason=self._reason)
                self._is_drained = True
            raise
        self._watch.say("back, and well")


def _is_head(status: Status, name: str) -> bool:
    node = find(status, name)
    return node is not None and node.name == status.head


def _new_head_lacks(status: Status, former_epoch: int) -> str:
    head = find(status, status.head or "")
    if status.epoch <= former_epoch or not (status.session and head):
        return "a new head"
    return f"the new head {head.name}: {head.reason or head.state}" * (head.state in ("starting", "unready"))


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _nodes(status: Status, words: list[str]) -> list[str]:
    """By their entries in the peers, which hold also while they are away."""
    known = {name.lower(): name for name in status.missing if not find(status, name)}
    if not words:
        return [*(node.listed_as for node in status.nodes), *known.values()]
    nodes = []
    for name in named(words):
        if (node := find(status, name)) is None and name not in known:
            raise UsageError(f"no node {name!r} is in the cluster; `raybootd status` lists them")
        nodes.append(node.listed_as if node else known[name])
    return list(dict.fromkeys(nodes))


def roll(args: Arguments) -> int:
    if not shutil.which(args.command[0]):
        raise UsageError(f"cannot run {args.command[0]!r}: there is no such program")
    status = access.find(args.flags).ask("status", Status)
    if status.head is None:
        raise RaybootdError(f"there is no head: {status.summary}")
    if status.voters is None:
        raise RaybootdError("`roll` needs a standing cluster")
    return Roll(args, status).run(_nodes(status, args.names))
