"""The head's looks at the jobs on its Ray, and its orders to them."""

import asyncio
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from raybootd.agent.context import Context, Handlers
from raybootd.core.processes.supervisor import COMMAND
from raybootd.core.protocol.effects import DismissHelpers, EndJobs, ReadWork, SignalJob
from raybootd.core.protocol.events import JobsEnded, WorkRead
from raybootd.core.protocol.messages import Answer, Session
from raybootd.errors import RaybootdError
from raybootd.rayctl.rpc import RayError

if TYPE_CHECKING:
    from raybootd.rayctl.work.reader import WorkReader

SIGNAL_LIMIT = 5.0
SIGNAL_TRIES = 5
RETRY = 0.5
# Of the command's own output, at most the last this much is searched for --progress at each look.
MOST_OUTPUT = 1 << 20


class Work:
    """What reads the jobs is imported at the first look, so that a node that is not head does not pay for it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._reader: tuple[tuple[Session, str], WorkReader] | None = None
        self._output_read: int | None = None
        # Halfway through being ended, a job would read as one that has lost its supervisor.
        self._ending = asyncio.Lock()
        self.handlers: Handlers = {
            ReadWork: lambda effect: context.start_optional(
                "reading of jobs", lambda: self._read(effect), "work", lambda why: WorkRead(effect, error=why)
            ),
            SignalJob: lambda effect: context.start_optional(
                "signalling of jobs", lambda: self._signal(effect), fallback=lambda _: None
            ),
            EndJobs: self._end,
            DismissHelpers: lambda effect: context.start_optional(
                "removal of Ray's idle actors", lambda: self._dismiss(effect), fallback=lambda _: None
            ),
        }

    async def _read(self, effect: ReadWork) -> WorkRead:
        from raybootd.rayctl.work.reader import WorkReader

        context, pattern = self._context, self._context.plan.settings.progress
        # After a change of the secret, Ray's token changes too.
        access = effect.session, context.keys.ray_token
        if self._reader is None or self._reader[0] != access:
            self._close()
            self._reader = access, WorkReader(self._context.gcs(effect.session), pattern)
            context.start(self._close_when_deposed(), "work reader")
        reader = self._reader[1]
        if pattern and context.plan.mode == "run":
            with contextlib.suppress(OSError):
                reader.feed(await context.disk.run(self._new_output, context.folders.logs / f"{COMMAND}.log"))
        try:
            async with self._ending:
                jobs = await reader.read(effect.depth)
        except RayError as error:
            return WorkRead(effect, error=str(error))
        return WorkRead(effect, jobs, fed=reader.fed.last)

    def _new_output(self, log: Path) -> bytes:
        """What an earlier agent may have seen is no news."""
        size = log.stat().st_size if log.exists() else 0
        start, self._output_read = self._output_read, size
        if start is None or start >= size:
            return b""
        with log.open("rb") as file:
            return file.read(size - file.seek(max(start, size - MOST_OUTPUT)))

    async def _close_when_deposed(self) -> None:
        while self._context.snapshot.is_head:
            await asyncio.sleep(SIGNAL_LIMIT)
        self._close()

    def _close(self) -> None:
        if self._reader:
            self._reader[1].close()
        self._reader = None

    async def _signal(self, effect: SignalJob) -> None:
        context = self._context
        agent = effect.agent or (context.snapshot.report.address, context.me.port)
        for _ in range(SIGNAL_TRIES):
            with contextlib.suppress(RaybootdError):
                answer = await context.directory.client.call(
                    *agent, "/v1/signal-job", effect, Answer, SIGNAL_LIMIT
                )
                # Ray calls a job running a moment before its command does.
                if answer.done:
                    return
            await asyncio.sleep(RETRY)

    async def _end(self, effect: EndJobs) -> JobsEnded:
        async def end() -> str:
            from raybootd.rayctl.work import control

            try:
                async with self._ending:
                    await control.end_jobs(self._context.gcs(effect.session), effect.jobs)
            except RayError as error:
                return str(error)
            return ""

        if error := await self._context.features.run("ending of jobs", end, fallback=str):
            await asyncio.sleep(RETRY)
        return JobsEnded(effect, error)

    async def _dismiss(self, effect: DismissHelpers) -> None:
        from raybootd.rayctl.work import control

        with contextlib.suppress(RayError):  # it is asked again while the node drains
            await control.dismiss_helpers(self._context.gcs(effect.session), effect.node_id)
