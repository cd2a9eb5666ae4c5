"""Waiting for the jobs that the command has submitted and left running, as with `ray job submit --no-wait`."""

from raybootd.core.protocol.effects import ListJobs
from raybootd.core.protocol.events import JobsListed
from raybootd.core.protocol.messages import Session
from raybootd.core.turn import Turn

PERIOD = 0.5
# Lists in a row that may fail while jobs run, as when the dashboard is started again.
MOST_UNANSWERED = 240


class LeftJobs:
    def __init__(self, turn: Turn, awaited: list[str]) -> None:
        self._turn, self.awaited = turn, awaited
        # What stands for the command's status once the jobs have ended, and what went wrong if anything did.
        self.status: int | None = None
        self.failure = ""
        # None while a list is being fetched.
        self._list_at: float | None = 0.0
        self._unanswered = 0

    def decide(self, session: Session | None) -> None:
        if (
            self.status is None
            and session
            and self._list_at is not None
            and self._turn.waited_until(self._list_at)
        ):
            self._list_at = None
            self._turn.do(ListJobs(session))

    def listed(self, listed: JobsListed) -> None:
        """A job that had ended before the command did was the command's own to judge."""
        if self._list_at is not None:
            return
        turn, awaited = self._turn, self.awaited
        self._list_at = turn.now + PERIOD
        self._unanswered = 0 if listed.jobs is not None else self._unanswered + 1
        if listed.jobs is None and awaited:
            if self._unanswered > MOST_UNANSWERED:
                self.status, self.failure = 1, f"the dashboard does not say how the job {awaited[0]} ended"
            return
        jobs = listed.jobs or ()
        if new := [job.id for job in jobs if not job.ended and job.id not in awaited]:
            awaited += new
            turn.say(f"the command has ended; waiting for the submitted jobs: {', '.join(new[:8])}")
        if failed := next((job for job in jobs if job.status == "FAILED" and job.id in awaited), None):
            self.status, self.failure = failed.code or 1, f"the submitted job {failed.id} failed"
        elif all(job.ended for job in jobs):
            self.status = 0
