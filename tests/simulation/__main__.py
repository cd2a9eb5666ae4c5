"""Seeded schedules on all cores: `python -m tests.simulation --seconds 60`, or `--seed N` to replay one."""

import argparse
import gc
import itertools
import multiprocessing
import os
import sys
import time
import traceback

from tests.simulation.coverage import Coverage
from tests.simulation.schedule import run_seed, shortened

BATCH = 50


def run_batch(first):
    gc.disable()
    failures, coverage = [], Coverage()
    for seed in range(first, first + BATCH):
        world, error, _ = run_seed(seed)
        coverage.add(world.invariants.coverage)
        if error:
            failures.append((seed, repr(error)))
    gc.collect()
    return failures, coverage


def replay(seed):
    world, error, story = run_seed(seed)
    print(world.story())
    print("".join(traceback.format_exception(error)) if error else "no violation")
    if promise := getattr(error, "promise", None):
        print(f"In short, for tests/simulation/found.py:\n{shortened(story, promise)}")
    return bool(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="replay this one, and print its story")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    parser.add_argument("--cores", type=int, default=os.cpu_count())
    args = parser.parse_args()
    if args.seed is not None:
        return replay(args.seed)
    began, count, failed, coverage = time.monotonic(), 0, 0, Coverage()
    gc.freeze()  # or each collection would walk all that has been imported
    with multiprocessing.Pool(args.cores) as pool:
        firsts = itertools.count(args.first, BATCH)
        pending = [pool.apply_async(run_batch, (next(firsts),)) for _ in range(2 * args.cores)]
        while time.monotonic() - began < args.seconds:
            failures, covered = pending.pop(0).get()
            for seed, error in failures:
                print(f"seed {seed}: {error[:200]}", flush=True)
            count, failed = count + BATCH, failed + len(failures)
            coverage.add(covered)
            pending.append(pool.apply_async(run_batch, (next(firsts),)))
    print(coverage)
    print(f"{count} schedules from seed {args.first} in {time.monotonic() - began:.0f} s; {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
