"""The agent's calls to the Jobs API."""

import aiohttp

from raybootd.core.protocol.events import SubmittedJob

TIMEOUT = aiohttp.ClientTimeout(60)


def _session(token: str) -> aiohttp.ClientSession:
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return aiohttp.ClientSession(headers=headers, timeout=TIMEOUT, raise_for_status=True)


async def submitted(dashboard: str, token: str) -> tuple[SubmittedJob, ...] | None:
    """None if the dashboard does not answer."""
    try:
        async with _session(token) as session, session.get(f"http://{dashboard}/api/jobs/") as response:
            jobs = await response.json()
    except (aiohttp.ClientError, OSError):
        return None
    return tuple(
        SubmittedJob(job["submission_id"], job["status"], job.get("driver_exit_code"))
        for job in jobs
        if job["submission_id"]
    )


async def resume_watch(dashboard: str, dashboard_agent: str, token: str) -> bool:
    """Have a new head look after the jobs that ran under the old one. False if it must be tried again.

    Ray's job manager fails the jobs whose driver has died, but it starts only when it is first
    needed. Asking the head's dashboard agent for a job's logs starts it.
    """
    if (jobs := await submitted(dashboard, token)) is None:
        return False
    for job in [job for job in jobs if not job.ended][:1]:
        try:
            async with _session(token) as session:
                await session.get(f"http://{dashboard_agent}/api/job_agent/jobs/{job.id}/logs")
        except (aiohttp.ClientError, OSError):
            return False
    return True
