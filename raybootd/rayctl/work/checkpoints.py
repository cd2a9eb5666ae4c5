"""Under --requeue, Ray Train's controller notes in GCS when it has recorded a checkpoint. Ray tells that nowhere."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from raybootd.rayctl.work import names, patches

VARIABLES = {"RAYBOOTD_NOTES_CHECKPOINTS": "1"}
# Its keys are Ray's ids of jobs, and its values wall times.
NAMESPACE = "raybootd-checkpoints"


def install() -> None:
    patches.on_import(names.REGISTER_CHECKPOINT, _noting, "a job that has saved still waits out its grace")


def _noting(register: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(register)
    def register_and_note(*args: Any, **options: Any) -> Any:
        result = register(*args, **options)
        with contextlib.suppress(Exception):  # the training must not fail for this
            job = sys.modules["ray"].get_runtime_context().get_job_id()
            module, _, put = names.PYTHON_KV_PUT.partition(":")
            getattr(sys.modules[module], put)(job, str(time.time()), namespace=NAMESPACE)
        return result

    return register_and_note


def time_of(value: bytes | None) -> float | None:
    with contextlib.suppress(ValueError):
        return float(value or b"")
    return None
