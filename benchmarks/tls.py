"""What encryption costs, on two hosts: `python -m benchmarks.tls [ROUNDS]`."""

import json
import sys
import time

from benchmarks.report import ratios, save, spreads
from tests.hosts import RAYBOOTD, Net

JOB = """
import json, time, psutil, ray
ray.init()
there = ray.remote(num_cpus=1, label_selector={"raybootd/rank": "1"})
nothing, large = there(lambda: None), there(lambda: bytes(100_000_000))
ray.get(nothing.remote())
found = {"work done": time.time()}
ray.get([nothing.remote() for _ in range(200)])
began = time.perf_counter()
ray.get([nothing.remote() for _ in range(2000)])
found["tasks a second"] = 2000 / (time.perf_counter() - began)
def cpu():
    (raylet,) = (process for process in psutil.process_iter(["name"]) if process.info["name"] == "raylet")
    return sum(raylet.cpu_times()[:2])
both = lambda: cpu() + ray.get(there(cpu).remote())
seconds, used = [], []
for _ in range(15):
    used.append(both())
    ray.wait([made := large.remote()], fetch_local=False)
    began = time.perf_counter()
    ray.wait([made], fetch_local=True)
    seconds.append(time.perf_counter() - began)
# The first fetches also fill the object stores' pages.
found["CPU seconds of both raylets for 100 MB"] = (both() - used[5]) / 10
print(json.dumps(found | {"seconds to fetch 100 MB": sorted(seconds[:5])[2]}))
"""


def measure(*options: str) -> dict[str, float]:
    with Net(2) as net:
        line = (
            *net.peers,
            "--head-args=--include-dashboard=false",
            *options,
            "--",
            sys.executable,
            "-c",
            JOB,
        )
        began, runs = time.time(), [host.start(RAYBOOTD, "run", *line) for host in net]
        assert [run.wait(180) for run in runs] == [0, 0], net.transcript()
        found = json.loads(runs[0].out.splitlines()[-1])
    return {"seconds to the first task": found.pop("work done") - began} | found


def main(rounds: int = 7) -> None:
    plain, encrypted = zip(*((measure("--no-tls"), measure()) for _ in range(rounds)), strict=True)
    save(
        "tls",
        {
            "without": spreads(plain),
            "with": spreads(encrypted),
            "with / without": ratios(encrypted, plain),
        },
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
