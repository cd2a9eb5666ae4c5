"""Pointing this very process at a cluster, though it may have imported Ray already."""

import os
import sys
import warnings
from collections.abc import Mapping

from raybootd.rayctl import environment, internals


def join(variables: Mapping[str, str]) -> dict[str, str | None]:
    """Adopt a cluster's variables in place of those of any other."""
    return adopt(
        {name: None for name in os.environ if environment.is_stale(name, os.environ)} | dict(variables)
    )


def adopt(variables: Mapping[str, str | None]) -> dict[str, str | None]:
    """Set these variables, or unset those that are None. Returns what undoes that."""
    before = {name: os.environ.get(name) for name in variables}
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if "ray" in sys.modules:
        if limits := internals.limits((internals.SWITCHING_CLUSTERS,)):
            warnings.warn(f"raybootd: {limits[0]}", stacklevel=2)
            return before
        # Ray has read these once, and kept them.
        from ray._private import ray_constants
        from ray._raylet import AuthenticationTokenLoader, Config

        ray_constants.ENABLE_RAY_CLUSTER = os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0"
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()
    return before
