"""Seeded schedules on all cores: `python -m tests.simulation --seconds 60`, or `--seed N` to replay one."""

import argparse
import gc
import itertools
import multiprocessing
import sys
import time
import traceback

from tests.simulation.schedule import run_seed

BATCH = 50


def failures_in(first):
    gc.disable()
    found = [(seed, repr(error)) for seed in range(first, first + BATCH) if (error := run_seed(seed)[1])]
    gc.collect()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="replay this one, and print its story")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    parser.add_argument("--cores", type=int)
    args = parser.parse_args()
    if args.seed is not None:
        world, error = run_seed(args.seed)
        print(world.story())
        print("".join(traceback.format_exception(error)) if error else "no violation")
        return bool(error)
    began, count, failed = time.monotonic(), 0, 0
    with multiprocessing.Pool(args.cores) as pool:
        firsts = itertools.count(args.first, BATCH)
        pending = [
            pool.apply_async(failures_in, (next(firsts),)) for _ in range(2 * multiprocessing.cpu_count())
        ]
        while time.monotonic() - began < args.seconds:
            for seed, error in pending.pop(0).get():
                failed += 1
                print(f"seed {seed}: {error[:200]}", flush=True)
            count += BATCH
            pending.append(pool.apply_async(failures_in, (next(firsts),)))
    print(f"{count} schedules from seed {args.first} in {time.monotonic() - began:.0f} s; {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
