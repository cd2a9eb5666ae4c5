"""verl's own start on Ray: its runtime environment, placement groups and worker group, and then Gloo between them."""

import json
import os

import ray
import torch
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray.base import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.trainer.constants_ppo import get_ppo_ray_runtime_env


@ray.remote
class Adder(Worker):
    @register(Dispatch.ONE_TO_ALL)
    def add(self):
        torch.distributed.init_process_group("gloo")
        total = torch.tensor([self.rank + 1])
        torch.distributed.all_reduce(total)
        return os.uname().nodename, total.item()


ray.init(runtime_env=get_ppo_ray_runtime_env(), log_to_driver=False)
pool = RayResourcePool([1, 1], use_gpu=False, max_colocate_count=1)
print(json.dumps(sorted(RayWorkerGroup(pool, RayClassWithInitArgs(Adder)).add())))
