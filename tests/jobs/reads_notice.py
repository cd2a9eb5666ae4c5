"""A Ray Train job on node1 that works until it is told that its node will go, and prints the seconds that it has."""

import sys
import time
from pathlib import Path

import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

folder = Path(sys.argv[1])


def train():
    (folder / "training").touch()
    while (notice := ray.train.get_preemption_info()) is None:
        time.sleep(0.2)
    (folder / "seconds").write_text(str(notice.deadline_ms / 1000 - time.time()))


scaling = ray.train.ScalingConfig(num_workers=1, label_selector={"raybootd/name": "node1"})
DataParallelTrainer(
    train, scaling_config=scaling, run_config=ray.train.RunConfig(storage_path=str(folder))
).fit()
