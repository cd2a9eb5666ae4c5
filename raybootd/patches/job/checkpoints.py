"""Under --requeue, Ray Train's controller notes in GCS when it has recorded a checkpoint. Ray tells that nowhere."""

import contextlib
import os
import time
from types import ModuleType
from typing import Any

from raybootd.core.protocol.ray_names import CHECKPOINTS_NAMESPACE
from raybootd.patches import wrapping
from raybootd.patches.table import Patch

CALLBACKS = "RAY_TRAIN_CALLBACKS"
_CLASS = "CheckpointNote"


def install(patch: Patch) -> None:
    def register(_: ModuleType) -> None:
        """Ray Train raises for a callback that it cannot import, so only a process that has made it names it."""
        __getattr__(_CLASS)
        named = dict.fromkeys([*os.environ.get(CALLBACKS, "").split(","), f"{__name__}.{_CLASS}"])
        os.environ[CALLBACKS] = ",".join(filter(None, named))

    wrapping.on_import(patch, patch.targets[0].partition(":")[0], register)


def __getattr__(name: str) -> type:
    """Make the callback. A local class is pickled whole, and so works in a controller whose Python lacks raybootd."""
    if name != _CLASS:
        raise AttributeError(name)
    from ray.train.v2._internal.execution.callback import ReportCallback

    class CheckpointNote(ReportCallback):  # type: ignore[misc]
        def after_report(self, training_report: Any = None, *_: object, **__: object) -> None:
            with contextlib.suppress(Exception):  # the training must not fail for this
                from ray import get_runtime_context
                from ray.experimental.internal_kv import _internal_kv_put

                if training_report.checkpoint:
                    job = get_runtime_context().get_job_id()
                    _internal_kv_put(job, str(time.time()), namespace=CHECKPOINTS_NAMESPACE)

    return CheckpointNote
