"""Gives several of the patches something to do, on two hosts: `patched.py FOLDER`. It ends with an exception."""

import asyncio
import os
import sys
import time
from pathlib import Path

import ray

folder = Path(sys.argv[1])
ON_NODE1 = {"raybootd/name": "node1"}


@ray.remote(num_cpus=0, label_selector=ON_NODE1)
def own_address():
    return os.environ["VLLM_HOST_IP"]


@ray.remote(num_cpus=0)
class Rollouts:
    async def wait_for_prompts(self):
        await asyncio.Event().wait()


@ray.remote(num_cpus=0)
def stranded():
    if os.uname().nodename == "node1":
        (folder / "began").touch()
        time.sleep(3600)
    return os.uname().nodename


ray.init(runtime_env={"env_vars": dict(os.environ)})
print("ADDRESS", ray.get(own_address.remote()), flush=True)
rollouts = Rollouts.options(label_selector={"raybootd/name": "node0"}).remote()
waiting = rollouts.wait_for_prompts.remote()
node1 = next(node["NodeID"] for node in ray.nodes() if node["NodeManagerAddress"].endswith(".11"))
preferably = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node1, soft=True)
print("RAN ON", ray.get(stranded.options(scheduling_strategy=preferably).remote()), flush=True)
raise ValueError("the loss is NaN")
