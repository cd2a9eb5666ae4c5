"""Jobs that hang, and healthy ones that look as if they did: `stalls.py SECONDS NAME...`.

Each healthy one lasts for SECONDS. A hang ends its attempt, and the next attempt goes on with the next name.
Every host has one rank of a Gloo group. The odd one is the last.
"""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

import ray

HANGS = ("deadlock", "skipped", "spin", "stopped", "init", "no_answer")
HEALTHY = ("silent", "saves", "compiles", "same_line", "half_idle", "same_task", "collectives")


def load_batch():
    lock = threading.Lock()
    with lock:
        lock.acquire()


def wait_for_flag(flag):
    while not flag:
        pass


def slow_step():
    time.sleep(1.5)


@ray.remote(num_cpus=0)
class Rank:
    def __init__(self):
        import torch.distributed

        self.steps, self.torch, self.group = 0, torch, torch.distributed

    def join(self, address, rank, size):
        self.group.init_process_group("gloo", init_method=address, rank=rank, world_size=size)

    def hang(self, how, is_odd):
        if is_odd and how == "skipped":
            return
        if is_odd and how == "deadlock":
            load_batch()
        if is_odd and how == "spin":
            wait_for_flag(False)
        if is_odd and how == "stopped":
            os.kill(os.getpid(), signal.SIGSTOP)
        self.group.all_reduce(self.torch.ones(1))

    def answer(self):
        threading.Event().wait()

    def silent(self, until):
        for _step in itertools.count():
            if time.time() > until:
                return
            sum(range(200_000))
            time.sleep(0.05)

    def saves(self, until):
        with tempfile.TemporaryFile(buffering=0) as file:
            while time.time() < until:
                os.pwrite(file.fileno(), bytes(100_000), 0)
                threading.Event().wait(0.5)

    def compiles(self, until):
        busy = "while :; do i=0; while [ $i -lt 99999 ]; do i=$((i+1)); done; sleep 1; done"
        subprocess.run(["timeout", f"{until - time.time():.1f}", "sh", "-c", busy])

    def same_line(self, until):
        while time.time() < until:
            self.steps += 1
            slow_step()

    def one_step(self):
        time.sleep(1.5)

    def collectives(self, until):
        while True:
            self.group.all_reduce(over := self.torch.tensor([float(time.time() > until)]))
            if over.item():
                return
            slow_step()

    def slows(self, until, is_odd):
        """From `until` on, the odd rank takes twice as long over a step."""
        for step in itertools.count():
            time.sleep(2 if is_odd and time.time() > until else 1)
            self.group.all_reduce(self.torch.ones(1))
            if is_odd:
                print("step", step, flush=True)


def play(name, seconds):
    nodes = sorted((n["Labels"]["raybootd/rank"] for n in ray.nodes() if n["Alive"]), key=int)
    ranks = [Rank.options(label_selector={"raybootd/rank": node}).remote() for node in nodes]
    ray.get([rank.__ray_ready__.remote() for rank in ranks])
    address = f"tcp://{os.environ['RAYBOOTD_HEAD_ADDRESS']}:{29500 + (*HANGS, *HEALTHY, 'slows').index(name)}"
    joining = ranks[:-1] if name == "init" else ranks
    joined = [rank.join.remote(address, number, len(ranks)) for number, rank in enumerate(joining)]
    if name != "init":
        ray.get(joined)
    print("began", name, time.time(), flush=True)
    until = time.time() + seconds
    if name == "init":
        ray.get(joined)
    elif name == "no_answer":
        ray.get(ranks[-1].answer.remote())
    elif name in HANGS:
        ray.get([rank.hang.remote(name, rank is ranks[-1]) for rank in ranks])
    elif name == "slows":
        ray.get([rank.slows.remote(until, rank is ranks[-1]) for rank in ranks])
    elif name == "half_idle":
        ray.get([ranks[-1].silent.remote(until), ranks[0].__ray_ready__.remote()])
    elif name == "same_task":
        while time.time() < until:
            ray.get(ranks[-1].one_step.remote())
    else:
        ray.get([getattr(rank, name).remote(until) for rank in ranks])


if __name__ == "__main__":
    seconds, *names = sys.argv[1:]
    hangs_so_far = [index + 1 for index, name in enumerate(names) if name in HANGS]
    ray.init()
    for name in names[[0, *hangs_so_far][int(os.environ["RAYBOOTD_ATTEMPT"])] :]:
        play(name, float(seconds))
