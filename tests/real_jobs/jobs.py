"""The table of jobs. Each is a folder in programs/, which knows nothing of raybootd."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


def files(*names):
    """A reader of results: the content of each JSON file, and the digest of any other."""

    def read(file):
        content = file.read_bytes()
        return json.loads(content) if file.suffix == ".json" else hashlib.sha256(content).hexdigest()

    return lambda output: {name: read(output / name) for name in names}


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
    # The part of the result that a fault must not change, where the library cannot repeat all of it.
    after_fault: Callable[[dict], object] = lambda result: result


JOBS = [
    Job(
        name="finetune",
        command="python finetune.py {model} {output} --lr 0.0003",
        needs=("transformers", "accelerate"),
        preload="transformers.models.gpt2.modeling_gpt2,ray.train.huggingface.transformers",
        under_way=45,
        result=files("result.json", "model/model.safetensors"),
        faults=("killed_raylet", "lost_head"),
    ),
]
