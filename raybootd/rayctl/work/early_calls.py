"""Under `run` the command starts before the dashboard does. Ray's state API would give up on it after 24 s.

So a process's calls get the time that the dashboard may need to start, until one has been answered.
"""

import functools
from collections.abc import Callable
from typing import Any

from raybootd.rayctl.work import names, patches

VARIABLES = {"RAYBOOTD_AWAITS_DASHBOARD": "1"}
DASHBOARD_START = 120.0
# A caller that allows less than this would rather do without an answer, as Ray Train's helpers would.
USUAL_TIMEOUT = 20.0


def install() -> None:
    patches.on_import(names.STATE_REQUEST, _patient, "an early call to the state API may time out")


def _patient(ask: Callable[..., Any]) -> Callable[..., Any]:
    is_answered = False

    @functools.wraps(ask)
    def request(*args: Any, **options: Any) -> Any:
        nonlocal is_answered
        if not is_answered and (options.get("timeout") or 0) >= USUAL_TIMEOUT:
            options["timeout"] = max(options["timeout"], DASHBOARD_START)
        answer, is_answered = ask(*args, **options), True
        return answer

    return request
