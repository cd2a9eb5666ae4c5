"""Seeded schedules of overlapping faults."""

import gc
import subprocess
import sys

import pytest

from tests.hosts import ROOT
from tests.simulation import guards
from tests.simulation.schedule import run_seed

SCHEDULES, BATCH = 2000, 250
# Each of these once found a fault in the product.
KEPT_SEEDS = [
    109,
    246,
    955,
    1088,
    1259,
    1450,
    2030,
    3612,
    4604,
    4627,
    6164,
    6503,
    8752,
    9122,
    10495,
    13304,
    19975,
]


def check(seed):
    world, error = run_seed(seed)
    if error:
        print(f"make simulate SEED={seed}\n{world.story()}")
        raise error
    return world


@pytest.mark.parametrize("first", range(0, SCHEDULES, BATCH))
def test_no_schedule_breaks_a_promise_and_each_settles(first):
    gc.freeze()  # or each collection would walk all that pytest has imported
    stories = [check(seed).lines for seed in range(first, first + BATCH)]
    gc.unfreeze()
    assert sum(who == "FAULT" for story in stories for _, who, _ in story) > 2 * BATCH


@pytest.mark.parametrize("seed", KEPT_SEEDS)
def test_a_seed_that_found_a_fault(seed):
    assert "the faults are over" in check(seed).story()


def test_a_seed_replays_exactly_in_another_process():
    replay = [sys.executable, "-m", "tests.simulation", "--seed", "1259"]
    assert subprocess.check_output(replay, cwd=ROOT, text=True) == f"{check(1259).story()}\nno violation\n"


@pytest.mark.parametrize("guard", guards.GUARDS, ids=lambda guard: guard.name)
def test_the_simulation_notices_when_a_guard_is_taken_out(guard):
    assert f"promise {guard.promise}:" in guards.caught(guard)
