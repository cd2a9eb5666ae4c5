"""The one list of what raybootd uses of Ray beyond its documented interface, and of what each piece is for.

`python -m raybootd.rayctl.internals` prints what the installed Ray lacks. A test checks that no
module of `rayctl` uses a name that is not listed here, and that the tested Rays have them all.
"""

import importlib
import importlib.util
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

OLDEST_TESTED = (2, 52)
NEWEST_TESTED = (2, 61)


class Feature(NamedTuple):
    # What holds without it.
    without: str
    # Private Python names, as `module:attribute`.
    names: tuple[str, ...]


def _of(owner: str, names: str) -> tuple[str, ...]:
    return tuple(owner + name for name in names.split())


ADAPTED_NODE = Feature(
    "plain `ray start` is used: it starts more slowly, and restarts as a whole when any of its processes ends",
    (
        "ray.scripts.scripts:cli",
        *_of(
            "ray._private.node:Node.",
            "start_api_server start_ray_processes start_log_monitor start_monitor start_ray_client_server "
            "start_gcs_server get_gcs_client get_logs_dir_path get_session_dir_path node_id",
        ),
        *_of("ray._private.services:", "start_ray_process RAYLET_EXECUTABLE"),
        "ray._raylet:InnerGcsClient.check_alive",
    ),
)
# What a Node sets on itself as it starts, so that only its source shows them.
NODE_ATTRIBUTES = ("all_processes", "_ray_params", "_gcs_client", "_gcs_address")
LOOPBACK_WORKERS = Feature(
    "`--local` can start only one node",
    ("ray._private.ray_constants:ENABLE_RAY_CLUSTER", "ray._private.services:get_node_ip_address"),
)
SWITCHING_CLUSTERS = Feature(
    "`each` and test clusters work only in a process that has not imported Ray yet",
    (
        "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
        *_of(
            "ray._raylet:",
            "Config.initialize AuthenticationTokenLoader.instance AuthenticationTokenLoader.reset_cache",
        ),
    ),
)
# Older raylets do not wait for their agent and have none of these, so nothing is lost or said without them.
EARLY_REGISTRATION = Feature(
    "", _of("ray._raylet:", "DASHBOARD_AGENT_LISTEN_PORT_NAME persist_port get_port_filename")
)
# Only a head with a store uses it, so older Rays, which have neither, lose nothing.
BARE_HEAD_AGENT = Feature("", ("ray._private.services:find_node_ids",))
GCS_CLIENTS = Feature(
    "test clusters have no `global_state` and no `get_gcs_client()`",
    (
        *_of("ray._raylet:", "GcsClient GcsClientOptions.create"),
        "ray._private.state:GlobalState._initialize_global_state",
    ),
)
FEATURES = (
    ADAPTED_NODE,
    LOOPBACK_WORKERS,
    SWITCHING_CLUSTERS,
    GCS_CLIENTS,
    EARLY_REGISTRATION,
    BARE_HEAD_AGENT,
)

# gRPC methods. Whether GCS has one shows when it is called; `rpc` says what happens without it.
CHECK_ALIVE = "/ray.rpc.NodeInfoGcsService/CheckAlive"
GET_ALL_NODE_INFO = "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo"
UNREGISTER_NODE = "/ray.rpc.NodeInfoGcsService/UnregisterNode"
GET_RESOURCE_STATE = "/ray.rpc.autoscaler.AutoscalerStateService/GetClusterResourceState"
DRAIN_NODE = "/ray.rpc.autoscaler.AutoscalerStateService/DrainNode"

# Options that `ray start --help` hides. One that this Ray lacks is left out, and Ray then chooses by itself.
HIDDEN_FLAGS = ("--node-name", "--memory", "--labels")
# Undocumented variables. A Ray that does not know one ignores it.
VARIABLES = (
    "AUTOSCALER_METRIC_PORT",
    "DASHBOARD_METRIC_PORT",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
    "RAY_AUTH_SKIP_METRICS",
    "RAY_agent_register_timeout_ms",
    "RAY_gcs_max_active_rpcs_per_handler",
    "RAY_gcs_rpc_server_connect_timeout_s",
    "RAY_gcs_rpc_server_reconnect_timeout_s",
    "RAY_gcs_server_request_timeout_seconds",
    "RAY_gcs_server_rpc_client_thread_num",
    "RAY_gcs_server_rpc_server_thread_num",
    "RAY_gcs_storage",
    "RAY_gcs_storage_path",
    "RAY_health_check_failure_threshold",
    "RAY_num_server_call_thread",
)


def source(module: str) -> str | None:
    """That module of Ray's as text, without importing Ray; None if there is no such Python file."""
    ray = importlib.util.find_spec("ray")
    file = (
        Path(ray.origin).parent.joinpath(*module.split(".")[1:]).with_suffix(".py")
        if ray and ray.origin
        else None
    )
    return file.read_text() if file and file.exists() else None


def is_importable(name: str) -> bool:
    module, _, path = name.partition(":")
    try:
        found = importlib.import_module(module)
        for attribute in path.split("."):
            found = getattr(found, attribute)
    except (ImportError, AttributeError):
        return False
    return True


def is_in_source(name: str) -> bool:
    """Quick, since it imports nothing, and so blind to Ray's compiled module."""
    module, _, path = name.partition(":")
    word = rf"\b{path.rpartition('.')[2]}\b"
    return module == "ray._raylet" or re.search(word, source(module) or "") is not None


def lacking(feature: Feature, has: Callable[[str], bool] = is_importable) -> str | None:
    """The first thing that the feature needs and this Ray does not have."""
    missing = [name for name in feature.names if not has(name)]
    if feature is ADAPTED_NODE:
        attributes = _of("ray._private.node:Node.", " ".join(NODE_ATTRIBUTES))
        missing += [name for name in attributes if not is_in_source(name)]
    return missing[0].replace(":", ".") if missing else None


def limits(features: tuple[Feature, ...] = FEATURES, has: Callable[[str], bool] = is_importable) -> list[str]:
    """A sentence for each of these features that is off."""
    found = ((lacking(feature, has), feature.without) for feature in features if feature.without)
    return [f"this Ray has no {name}, so {without}" for name, without in found if name]


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


if __name__ == "__main__":
    print(json.dumps(limits()))
