"""The agent's side of the log copier: what to copy, and a wait until it has been."""

import asyncio
import contextlib

from raybootd.agent.context import Context, Handlers
from raybootd.core.protocol.effects import FlushLogs
from raybootd.core.protocol.events import LogsFlushed
from raybootd.host.threads import Lane
from raybootd.sidecars import log_job, trim

FLUSH_LIMIT = 10.0
# Once the destination has hung, until it answers again.
HUNG_FLUSH_LIMIT = 2.0
POLL = 0.02
TRIM_PERIOD = 30.0


class Logs:
    def __init__(self, context: Context) -> None:
        self._context, self._files = context, log_job.LogJob(context.folders.state)
        self._limit = FLUSH_LIMIT
        # Deleting can take minutes, and must not hold up the next start of Ray.
        self._deleting = Lane(limit=None)
        # A later flush serves for an earlier one too.
        self.handlers: Handlers = {FlushLogs: lambda effect: context.start(self._flush(effect), "flush")}

    async def keep_within_bounds(self) -> None:
        """With --log-dir the copier does this, since it knows what has been copied."""
        folders, lane = self._context.folders, self._deleting
        while not self._context.plan.settings.log_dir:
            with contextlib.suppress(OSError):
                await lane.run(lambda: trim.without_copies(folders.logs, log_job.sessions(folders.temp)))
            await asyncio.sleep(TRIM_PERIOD)

    async def describe(self) -> None:
        context, folders = self._context, self._context.folders
        places, standing = (str(folders.logs), str(folders.temp)), context.plan.mode == "serve"
        job = log_job.Job(context.plan.cluster, context.snapshot.name, *places, standing=standing)
        with contextlib.suppress(OSError):
            await context.disk.run(self._files.describe, job)

    async def _flush(self, effect: FlushLogs) -> LogsFlushed:
        context, where = self._context, self._context.plan.settings.log_dir
        if not where:
            self._deleting.submit(log_job.prune, context.folders.temp)
            return LogsFlushed(effect.number)
        try:
            async with asyncio.timeout(self._limit):
                await context.journal.flush()
                await self.describe()
                request = await context.disk.run(self._files.request_flush)
                while (state := await context.disk.run(self._files.state)).flushed != request:
                    await asyncio.sleep(POLL)
        except OSError:
            context.journal.say(f"the last logs did not reach {where} in time", "warning")
            self._limit = HUNG_FLUSH_LIMIT
        else:
            self._limit = FLUSH_LIMIT
            if state.error:
                context.journal.say(f"logs are not reaching {where}: {state.error}", "warning")
        return LogsFlushed(effect.number)
