"""Ray Train that saves only on Train's notice, and once: `long_train.py FOLDER LAST`.

It ends in the allocation numbered LAST. Each step is noted in FOLDER/steps.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

folder, last, allocation = Path(sys.argv[1]), int(sys.argv[2]), int(os.environ["RAYBOOTD_ALLOCATION"])


def train():
    first, saved, leads = 0, False, ray.train.get_context().get_world_rank() == 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as there:
            first = int(Path(there, "step").read_text())
    for step in range(first, first + 2 if allocation == last else sys.maxsize):
        time.sleep(2)
        if leads:
            with (folder / "steps").open("a") as notes:
                notes.write(f"{allocation} {step}\n")
        saves = ray.train.get_preemption_info() is not None and not saved
        saved |= saves
        with tempfile.TemporaryDirectory() as there:
            Path(there, "step").write_text(str(step + 1))
            ray.train.report({}, ray.train.Checkpoint.from_directory(there) if saves and leads else None)


DataParallelTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=2, placement_strategy="SPREAD"),
    run_config=ray.train.RunConfig("long", storage_path=str(folder)),
).fit()
print("trained")
