"""Work that shows that it lives: it keeps appending its pid to a file. `witness.py FILE [detached]`"""

import os
import sys
import threading
import time
from pathlib import Path

import ray


def tick(file, step=lambda: None):
    while True:
        step()
        with Path(file).open("a") as stream:
            print(os.getpid(), file=stream)
        time.sleep(0.5)


@ray.remote(num_cpus=0, label_selector={"raybootd/name": "node1"})
class Witness:
    def keep_ticking(self, file):
        threading.Thread(target=tick, args=[file], daemon=True).start()

    def answer(self):
        pass


ray.init()
if sys.argv[2:]:
    ray.get(Witness.options(name="witness", lifetime="detached").remote().keep_ticking.remote(sys.argv[1]))
else:
    actor = Witness.remote()
    tick(sys.argv[1], lambda: ray.get(actor.answer.remote()))
