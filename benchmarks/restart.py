"""A real Transformers fine-tune's time without a step after a killed raylet: `python -m benchmarks.restart [ROUNDS]`.

Each contender has a cluster of three hosts, on two of which the job runs, and gets ROUNDS faults. The job pauses
for half a second after each step, and so leaves the cores free as it would on a GPU.
"""

import json
import sys
import time

from benchmarks import goodput
from benchmarks.report import ratios, save, spreads
from tests.hosts import Net, until
from tests.real_jobs import harness
from tests.real_jobs.jobs import JOBS

(JOB,) = (job for job in JOBS if job.name == "finetune")
PATIENCE = 600


class FineTune:
    """The job's own logs, in place of those of the goodput benchmark's job."""

    def __init__(self, net: Net) -> None:
        self.output = net.folder / "output"
        self.output.mkdir()
        script = harness.PROGRAMS / JOB.name / "finetune.py"
        options = ("--steps", "1000000", "--save-steps", "10", "--pause", "0.5", "--max-failures", "-1")
        super().__init__(net, script, harness.model_folder(net), self.output, *options)

    def log(self, name: str) -> list[dict]:
        file = self.output / f"{name}.jsonl"
        lines = file.read_text().splitlines(keepends=True) if file.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def steps(self) -> list[dict]:
        return self.log("steps")

    def kill_a_raylet(self) -> dict[str, float]:
        until(lambda: len(self.steps()) > 30, PATIENCE, every=1)
        self.settle()
        old = {(step["host"], step["pid"]) for step in self.steps()}
        victim = next(step["host"] for step in reversed(self.steps()) if step["host"] != self.head().name)
        pid = (host := self.net[int(victim[4:])]).pid("raylet")
        killed = float(host.sh(f"kill -KILL {pid}; date +%s.%N"))

        def first_new_step() -> dict | None:
            return next((step for step in self.steps() if (step["host"], step["pid"]) not in old), None)

        first = until(first_new_step, PATIENCE, every=1)
        # The last worker to reach each stage.
        reached = {one["stage"]: one["time"] for one in self.log("stages")}
        lost, loading = first["time"] - killed, reached["checkpoint loaded"] - reached["loading model"]
        return {"in all": lost, "apart from its own loading": lost - loading}


class NoFlag(FineTune, goodput.UnderRaybootd):
    flags = ()


class Preloaded(NoFlag):
    flags = ("--preload", JOB.preload)


class TunedRay(FineTune, goodput.TunedRay):
    variables = goodput.TunedRay.variables | {"RAY_preload_python_modules": JOB.preload}


CONTENDERS = {"raybootd --preload": Preloaded, "raybootd": NoFlag, "Ray, tuned": TunedRay}


def main(rounds: int = 3) -> None:
    found, megabytes = {}, {}
    for name, kind in CONTENDERS.items():
        with Net(3) as net:
            began, trial = time.monotonic(), kind(net)
            try:
                found[name] = [trial.kill_a_raylet() for _ in range(rounds)]
            except AssertionError:
                sys.exit(net.transcript())
            megabytes[name] = round(trial.twins_megabytes)
            print(name, found[name], f"in {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
    compared = {f"{name} / Ray, tuned": ratios(found[name], found["Ray, tuned"]) for name in list(found)[:2]}
    seconds = {name: spreads(results) for name, results in found.items()}
    save("restart", {"seconds from the kill": seconds, "ratios": compared, "twins' MB on a host": megabytes})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
