"""Counts in an actor that Ray does not restart, on one node, until a file exists: `counting.py NODE FILE`."""

import itertools
import sys
import time
from pathlib import Path

import ray


@ray.remote(num_cpus=0, label_selector={"raybootd/name": sys.argv[1]})
class Counter:
    count = 0

    def add(self):
        self.count += 1
        return self.count


ray.init()
counter = Counter.remote()
for expected in itertools.count(1):
    is_last = Path(sys.argv[2]).exists()
    assert ray.get(counter.add.remote()) == expected
    if expected == 1:
        print("working", flush=True)
    if is_last:
        break
    time.sleep(0.1)
print("no call was lost")
