"""The table of jobs. Each is a folder in programs/, which knows nothing of raybootd."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet


def files(*names):
    """A reader of results: the content of each JSON file, and the digest of any other."""

    def read(file):
        content = file.read_bytes()
        return json.loads(content) if file.suffix == ".json" else hashlib.sha256(content).hexdigest()

    return lambda output: {name: read(output / name) for name in names}


def parquet_rows(name):
    """A reader of results: every row in a folder, by id. Ray Data promises neither an order nor the files' names."""

    def read(output):
        return {"rows": pyarrow.parquet.read_table(output / name).sort_by("id").to_pylist()}

    return read


def ppo_invariants(result):
    """RLlib's checkpoints hold neither the environments' state nor the samplers' random state, so a restored run sees
    other episodes. It must still do each iteration once, on a full batch, and learn."""
    history = result["result.json"]
    return {
        "iterations": [(entry["iteration"], entry["env steps"]) for entry in history],
        "finite": all(math.isfinite(entry["loss"]) for entry in history),
        "learnt": history[-1]["return"] > 1.5 * history[0]["return"],
    }


@dataclass(frozen=True, kw_only=True)
class Job:
    # Its folder in programs/. It is launched in a copy of that.
    name: str
    # The launch line. {output} is an empty folder that all hosts share, and {model} is a GPT-2's folder.
    command: str
    # The packages without which its tests skip.
    needs: tuple[str, ...]
    # What its user would give to --preload.
    preload: str
    # Its processes append {"host", "pid", "step"} to {output}/steps.jsonl. It is under way, with a checkpoint
    # if it makes any, once a process on a host other than the head has logged this many steps.
    under_way: int
    # Reads its result from {output}, as JSON data.
    result: Callable[[Path], dict]
    # The faults that strike one run of it, in order. Before each, it is under way again.
    faults: tuple[str, ...]
    # The hosts that it works on, with two CPUs each. A run with faults also has a spare.
    hosts: int = 2
    # Whether it goes on from a checkpoint after a fault. To start over would give the same result, so that is checked.
    resumes: bool = True
    # Whether its restart must be warm. Each fault then waits for the twins, and the job is paused until they are ready.
    warm: bool = True
    # The part of the result that a fault must not change, where the library cannot repeat all of it.
    after_fault: Callable[[dict], object] = lambda result: result


JOBS = [
    Job(
        name="finetune",
        command="python finetune.py {model} {output} --lr 0.0003",
        needs=("transformers", "accelerate"),
        preload="transformers.models.gpt2.modeling_gpt2,ray.train.huggingface.transformers,ray.train.torch",
        under_way=45,
        result=files("result.json", "model/model.safetensors"),
        faults=("killed_raylet", "lost_head"),
    ),
    Job(
        name="lightning",
        command="python -m classifier.train {output} --lr 0.01",
        needs=("lightning", "loguru", "safetensors"),
        preload="ray.train.lightning,loguru",
        under_way=4,
        result=files("result.json", "model.safetensors"),
        faults=("killed_raylet",),
    ),
    Job(
        name="tune",
        command="bash sweep.sh {output}",
        needs=(),
        preload="ray.tune",
        under_way=6,
        result=files("result.json"),
        faults=("lost_worker",),
    ),
    Job(
        name="data",
        command="uv run --offline --no-project pipeline.py {output}",
        needs=("uv",),
        preload="ray.data",
        under_way=5,
        result=parquet_rows("scores"),
        faults=("killed_raylet",),
        resumes=False,
        warm=False,
    ),
    Job(
        name="serve",
        command="python ensemble.py {output}",
        needs=(),
        preload="fastapi",
        under_way=5,
        result=files("result.json"),
        faults=("killed_raylet",),
        resumes=False,
        warm=False,
    ),
    Job(
        name="rllib",
        command="python cartpole.py {output}",
        needs=("gymnasium", "safetensors"),
        preload="ray.rllib.algorithms.ppo",
        under_way=4,
        result=files("result.json", "policy.safetensors"),
        faults=("lost_head",),
        after_fault=ppo_invariants,
    ),
    Job(
        name="rl_loop",
        command="python -m grpo.main output={output} trainer.lr=0.05",
        needs=("hydra", "safetensors"),
        preload="torch,torch._dynamo,omegaconf",
        under_way=7,
        result=files("result.json", "policy.safetensors"),
        faults=("lost_worker",),
    ),
]
