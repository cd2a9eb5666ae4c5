"""Keeping actors off a bare head, whose raylet ends in a handover. It has no resources, but some ask for none.

What Ray pins to the head itself, such as Serve's controller, Ray starts again on the next one.
"""

import functools
from collections.abc import Callable
from typing import Any

from raybootd.core.protocol.ray_names import BARE_LABEL
from raybootd.rayctl.work import names, patches

# For a cluster with a head store. `raybootd.pth` calls `install` in every Python process that has the variable.
VARIABLES = {"RAYBOOTD_AVOIDS_BARE_HEAD": "1"}


def install() -> None:
    def off_the_head(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def create(*arguments: Any, **options: Any) -> Any:
            if may_land_there_by_chance(options):
                options["label_selector"] = (options.get("label_selector") or {}) | {BARE_LABEL: "!true"}
            return original(*arguments, **options)

        return create

    patches.on_import(names.CREATE_ACTOR, off_the_head, "a handover may end an actor that asks for no CPU")


def may_land_there_by_chance(options: dict[str, Any]) -> bool:
    """An actor that asks for a node, or for what only the head may have, gets what it asks for."""
    resources, labels = options.get("resources") or {}, options.get("label_selector") or {}
    return (
        options.get("num_cpus") == 0
        and options.get("scheduling_strategy") in (None, "DEFAULT", "SPREAD")
        and all(name.startswith("node:") and name != names.HEAD_RESOURCE for name in resources)
        and all(name.startswith("raybootd/") and name != BARE_LABEL for name in labels)
    )
