"""What an idle worker costs, and how quick the commands are: `python -m benchmarks.at_rest`."""

import json
import sys
import time

from benchmarks.bring_up import RAY
from benchmarks.report import medians, save, spreads
from tests.hosts import RAYBOOTD, Net

IDLE = 30
COST = f"""
import json, sys, time, psutil
both = [psutil.Process(int(pid)) for pid in sys.argv[1:]]
def cpu():
    files = [f"/proc/{{p.pid}}/task/{{t.id}}/schedstat" for p in both for t in p.threads()]
    return sum(int(open(file).read().split()[0]) for file in files) / 1e9
before = cpu()
time.sleep({IDLE})
memory = [p.memory_full_info() for p in both]
print(json.dumps({{"percent of a core": (cpu() - before) / {IDLE} * 100,
    "resident MB": sum(m.rss for m in memory) / 2**20, "proportional MB": sum(m.pss for m in memory) / 2**20}}))
"""
TIMES = """
import json, subprocess, sys, time
lines = json.loads(sys.argv[1])
def once(line):
    began = time.perf_counter()
    subprocess.run(line, check=True, capture_output=True)
    return time.perf_counter() - began
rounds = [{name: once(line) for name, line in lines.items()} for _ in range(9)]
print(json.dumps(rounds))
"""


def main() -> None:
    with Net(4) as net:
        keeper = net.serve()[3]
        host = net[3]
        time.sleep(5)
        cost = json.loads(host.run(sys.executable, "-c", COST, keeper.pid, host.pid("agent")).stdout)
        lines = {"python -c pass": [sys.executable, "-c", "pass"], "ray status": [RAY, "status"]}
        lines |= {"raybootd status": [RAYBOOTD, "status"], "raybootd --help": [RAYBOOTD, "--help"]}
        rounds = json.loads(
            host.raybootd("exec", "--", sys.executable, "-c", TIMES, json.dumps(lines)).stdout
        )
    with Net(16) as net:
        began = time.monotonic()
        assert {doctor.wait() for doctor in [host.start(RAYBOOTD, "doctor", *net.peers) for host in net]} == {
            0
        }
        doctor = round(time.monotonic() - began, 1)
    pairs = [
        ("raybootd status", "python -c pass"),
        ("raybootd --help", "python -c pass"),
        ("ray status", "raybootd status"),
    ]
    ratios = spreads(
        [{f"{one} / {other}": found[one] / found[other] for one, other in pairs} for found in rounds]
    )
    figures = {"keeper and agent": medians([cost]), "seconds": spreads(rounds), "ratios": ratios}
    save("at_rest", figures | {"seconds for raybootd doctor on 16 hosts": doctor})


if __name__ == "__main__":
    main()
