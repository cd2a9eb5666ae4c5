"""Naming the user of a job that was started under `exec` or `env`, in the job's metadata.

`raybootd.pth` calls `install` in every Python process that has the variable.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from raybootd.rayctl.work import names, patches

VARIABLE = "RAYBOOTD_EXEC_USER"
METADATA = "raybootd_user"


def variables(user: str) -> dict[str, str]:
    """For the environment of what `exec` and `env` start."""
    return {VARIABLE: user}


def install() -> None:
    mark = {METADATA: os.environ[VARIABLE]}

    def mark_driver(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def initialise(config: Any, *arguments: Any, **options: Any) -> None:
            original(config, *arguments, **options)
            config.metadata = mark | config.metadata

        return initialise

    def mark_submission(original: Callable[..., str]) -> Callable[..., str]:
        @functools.wraps(original)
        def submit_job(*arguments: Any, metadata: dict[str, str] | None = None, **options: Any) -> str:
            return original(*arguments, metadata=mark | (metadata or {}), **options)

        return submit_job

    without = "`raybootd jobs` cannot name this job's user"
    patches.on_import(names.JOB_CONFIG, mark_driver, without)
    patches.on_import(names.SUBMIT_JOB, mark_submission, without)
