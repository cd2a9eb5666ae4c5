"""Calls an actor that Ray does not restart, on one node, until a file exists: `calling.py NODE FILE`."""

import os
import sys
import time
from pathlib import Path

import ray


# Under plain Ray too, a call that has been cut off for 20 s fails unless it may be sent again.
@ray.remote(num_cpus=0, max_task_retries=-1, label_selector={"raybootd/name": sys.argv[1]})
class Worker:
    def pid(self):
        return os.getpid()


ray.init()
worker = Worker.remote()
first = ray.get(worker.pid.remote())
print("working", flush=True)
while not Path(sys.argv[2]).exists():
    ray.get(worker.pid.remote())
    time.sleep(0.1)
if ray.get(worker.pid.remote()) == first:
    print("it is still the same actor")
