"""`@ray_launch`: calling the function is a `raybootd run` whose command is that function."""

import contextlib
import functools
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any, TextIO

from raybootd.config import values
from raybootd.config.load import as_text, suggestion
from raybootd.config.settings import OPTIONS, Settings, flag
from raybootd.errors import RaybootdError, UsageError
from raybootd.jobs import placement
from raybootd.jobs.placement import Placement, Wish
from raybootd.keeper import tree


class RemoteTraceback(Exception):
    """The cause of an exception that was raised on the head: its traceback there."""


def ray_launch(
    function: Callable[..., Any] | None = None,
    /,
    *,
    gpus: int | None = None,
    gpu_type: str | None = None,
    remote: bool = False,
    run_async: bool = False,
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    **settings: object,
) -> Any:
    """Make each call form a Ray cluster, run the function once on its head, and take the cluster down.

    `gpus` is the total. With `remote` the cluster is a Slurm job. With `run_async` a call returns a
    `concurrent.futures.Future`. Other keywords are the settings of `raybootd run`.
    """
    wish, flags = Wish(gpus, gpu_type, nodes, gpus_per_node), _flags(settings)
    wish.check()

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def launch(*args: Any, **kwargs: Any) -> Any:
            where = placement.in_slurm(wish) if remote else placement.here(wish, flags)
            call = _Call(where, flags, functools.partial(function, *args, **kwargs))
            return call if run_async else call.finish()

        return launch

    return decorate(function) if function else decorate


def _flags(settings: dict[str, object]) -> dict[str, str | list[str]]:
    flags: dict[str, str | list[str]] = {}
    for key, value in settings.items():
        if key not in OPTIONS:
            raise UsageError(f"ray_launch has no setting {key!r}{suggestion(key, [*Wish._fields, *OPTIONS])}")
        if value is False and getattr(Settings(), key) is True:
            flags[key] = "false"
        elif value is not None and value is not False:
            flags[key] = as_text(key, value, f"ray_launch({key}=)")
    return flags


def _words(flags: dict[str, str | list[str]]) -> Iterator[str]:
    for key, texts in flags.items():
        for text in [texts] if isinstance(texts, str) else texts:
            if OPTIONS[key].metavar:
                yield f"{flag(key)}={text}"
            elif values.truth(text):
                yield flag(key)
            elif getattr(Settings(), key) is True:
                yield flag(f"no_{key}")


class _Call(Future[Any]):
    """It stays pending until it is done, so that it can be cancelled at any time."""

    def __init__(self, where: Placement, flags: dict[str, str | list[str]], work: Callable[[], Any]) -> None:
        from ray import cloudpickle

        super().__init__()
        payload = cloudpickle.dumps(work)
        self._where, self._cancelling, self._last_line = where, False, ""
        self._folder = Path(tempfile.mkdtemp(prefix="raybootd-call-", dir=where.folder))
        (self._folder / "call").write_bytes(payload)
        python = [sys.executable, "-P", "-m"]
        self._argv = [*where.prefix, *python, "raybootd", "run", *_words(where.flags | flags), "--"]
        self._argv += [*python, "raybootd.jobs.callee", str(self._folder)]
        self._process: Future[subprocess.Popen[str]] = Future()
        self._thread = threading.Thread(target=self._run, name="ray_launch")
        self._thread.start()

    def finish(self) -> Any:
        try:
            with self._signals_passed_on():
                return self.result()
        finally:
            self.cancel()

    @contextlib.contextmanager
    def _signals_passed_on(self) -> Iterator[None]:
        """A launcher's notice of preemption is for the function, and this process must outlast it."""
        numbers = (signal.SIGTERM, signal.SIGUSR1) if self._where.launched else ()
        free = [
            n
            for n in numbers
            if threading.current_thread() is threading.main_thread() and not signal.getsignal(n)
        ]
        for number in free:
            signal.signal(number, lambda number, _: self._process.result().send_signal(number))
        try:
            yield
        finally:
            for number in free:
                signal.signal(number, signal.SIG_DFL)

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        """Returns once the cluster is gone."""
        if not self.done():
            self._cancelling = True
            self._where.stop(self._process.result())
            self._thread.join()
        return self.cancelled()

    def _run(self) -> None:
        """The cluster is told when this thread ends, so that it does not outlive a caller that is killed."""
        # The function may refer to any module that its caller could import.
        env = (
            os.environ
            | self._where.env
            | {"PYTHONPATH": os.pathsep.join(os.path.realpath(p) for p in sys.path)}
        )
        try:
            process = subprocess.Popen(
                self._argv,
                env=env | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                errors="replace",
                start_new_session=True,
                preexec_fn=lambda: tree.signal_on_parent_death(signal.SIGTERM),
            )
            self._process.set_result(process)
            with process:
                # In a notebook, sys.stdout is not descriptor 1.
                pump = threading.Thread(target=self._pump, args=(process.stdout, sys.stdout))
                pump.start()
                self._pump(process.stderr, sys.stderr)
                pump.join()
            conclude = functools.partial(self.set_result, self._value(process.returncode))
        except BaseException as error:  # noqa: BLE001  whatever the function raised belongs to its caller
            conclude = functools.partial(self.set_exception, error)
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._cancelling:
            super().cancel()
            self.set_running_or_notify_cancel()
        else:
            conclude()

    def _pump(self, source: IO[str] | None, target: TextIO) -> None:
        for line in source or ():
            if line.startswith(("raybootd: ", "srun: error: Unable")):
                self._last_line = line.strip().removeprefix("raybootd: ")
            with contextlib.suppress(OSError, ValueError):
                print(line, end="", file=target, flush=True)

    def _value(self, code: int) -> Any:
        file = self._folder / "result"
        if file.exists():
            trace, value = pickle.loads(file.read_bytes())
            if trace is not None:
                raise value from RemoteTraceback(f"on the head:\n{trace}")
            return value
        if code or not self._where.launched:
            raise RaybootdError(f"the function did not return: {self._last_line} (exit code {code})")
        return None
