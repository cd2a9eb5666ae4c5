"""Ray's own clients of GCS, which tests written for `ray.cluster_utils` get from their cluster and nodes."""

from typing import Any

from raybootd.errors import RaybootdError
from raybootd.rayctl import internals


def _check() -> None:
    for limit in internals.limits((internals.GCS_CLIENTS,)):
        raise RaybootdError(limit)


def gcs_client(address: str) -> Any:
    _check()
    from ray import _raylet

    return _raylet.GcsClient(address=address)


def global_state(address: str | None) -> Any:
    """Without an address it is not connected, as in a cluster of Ray's that has no head yet."""
    _check()
    from ray._private.state import GlobalState
    from ray._raylet import GcsClientOptions

    state = GlobalState()
    if address:
        options = GcsClientOptions.create(
            address, None, allow_cluster_id_nil=True, fetch_cluster_id_if_nil=False
        )
        state._initialize_global_state(options)
    return state
