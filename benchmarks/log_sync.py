"""A pass of the log copier beside `rsync -a --append`, with 1% of the files growing: `python -m benchmarks.log_sync`."""

import os
import random
import re
import resource
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.report import save, spreads
from raybootd.sidecars.copier import Copier
from raybootd.sidecars.destination import Folder

FILE_SIZE = 200_000
GROWTH = 2_000
ROUNDS = 7


def measure(files: int, with_rsync: bool) -> dict:
    dice, rounds = random.Random(7), []
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        (source := Path(scratch, "source")).mkdir()
        for number in range(files):
            (source / f"worker-{number:056x}.out").write_bytes(os.urandom(FILE_SIZE // 100) * 100)
        copier = Copier(Folder(f"{scratch}/ours"), Path(scratch, "index"))
        for _ in range(1 + ROUNDS):
            for number in dice.sample(range(files), files // 100):
                with (source / f"worker-{number:056x}.out").open("ab") as file:
                    file.write(os.urandom(GROWTH))
            began, written = time.perf_counter(), copier.bytes_written
            copier.copy({"node": source}, flush=True)
            rounds.append({"seconds": time.perf_counter() - began, "bytes": copier.bytes_written - written})
            if with_rsync:
                began = time.perf_counter()
                stats = subprocess.check_output(
                    ["rsync", "-a", "--append", "--stats", "--no-h", f"{source}/", f"{scratch}/rsync"],
                    text=True,
                )
                rounds[-1]["rsync's seconds"] = time.perf_counter() - began
                rounds[-1]["rsync's bytes"] = int(re.search(r"Literal data: (\d+)", stats)[1])
                for key in ("seconds", "bytes"):
                    rounds[-1][f"{key}, ours / rsync's"] = rounds[-1][key] / rounds[-1][f"rsync's {key}"]
    return spreads(rounds[1:]) | {
        "peak MB": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, 1)
    }


def main() -> None:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        small, large = fresh.map(measure, (5_000, 50_000), (True, False))
    save("log_sync", {"5,000 files, 1 GB": small, "50,000 files, 10 GB": large})


if __name__ == "__main__":
    main()
