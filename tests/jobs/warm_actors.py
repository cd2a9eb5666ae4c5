"""For each line of its input, a JSON list of [class, options, code], makes those actors at once and prints what each sees.

The code runs in the actor, and may set `result`. A line `task` runs a plain task, and `kill` ends the actors.
"""

import json
import os
import sys
import time

import ray
from portrait import portrait


class Trainer:
    def run(self, code):
        names = {"portrait": portrait, "result": None}
        began = getattr(sys.modules.get("slow"), "BEGAN", None)
        exec(code, names)
        return {"pid": os.getpid(), "result": names["result"], "slow began": began}


class Engine(Trainer):
    pass


ray.init(runtime_env={"env_vars": {"SLOW_SETTING": "of the job"}}, log_to_driver=False)
actors = []
for line in sys.stdin:
    asked = time.time()
    if line == "task\n":
        seen = [ray.get(ray.remote(lambda: {"pid": os.getpid(), "result": "slow" in sys.modules}).remote())]
    elif line == "kill\n":
        seen, actors = [ray.kill(actor) for actor in actors], []
    else:
        wanted = json.loads(line)
        made = [ray.remote(globals()[name]).options(**options).remote() for name, options, _ in wanted]
        seen = ray.get([actor.run.remote(code) for actor, (*_, code) in zip(made, wanted, strict=True)])
        seen = [one | {"early": (one.pop("slow began") or asked) < asked} for one in seen]
        actors += made
    print("SEEN", json.dumps(seen), flush=True)
