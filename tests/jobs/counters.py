"""Detached counters, one on each node named. Each call counts up, and prints `{node: [pid, count]}`.

`make NODE...` creates them, and `keep NODE...` those that are missing.
`call NODE...` calls them, `kill NODE...` ends them, and `loop NODE` calls for ever.
"""

import json
import os
import subprocess
import sys
import time

import ray


@ray.remote(num_cpus=0)
class Counter:
    def __init__(self):
        self.count = 0
        self.escaped = subprocess.Popen(["sleep", "77777"], start_new_session=True, env={"PATH": os.defpath})

    def bump(self):
        self.count += 1
        return os.getpid(), self.count


ray.init(namespace="tests", log_to_driver=False)
verb, *names = sys.argv[1:]
if verb in ("make", "keep"):
    for name in names:
        where = {"raybootd/name": name, "raybootd/bare-head": "!true"}
        Counter.options(
            name=name, lifetime="detached", label_selector=where, get_if_exists=verb == "keep"
        ).remote()
while verb == "loop":
    print("count", ray.get(ray.get_actor(names[0]).bump.remote())[1], flush=True)
    time.sleep(0.3)
answers = {name: ray.get(ray.get_actor(name).bump.remote(), timeout=60) for name in names}
if verb == "kill":
    for name in names:
        ray.kill(ray.get_actor(name))
print(json.dumps(answers))
