"""Refusing a driver at once on a host that runs no node, where Ray would wait for one or crash.

`raybootd.pth` imports this into every Python process that has the variable.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from raybootd.errors import UNAVAILABLE
from raybootd.rayctl.work import patches

# What to tell such a driver. It is set wherever a command's host may have no node.
VARIABLE = "RAYBOOTD_WITHOUT_NODE"


def advice(client_address: str) -> str:
    return (
        "run it on a host that does, submit it with `ray job submit --working-dir . -- python SCRIPT`, "
        f'or connect with ray.init("ray://{client_address}")'
    )


def install() -> None:
    patches.on_import("ray:init", _guarded, "a driver that has no node on its host is not refused")


def _guarded(init: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(init)
    def init_beside_a_node(address: str | None = None, *more: Any, **options: Any) -> Any:
        cluster = os.environ.get("RAY_ADDRESS", "://")
        joins = address in (None, "auto", cluster) and "://" not in cluster
        if joins and VARIABLE in os.environ and not _has_raylet(cluster):
            print(
                f"raybootd: {os.uname().nodename} runs no node of this cluster, which a Ray driver needs; "
                + os.environ[VARIABLE],
                file=sys.stderr,
            )
            sys.exit(UNAVAILABLE)
        return init(address, *more, **options)

    return init_beside_a_node


def _has_raylet(gcs: str) -> bool:
    """One that can be seen from here may yet be another cluster's, or in a container."""
    import psutil

    from raybootd.core.protocol.ray_names import RAYLET
    from raybootd.host import addresses
    from raybootd.net import relay
    from raybootd.rayctl import agents

    raylets = (process.pid for process in psutil.process_iter(["name"]) if process.info["name"] == RAYLET)
    for options in map(agents.raylet_options, raylets):
        joined = options.get("gcs_address", "")
        # With a head store, a raylet knows GCS by the address of its node's relay.
        is_ours = joined == gcs or joined.startswith(f"{relay.HOST}:")
        if is_ours and options.get("node_ip_address") in addresses.own():
            return True
    return False
