"""From a fault until a restartable actor answers elsewhere, beside plain Ray: `python -m benchmarks.recovery [ROUNDS]`."""

import sys
import time

from benchmarks.bring_up import HEAD, RAY, TOKEN
from benchmarks.report import ratios, save, spreads
from tests.hosts import RAYBOOTD, Net

SEAT = """--resources={"seat":1}"""
WATCH = """
import os, time, ray
ray.init(address="auto")
while ray.cluster_resources().get("seat", 0) < 2:
    time.sleep(0.1)

@ray.remote(max_restarts=-1, max_task_retries=-1, resources={"seat": 1})
class Service:
    def host(self):
        return os.uname().nodename

service = Service.remote()
print("ON", first := ray.get(service.host.remote()), flush=True)
while ray.get(service.host.remote()) == first:
    time.sleep(0.02)
print("MOVED", time.time(), flush=True)
"""


def with_raybootd(net: Net):
    for host in net:
        host.start(RAYBOOTD, "serve", *net.peers, *([f"--ray-args='{SEAT}'"] if host.index else []))
    net[0].raybootd("wait")
    return net[0].start(RAYBOOTD, "exec", "--", sys.executable, "-c", WATCH)


def plain_ray(net: Net):
    for host in net:
        role = ["--address", HEAD, SEAT] if host.index else ["--head"]
        host.start(RAY, "start", *role, "--node-ip-address", host.address, env=TOKEN).wait()
    return net[0].start(sys.executable, "-c", WATCH, env=TOKEN)


def measure(way, fault: str) -> float:
    with Net(3) as net:
        watcher = way(net)
        watcher.says("ON node")
        victim = net[int(watcher.out.split("ON node")[1][0])]
        raylet = victim.pid("raylet")
        time.sleep(6)  # past the delay before Ray's first health check of a new node
        began = time.time()
        victim.power_off() if fault == "power-off" else victim.signal(raylet, 9)
        watcher.says("MOVED", timeout=200)
        return float(watcher.out.split("MOVED")[1].split()[0]) - began


def main(rounds: int = 7) -> None:
    ours, theirs = [{} for _ in range(rounds)], [{} for _ in range(rounds)]
    for number in range(rounds):
        for fault in ("raylet killed", "power-off"):
            ours[number][fault], theirs[number][fault] = (
                measure(with_raybootd, fault),
                measure(plain_ray, fault),
            )
    seconds = {"raybootd": spreads(ours), "plain Ray": spreads(theirs)}
    save("recovery", {"seconds": seconds, "plain Ray / raybootd": ratios(theirs, ours)})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
