"""Which files in a session's folder are Ray's own. Whatever is not named here counts as a user's."""

import re
from pathlib import Path

# By their path from the session's log folder. Numbers come from rotation, and from restarts within the session.
_CHATTER = re.compile(
    r"(raylet|gcs_server|monitor|log_monitor|dashboard(_agent|_[A-Z]\w+)?|runtime_env_agent|ray_client_server(_\d+)?"
    r"|ray_process_exit|(python|java)-core-\w+-\w+|io[-_]worker-\w+-\d+|jobs/supervisor-[\w-]+"
    r"|(export_)?events/event_[A-Z_\d]+)(\.\d+)?\.(out|err|log)(\.\d+)?"
    r"|debug_state(_gcs)?\.txt"
)
_WORKER_OUTPUT = re.compile(r"(old/)?worker-[0-9a-f]+(-[0-9a-f]+)?-\d+\.(out|err)|runtime_env_setup-\w+\.log")
_MARKS = re.compile(rb"(:(job_id|task_name|actor_name|task_attempt_start|task_attempt_end):.*\n)*")
_MOST_MARKS = 64 << 10
# Beside the log folder. Not `artifacts`, which is the working directory of Ray Tune's trials.
SCRATCH = re.compile(
    r"sockets|runtime_resources|metrics|ray_spilled_objects\w*|\w+_port_[0-9a-f]+"
    r"|(node_ip_address|ports_by_node|prom_metrics_service_discovery)\.json(\.lock)?"
)


def is_chatter(name: str) -> bool:
    """Whether Ray's own processes talk about themselves there."""
    return bool(_CHATTER.fullmatch(name))


def has_no_output(file: Path, name: str) -> bool:
    """Whether it is the file of a worker that printed nothing, so that it holds only Ray's marks."""
    if not _WORKER_OUTPUT.fullmatch(name) or file.stat().st_size > _MOST_MARKS:
        return False
    return bool(_MARKS.fullmatch(file.read_bytes()))
