"""Work of every kind on one node: `stranded.py NODE FOLDER`. Each kind says where it begins, and where it has ended.

On that node the work holds the GIL until FOLDER/go exists. Anywhere else it ends at once.
"""

import ctypes
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

victim, folder = sys.argv[1], Path(sys.argv[2])


def work(kind):
    with (folder / "began").open("a") as log:
        print(kind, socket.gethostname(), file=log)
    if socket.gethostname() == victim:
        ctypes.PyDLL(None).system(f"until [ -e {folder}/go ]; do sleep 0.5; done".encode())
    return socket.gethostname()


def on(name):
    while True:
        for node in ray.nodes():
            if (
                node["Alive"]
                and node["NodeManagerHostname"] == name
                and "raybootd/bare-head" not in node["Labels"]
            ):
                return {
                    "num_cpus": 0,
                    "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=True),
                }
        time.sleep(0.5)


def task():
    return ray.get(ray.remote(work).options(**there).remote("task"))


def nested():
    outer = ray.remote(lambda: ray.get(ray.remote(work).options(**there).remote("nested")))
    return ray.get(outer.options(**on(socket.gethostname())).remote())


def actor():
    class Actor:
        def call(self):
            return work("actor")

    # Ray places an actor that asks for nothing at random, whatever its soft affinity says.
    options = there | {"num_cpus": 0.01, "max_restarts": 1, "max_task_retries": 1}
    made = ray.remote(Actor).options(**options).remote()
    return ray.get(made.call.remote())


def stored():
    """A large result stays on its node until it is fetched."""
    large = ray.remote(lambda: (socket.gethostname(), bytes(1 << 20))).options(**there).remote()
    ray.wait([large], fetch_local=False)
    with (folder / "began").open("a") as log:
        print("stored", victim, file=log)
    while not (folder / "fetch").exists():
        time.sleep(0.1)
    return ray.get(large)[0]


def data():
    rows = ray.data.from_items([1]).map(lambda row: {"host": work("data")}, **there | {"num_cpus": 0.1})
    return rows.take_all()[0]["host"]


def report(kind):
    host = globals()[kind]()
    with (folder / "ended").open("a") as log:
        print(kind, host, time.time(), file=log)


ray.init()
there = on(victim)
# This raylet may not have heard of that node yet.
while ray.get(ray.remote(lambda: socket.gethostname()).options(**there).remote()) != victim:
    time.sleep(0.2)
# It matches both of Ray's nodes on a head's host, of which only one outlives a handover.
beside = {"num_cpus": 0, "label_selector": {"raybootd/name": socket.gethostname()}}
bystanders = [
    ray.remote(type("Bystander", (), {})).options(**beside).remote() for _ in range(3 * ("actor" in sys.argv))
]
ray.get([one.__ray_ready__.remote() for one in bystanders])
with ThreadPoolExecutor(8) as pool:
    list(pool.map(report, sys.argv[3:]))
ray.get([one.__ray_ready__.remote() for one in bystanders])
