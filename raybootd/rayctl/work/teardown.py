"""Ray Train has its workers leave their process group before it kills them. Under NCCL none can, once one has died.

Their own shutdown then waits behind that call until Ray Train gives up on it. So such a group is not asked to.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from raybootd.rayctl.work import names, patches

VARIABLES = {"RAYBOOTD_HASTENS_TEARDOWN": "1"}


def install() -> None:
    patches.on_import(names.TORCH_TEARDOWN, _hastened, "it waits for a group of which a worker has died")


def _has_dead_worker(group: Any) -> bool:
    status = getattr(group, names.LAST_POLL, lambda: None)()
    errors = status.errors.values() if status else ()
    return any(type(error).__name__ == names.DEAD_WORKER for error in errors)


def _hastened(tear_down: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(tear_down)
    def on_shutdown(self: Any, worker_group: Any, *args: Any, **options: Any) -> None:
        if names.TEARDOWN_VARIABLE in os.environ or not _has_dead_worker(worker_group):
            tear_down(self, worker_group, *args, **options)

    return on_shutdown
