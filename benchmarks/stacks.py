"""How long `stacks` takes on 16 hosts, and what the watch for hangs costs a job: `python -m benchmarks.stacks`."""

import json
import sys
import time

from benchmarks.report import save, spread, spreads
from raybootd.core.work.watched import LOOK_PERIOD
from tests.hosts import NO_DASHBOARD, RAYBOOTD, Net, until

ROUNDS = 7
HOSTS = 16
# It is silent and touches no file, so the watch has to read a stack at every look. That is the dearest case.
JOB = """
import itertools, time, ray
ray.init()

@ray.remote
def train():
    for step in itertools.count():
        time.sleep(0.5)

ranks = [node["Labels"]["raybootd/rank"] for node in ray.nodes() if node["Alive"]]
ray.get([train.options(label_selector={"raybootd/rank": rank}).remote() for rank in ranks])
"""
# An agent's own time, and that of each py-spy that it has started.
CPU_SECONDS = "import sys, psutil; print(sum(psutil.Process(int(sys.argv[1])).cpu_times()[:4]))"
WINDOW = 4 * LOOK_PERIOD


def busy_workers(net: Net) -> int:
    groups = json.loads(net[0].raybootd("stacks", "--json").stdout)["groups"]
    return sum(group["count"] for group in groups if group["stack"]["where"].startswith("train "))


def time_stacks() -> dict:
    with Net(HOSTS) as net:
        net.serve(*NO_DASHBOARD, "--silence-timeout", "60s")
        net[0].start(RAYBOOTD, "exec", "--", sys.executable, "-c", JOB)
        until(lambda: busy_workers(net) == HOSTS, every=5)

        def seconds(command: str) -> float:
            began = time.perf_counter()
            net[0].raybootd(command)
            return time.perf_counter() - began

        rounds = [{command: seconds(command) for command in ("stacks", "status")} for _ in range(ROUNDS)]
    return {
        "seconds": spreads(rounds),
        "stacks / status": spread([r["stacks"] / r["status"] for r in rounds]),
    }


def cost_of_the_watch() -> dict:
    """The same job on one host, watched at each look, and not looked at since --progress tells its steps."""
    with Net(1) as watched, Net(1) as unwatched:
        watched.everywhere("run", *NO_DASHBOARD, "--", sys.executable, "-c", JOB)
        printing = JOB.replace("time.sleep(0.5)", "time.sleep(0.5); print('step', step)")
        unwatched.everywhere(
            "run", *NO_DASHBOARD, "--progress", "^step ", "--", sys.executable, "-c", printing
        )
        watched[0].raybootd("wait")
        unwatched[0].raybootd("wait")
        until(lambda: busy_workers(watched) == busy_workers(unwatched) == 1, every=2)
        agents = {"without steps": watched[0], "with steps": unwatched[0]}
        pids = {name: host.pid("agent") for name, host in agents.items()}

        def used() -> dict[str, float]:
            return {
                name: float(host.run(sys.executable, "-c", CPU_SECONDS, pids[name]).stdout)
                for name, host in agents.items()
            }

        rounds, before = [], used()
        for _ in range(ROUNDS):
            time.sleep(WINDOW)
            now = used()
            share = {name: (now[name] - before[name]) / WINDOW * 100 for name in agents}
            rounds.append(share | {"the watch": share["without steps"] - share["with steps"]})
            before = now
    return spreads(rounds)


if __name__ == "__main__":
    save("stacks", {f"on {HOSTS} hosts": time_stacks(), "percent of a core": cost_of_the_watch()})
