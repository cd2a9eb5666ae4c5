"""Ray Data across the cluster: `raybootd run -- python data.py`."""

import socket

import ray


def square(batch):
    return {"square": batch["id"] ** 2, "host": [socket.gethostname()] * len(batch["id"])}


rows = ray.data.range(1000, override_num_blocks=12).map_batches(square).take_all()
print("sum:", sum(row["square"] for row in rows), "hosts:", len({row["host"] for row in rows}))
