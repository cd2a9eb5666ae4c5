"""Ray Train on every node, resuming from its last checkpoint when raybootd runs it again.

raybootd run --retries 2 -- python train.py /shared/runs
sbatch --time=4:00:00 resilient.sbatch python train.py /shared/runs 1000000
"""

import os
import sys
import tempfile
from pathlib import Path

import ray.train
import torch
from ray.train.torch import TorchConfig, TorchTrainer, prepare_model

STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 6
SAVE_EVERY = 1000
# Older Rays give no notice.
has_notice = getattr(ray.train, "get_preemption_info", lambda: None)


def train():
    torch.manual_seed(0)
    model, first = torch.nn.Linear(4, 1), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, first = torch.load(Path(folder, "state.pt"))
            model.load_state_dict(weights)
    shared, inputs = prepare_model(model), torch.randn(64, 4)
    optimizer = torch.optim.SGD(shared.parameters(), lr=0.1)
    for step in range(first, STEPS):
        optimizer.zero_grad()
        loss = (shared(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        # Before an allocation ends, raybootd drains its nodes, and waits for the next checkpoint.
        if has_notice() or (step + 1) % SAVE_EVERY == 0 or step + 1 == STEPS:
            with tempfile.TemporaryDirectory() as folder:
                torch.save((model.state_dict(), step + 1), Path(folder, "state.pt"))
                saves = ray.train.get_context().get_world_rank() == 0
                checkpoint = ray.train.Checkpoint.from_directory(folder) if saves else None
                ray.train.report({"loss": loss.item(), "began at": first}, checkpoint)


result = TorchTrainer(
    train,
    torch_config=TorchConfig(backend="gloo"),
    scaling_config=ray.train.ScalingConfig(
        num_workers=int(os.environ.get("RAYBOOTD_NODE_COUNT", 3)), placement_strategy="SPREAD"
    ),
    # A run of the same name and folder goes on where the last one ended.
    run_config=ray.train.RunConfig("example", storage_path=sys.argv[1]),
).fit()
print("trained:", result.metrics)
