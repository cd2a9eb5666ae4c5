"""The names of Ray's processes and of the labels that raybootd gives its nodes."""

from typing import Literal

# A `bare head` holds GCS and the dashboard and no resources, beside a worker on the same host.
Kind = Literal["head", "bare head", "worker"]

RAYLET = "raylet"
GCS = "gcs_server"
DASHBOARD = "dashboard"
# The starter starts these again in place, since Ray can live without them for a moment.
OPTIONAL = (DASHBOARD, "log_monitor", "monitor", "ray_client_server")

RANK_LABEL = "raybootd/rank"
NAME_LABEL = "raybootd/name"
DOMAIN_LABEL = "ray.io/gpu-domain"
SWITCH_LABEL = "raybootd/switch"
BARE_LABEL = "raybootd/bare-head"

_SPOKEN = {
    GCS: "GCS",
    "monitor": "the autoscaler",
    "log_monitor": "the log monitor",
    "ray_client_server": "the Ray Client server",
    "dashboard_agent": "the dashboard agent",
    "runtime_env_agent": "the runtime-env agent",
}


def spoken(process: str) -> str:
    """What a message calls that process."""
    return _SPOKEN.get(process, f"the {process}")
