"""Forwards its whole environment, as NeMo RL does. Prints what node1's worker has, and which cluster its child joins."""

import json
import os
import subprocess
import sys

import ray


@ray.remote(num_cpus=0, label_selector={"raybootd/name": "node1"})
def look():
    child = "import ray; ray.init(); print(len(ray.nodes()))"
    return dict(os.environ), subprocess.check_output([sys.executable, "-c", child], text=True).split()[-1]


ray.init(runtime_env={"env_vars": {**os.environ, "MINE": "kept", "no_proxy": "changed"}}, log_to_driver=False)
print(json.dumps(ray.get(look.remote())))
