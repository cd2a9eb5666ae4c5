"""PPO on CartPole with an env runner on each of two hosts: `python cartpole.py OUTPUT`.

Run again with the same OUTPUT, it resumes from its last checkpoint.
"""

import json
import os
import socket
import sys
from pathlib import Path

import torch
from ray.rllib.algorithms.ppo import PPOConfig
from safetensors.torch import save_file

OUTPUT = Path(sys.argv[1])
ITERATIONS = 10


def log_step(step):
    with (OUTPUT / "steps.jsonl").open("a") as log:
        log.write(json.dumps({"host": socket.gethostname(), "pid": os.getpid(), "step": step}) + "\n")


torch.set_num_threads(1)
config = (
    PPOConfig()
    .environment("CartPole-v1")
    .env_runners(num_env_runners=2, num_cpus_per_env_runner=2)
    .training(lr=0.003, train_batch_size_per_learner=600, minibatch_size=100, num_epochs=4)
    .rl_module(model_config={"fcnet_hiddens": [32]})
    .callbacks(on_sample_end=lambda **_: log_step(0))
    .debugging(seed=0)
)
algo = config.build_algo()
history = []
if checkpoints := sorted(OUTPUT.glob("checkpoint-*")):
    algo.restore_from_path(str(checkpoints[-1]))
    history = json.loads((checkpoints[-1] / "history.json").read_text())

while algo.iteration < ITERATIONS:
    result = algo.train()
    history.append(
        {
            "iteration": result["training_iteration"],
            "env steps": int(result["env_runners"]["num_env_steps_sampled"]),
            "return": float(result["env_runners"]["episode_return_mean"]),
            "loss": float(result["learners"]["default_policy"]["total_loss"]),
        }
    )
    log_step(algo.iteration)
    partial = Path(algo.save_to_path(str(OUTPUT / "partial")))
    (partial / "history.json").write_text(json.dumps(history))
    partial.rename(OUTPUT / f"checkpoint-{algo.iteration:03}")

save_file(algo.get_module().state_dict(), OUTPUT / "policy.safetensors")
(OUTPUT / "result.json").write_text(json.dumps(history))
algo.stop()
