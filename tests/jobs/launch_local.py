"""`@ray_launch` from a script. The first argument picks what to try."""

import os
import sys
import time

import pytest
import ray

from raybootd import RaybootdError, ray_launch

QUICK = {"head_args": "--include-dashboard=false"}


def value():
    factor = 6

    @ray_launch(nodes=2, run_async=True, tls=True, **QUICK)
    def work(number):
        return ray.get(ray.remote(lambda: number * factor).remote()), len(ray.nodes())

    future = work(7)
    assert not future.done()
    assert future.result() == (42, 2)
    with pytest.raises(RaybootdError, match="asks for 3 GPUs, but node0 has 0"):
        ray_launch(gpus=3)(print)()
    with pytest.raises(RaybootdError, match="did you mean grace"):
        ray_launch(grase=1)


def failure():
    @ray_launch(**QUICK)
    def broken():
        raise KeyError("lost")

    broken()


def interrupted():
    @ray_launch(**QUICK)
    def endless():
        print("started")
        time.sleep(1000)

    endless()


def launched():
    print(ray_launch(**QUICK)(lambda: f"{len(ray.nodes())} nodes, head {os.uname().nodename}")())
    failure()


globals()[sys.argv[1]]()
