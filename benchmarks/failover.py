"""Moving a head that has a store, and what the relay costs: `python -m benchmarks.failover [ROUNDS]`."""

import json
import sys
import time

from benchmarks.report import save, spreads
from tests.hosts import RAYBOOTD, Net

# Prints the end of each pause of GCS, as a driver on another host sees it.
WATCH = """
import time, ray
from ray.experimental import internal_kv
ray.init()
print("watching", flush=True)
while True:
    began = time.time()
    internal_kv._internal_kv_put(b"key", b"value")
    if time.time() - began > 0.4:
        print("RESUMED", time.time(), flush=True)
    time.sleep(0.01)
"""
RATES = """
import json, sys, time, ray
from ray.experimental import internal_kv
ray.init(address=sys.argv[1])

def rate(count, work):
    began = time.perf_counter()
    for _ in range(count):
        work()
    return count / (time.perf_counter() - began)

@ray.remote(num_cpus=0)
class Empty:
    pass

print(json.dumps({
    "KV writes": rate(1500, lambda: internal_kv._internal_kv_put(b"key", b"value")),
    "KV reads": rate(3000, lambda: internal_kv._internal_kv_get(b"key")),
    "actors": rate(6, lambda: ray.get(Empty.remote().__ray_ready__.remote())),
}))
"""


def pause(watcher, fault) -> float:
    """From the fault to the end of the last pause that follows it."""
    began = time.time()
    fault()
    watcher.host.raybootd("wait", "--nodes", "3")
    time.sleep(3)
    ends = [float(line.split()[1]) for line in watcher.out.splitlines() if line.startswith("RESUMED")]
    assert watcher.running, watcher.err
    return min((end - began for end in ends if end > began), default=0.0)


def one_round() -> tuple[dict[str, float], dict[str, float]]:
    with Net(4) as net:
        net.serve("--head-store", net.folder / "store")
        host, drive = net[3], ("exec", "--", sys.executable, "-c")
        relay = host.status()["ray_address"]
        direct = json.loads(net.login.raybootd("status", "--json", *net.peers).stdout)["ray_address"]
        assert direct != relay
        time.sleep(5)
        rates = [
            json.loads(host.raybootd(*drive, RATES, address).stdout)
            for address in (relay, direct, direct, relay)
        ]
        ratios = {key: (rates[0][key] + rates[3][key]) / (rates[1][key] + rates[2][key]) for key in rates[0]}

        watcher = host.start(RAYBOOTD, *drive, WATCH)
        watcher.says("watching")
        agent = host.pid("agent")
        seconds = {"agent restarted": pause(watcher, lambda: host.signal(agent, 9))}
        seconds["handover"] = pause(watcher, lambda: host.raybootd("handover"))
        net.until_ready(asked=3)
        seconds["power-off"] = pause(watcher, lambda: (net[1].power_off(), net.until_ready(asked=3, nodes=3)))
    return seconds, ratios


def main(rounds: int = 7) -> None:
    seconds, ratios = zip(*(one_round() for _ in range(rounds)), strict=True)
    save("failover", {"seconds until GCS answers": spreads(seconds), "rate, relay / direct": spreads(ratios)})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
