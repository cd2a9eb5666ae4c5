"""Makes one more actor for each line `CLASS CPUS` of its input, and prints that actor's portrait."""

import json
import os
import sys
import time

import ray
from portrait import portrait


class Trainer:
    def look(self):
        began, seen = time.time(), portrait()
        return seen | {"pid": os.getpid(), "early": began > sys.modules["slow"].BEGAN}


class Stranger(Trainer):
    pass


ray.init(runtime_env={"env_vars": {"SLOW_SETTING": "of the job"}}, log_to_driver=False)
actors = []
for line in sys.stdin:
    name, cpus = line.split()
    actors.append(ray.remote(num_cpus=int(cpus))(globals()[name]).remote())
    print(json.dumps(ray.get(actors[-1].look.remote())), flush=True)
