"""The log copier's process: `python -m raybootd.sidecars.log_sync STATE_FOLDER DESTINATION`.

It is a process of its own because the destination may hang.
"""

import sys
import time
import zlib
from pathlib import Path

from raybootd.sidecars import destination, log_job
from raybootd.sidecars.copier import Copier
from raybootd.sidecars.log_job import Job, LogJob, State

PERIOD = 1.0
URL_PERIOD = 5.0
POLL = 0.05
# Between flushes it rests this many times as long as a pass took.
REST = 10


def _prefix(job: Job, session: Path) -> str:
    return f"{job.cluster}/{job.node}/{session.name}" + ("-head" if session.parent.name == "h" else "")


def one_pass(copier: Copier, job: Job, flush: bool) -> bool:
    """The journal goes first, then the latest session: they say why a node is going."""
    temp, logs = Path(job.temp), Path(job.logs)
    over = log_job.over(temp)
    folders = {f"{job.cluster}/{job.node}/{logs.name}": logs}
    folders |= {_prefix(job, session): session / "logs" for session in reversed(log_job.sessions(temp))}
    whole = copier.copy(folders, flush or bool(over))
    for session in set(over) & set(log_job.over(temp)):
        log_job.remove(session)
        copier.forget(_prefix(job, session))
    return whole


def main(folder: Path, where: str) -> None:
    files, target = LogJob(folder), destination.connect(where)
    copier = Copier(
        target, Path(files.job().temp) / f"copies-{zlib.crc32(where.encode(errors='replace')):08x}.jsonl"
    )
    state = files.state()
    while True:
        request, began, error = files.request(), time.monotonic(), ""
        try:
            whole = one_pass(copier, files.job(), flush=request != state.flushed)
        except Exception as problem:  # noqa: BLE001  each of fsspec's backends raises its own kinds
            whole, error = False, str(problem) or repr(problem)
            if isinstance(problem, PermissionError) and not target.appends:
                error += "; the copier must be allowed to write, read and list there (s3:PutObject, GetObject and ListBucket)"
            if error != state.error:
                print(f"cannot copy logs: {error}", flush=True)
        state = State(began if whole else state.copied_at, request, error)
        files.report(state)
        rest = max(PERIOD if target.appends else URL_PERIOD, min(REST * (time.monotonic() - began), 30))
        while time.monotonic() < began + rest and files.request() == request:
            time.sleep(POLL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
