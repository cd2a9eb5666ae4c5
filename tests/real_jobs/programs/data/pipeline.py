"""Batch inference with Ray Data and a pool of actors, written to Parquet: `uv run pipeline.py OUTPUT`."""

import json
import os
import socket
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import ray

OUTPUT = Path(sys.argv[1])
BLOCKS, BATCH_SIZE = 60, 50


class Scorer:
    def __init__(self, seed):
        self.weights = np.random.default_rng(seed).normal(size=2)
        self.batches = 0

    def __call__(self, batch):
        time.sleep(0.25)  # stands for a larger model
        batch["score"] = np.tanh(self.weights[0] * batch["x"] + self.weights[1])
        self.batches += 1
        with (OUTPUT / "steps.jsonl").open("a") as log:
            log.write(
                json.dumps({"host": socket.gethostname(), "pid": os.getpid(), "step": self.batches}) + "\n"
            )
        return batch


ray.init()
ray.data.DataContext.get_current().wait_for_min_actors_s = 300
tables = [
    pa.table({"id": ids, "x": np.sin(ids)}) for ids in np.arange(BLOCKS * BATCH_SIZE).reshape(BLOCKS, -1)
]
(
    ray.data.from_arrow(tables)
    # No host has room for two of these actors.
    .map_batches(
        Scorer,
        fn_constructor_args=(7,),
        batch_size=BATCH_SIZE,
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=1.5,
    )
    .filter(lambda row: row["id"] % 3 != 0, num_cpus=0.5)
    .write_parquet(
        str(OUTPUT / "scores"), mode=ray.data.SaveMode.OVERWRITE, ray_remote_args={"num_cpus": 0.5}
    )
)
