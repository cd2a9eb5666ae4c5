"""Ray Train on two hosts without end: `steady_train.py FOLDER`.

Each step is noted in FOLDER/steps, and each stage of a restart in FOLDER/stages.
A worker fails as it would on a lost GPU while FOLDER/gpus-of-HOST/lost exists, and hangs once for FOLDER/hang-HOST.
"""

import itertools
import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import ray.train
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.v2._internal.execution.callback import WorkerGroupCallback

STEP_SECONDS = 0.5


def note_stage(name, folder=sys.argv[1]):
    with Path(folder, "stages").open("a") as stages:
        print(time.time(), name, file=stages)


class Stages(WorkerGroupCallback):
    def before_worker_group_shutdown(self, *_):
        note_stage("teardown")

    def before_worker_group_start(self, *_):
        note_stage("workers")


def train(config):
    import torch
    import torch.distributed as dist

    folder, host = Path(config["folder"]), os.uname().nodename
    weights, first, hosts = torch.zeros(1000), 0, [None, None]
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as saved:
            weights, first = torch.load(Path(saved, "state.pt"))
    dist.all_gather_object(hosts, host)
    note_stage("step")
    for step in itertools.count(first):
        if (folder / f"gpus-of-{host}" / "lost").exists():
            raise RuntimeError("CUDA error: unspecified launch failure")
        if (hang := folder / f"hang-{host}").exists():
            hang.unlink()
            threading.Event().wait()
        time.sleep(STEP_SECONDS)
        dist.all_reduce(gradient := torch.ones(1000))
        weights += gradient
        with tempfile.TemporaryDirectory() as saved:
            torch.save((weights, step + 1), Path(saved, "state.pt"))
            leads = dist.get_rank() == 0
            ray.train.report({}, ray.train.Checkpoint.from_directory(saved) if leads else None)
        if leads:
            with (folder / "steps").open("a") as steps:
                note = {"time": time.time(), "step": step, "hosts": hosts, "began at": [first, os.getpid()]}
                print(json.dumps(note), file=steps)


note_stage("driver")
TorchTrainer(
    train,
    train_loop_config={"folder": sys.argv[1]},
    torch_config=TorchConfig(backend="gloo"),
    scaling_config=ray.train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD"),
    run_config=ray.train.RunConfig(
        "steady",
        storage_path=sys.argv[1],
        callbacks=[Stages()],
        failure_config=ray.train.FailureConfig(max_failures=-1),
        checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
    ),
).fit()
