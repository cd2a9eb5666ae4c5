"""The two classes of actor. All join one process group, in which the first trainer broadcasts its weights."""

import json
import os
import socket
import time
from pathlib import Path

import ray
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

VOCABULARY = 8


class Worker:
    def __init__(self, config, rank):
        self.config, self.rank, self.output = config, rank, Path(config.output)
        torch.manual_seed(int(os.environ["POLICY_SEED"]))
        self.policy = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY))

    def free_address(self):
        with socket.socket() as probe:
            probe.bind(("", 0))
            return f"tcp://{ray.util.get_node_ip_address()}:{probe.getsockname()[1]}"

    def join(self, address):
        dist.init_process_group("gloo", init_method=address, rank=self.rank, world_size=2 * self.config.nodes)
        self.trainers = dist.new_group(list(range(self.config.nodes)))

    def sync_weights(self):
        for parameter in self.policy.parameters():
            dist.broadcast(parameter.data, src=0)

    def log_step(self, step):
        with (self.output / "steps.jsonl").open("a") as log:
            log.write(json.dumps({"host": socket.gethostname(), "pid": os.getpid(), "step": step}) + "\n")


@ray.remote(num_cpus=1)
class Engine(Worker):
    @torch.no_grad()
    def generate(self, step):
        rollout = self.config.rollout
        generator = torch.Generator().manual_seed(step * 100 + self.rank)
        prompts = torch.randint(VOCABULARY, (rollout.prompts,), generator=generator)
        probabilities = self.policy(prompts).softmax(-1)
        responses = torch.multinomial(probabilities, rollout.samples, replacement=True, generator=generator)
        time.sleep(rollout.latency)
        self.log_step(step)
        return prompts, responses


@ray.remote(num_cpus=1)
class Trainer(Worker):
    def __init__(self, config, rank):
        super().__init__(config, rank)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=config.trainer.lr)
        self.history = []
        if (self.output / "checkpoint.pt").exists():
            weights, optimizer, self.history = torch.load(self.output / "checkpoint.pt")
            self.policy.load_state_dict(weights)
            self.optimizer.load_state_dict(optimizer)

    def update(self, step, rollout):
        """The right response to a token is the next one. A response's advantage is relative to its group."""
        prompts, responses = rollout
        rewards = (responses == (prompts[:, None] + 1) % VOCABULARY).float()
        advantages = rewards - rewards.mean(1, keepdim=True)
        loss = -(advantages * self.policy(prompts).log_softmax(-1).gather(1, responses)).mean()
        self.optimizer.zero_grad()
        loss.backward()
        for parameter in self.policy.parameters():
            dist.all_reduce(parameter.grad, group=self.trainers)
        self.optimizer.step()
        self.history.append({"loss": loss.item(), "reward": rewards.mean().item()})
        self.log_step(step)

    def steps_done(self):
        return len(self.history)

    def save_checkpoint(self):
        partial = self.output / "checkpoint.partial"
        torch.save((self.policy.state_dict(), self.optimizer.state_dict(), self.history), partial)
        partial.rename(self.output / "checkpoint.pt")

    def export(self):
        save_file(self.policy.state_dict(), self.output / "policy.safetensors")
        summary = {"history": self.history, "lr": self.config.trainer.lr, "threads": torch.get_num_threads()}
        (self.output / "result.json").write_text(json.dumps(summary))
