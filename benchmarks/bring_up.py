"""Four hosts, from launch to a task done on each, and to all exited: `python -m benchmarks.bring_up [ROUNDS] [all]`.

With `all`, `ray symmetric-run` takes part too. It needs over a minute to exit, each time.
"""

import sys
import time
from pathlib import Path

from benchmarks.report import ratios, save, spreads
from tests.hosts import Net
from tests.releases import RELEASES, Installation, build

HOSTS = 4
RAY = str(Path(sys.executable).with_name("ray"))
HEAD = "10.77.0.10:6379"
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "benchmark"}
JOB = f"""
import ray, time
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
ray.init(address="auto")
while len(nodes := [node["NodeID"] for node in ray.nodes() if node["Alive"]]) < {HOSTS}:
    time.sleep(0.05)
task = ray.remote(lambda: None)
ray.get([task.options(scheduling_strategy=On(node, False)).remote() for node in nodes])
print("DONE", time.time(), flush=True)
"""
# Prints when the job's process has gone, whatever started it.
TIMED_JOB = ["sh", "-c", '"$0" -c "$1"; echo ENDED "$(date +%s.%N)"', "python", JOB]


def with_raybootd(net: Net, *options: object) -> list:
    return [host.start(host.program, "run", *net.peers, *options, "--", *TIMED_JOB) for host in net]


def floor(net: Net) -> list:
    """GCS and the raylets with their own agents, and nothing that Ray can do without."""
    return with_raybootd(net, "--head-args", "--include-dashboard=false --no-monitor")


def last_release(net: Net) -> list:
    """`measure` has installed it."""
    return with_raybootd(net)


def by_hand(net: Net) -> list:
    """Every `ray start` at once, and the job polling for its nodes. Nothing is stopped."""
    start = '"$0" start --head --node-ip-address 10.77.0.10 && exec "$@"'
    head = net[0].start("sh", "-c", start, RAY, *TIMED_JOB, env=TOKEN)
    return [
        head,
        *(
            host.start(RAY, "start", "--address", HEAD, "--node-ip-address", host.address, env=TOKEN)
            for host in net[1:]
        ),
    ]


def symmetric_run(net: Net) -> list:
    line = [RAY, "symmetric-run", "--address", HEAD, "--min-nodes", HOSTS]
    return [host.start(*line, "--", *TIMED_JOB, env=TOKEN) for host in net]


def measure(way) -> dict[str, float]:
    with Net(HOSTS) as net:
        net.env["PATH"] = f"{Path(RAY).parent}:{net.env['PATH']}"
        if way is last_release:
            files = build(RELEASES[-1], net.folder / "release")
            for host in net:
                Installation(host, files)
        began = time.time()
        processes = way(net)
        for process in processes:
            process.wait(300)
        exited = time.time()
        marks = {
            line.split()[0]: float(line.split()[1])
            for line in processes[0].out.splitlines()
            if line.startswith(("DONE", "ENDED"))
        }
        assert "DONE" in marks, net.transcript()
    return {
        "work done": marks["DONE"] - began,
        "all exited": exited - began,
        "end to exit": exited - marks["ENDED"],
    }


def main(rounds: int = 7, everyone: bool = False) -> None:
    ways = {
        "raybootd": with_raybootd,
        "by hand": by_hand,
        "floor": floor,
        "last release": last_release,
        "symmetric-run": symmetric_run,
    }
    found = {name: [] for name in ways if everyone or name != "symmetric-run"}
    for _ in range(rounds):
        for name, results in found.items():
            results.append(measure(ways[name]))
            print(name, results[-1], file=sys.stderr)
    # By hand, nothing is stopped.
    found["by hand"] = [{"work done": one["work done"]} for one in found["by hand"]]
    pairs = [("raybootd", other) for other in list(found)[1:]] + [("floor", "by hand")]
    compared = {f"{one} / {other}": ratios(found[one], found[other]) for one, other in pairs}
    save(
        "bring_up",
        {"seconds": {name: spreads(results) for name, results in found.items()}, "ratios": compared},
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]), everyone="all" in sys.argv)
