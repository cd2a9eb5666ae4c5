"""Trying --preload as a worker would: `python -m raybootd.patches.job.warm.check`. Its last line says what failed."""

import os
import sys

from raybootd import patches
from raybootd.patches.job.warm import imports


def problem() -> str:
    modules = imports.preload()
    for count, module in enumerate(modules, 1):
        os.environ[patches.PRELOAD] = ",".join(modules[:count])
        try:
            imports.in_worker(threads=1)
            imports.import_all([module])
        except imports.Failed as error:
            return str(error)
        if imports.has_started_gpu():
            return f"importing {module} starts CUDA before Ray has chosen an actor's GPUs, so leave it out"
    return ""


if __name__ == "__main__":
    found = problem()
    print(f"\n{' '.join(found.split())}", file=sys.__stdout__, flush=True)
    os._exit(bool(found))  # a module's threads and exit handlers are not waited for
