"""The simulation must be able to fail: `python -m tests.simulation.guards [WORD]`.

For each guard, a copy of the package is made without it, and schedules run until one breaks the promise
that the guard is there for.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
MOST_SCHEDULES = 6000
SEARCH = """
import sys
from tests.simulation.schedule import run_seed
if not sys.argv[2].isdigit():
    from tests.unit import test_overlapping_faults
    try:
        getattr(test_overlapping_faults, sys.argv[2])()
    except AssertionError as error:
        sys.exit(print(f"{sys.argv[2]}, {error}") if hasattr(error, "promise") else "the story failed by itself")
    sys.exit("the story did not catch it")
for seed in range(int(sys.argv[2]), int(sys.argv[2]) + int(sys.argv[3])):
    if getattr(error := run_seed(seed)[1], "promise", None) == int(sys.argv[1]):
        sys.exit(print(f"seed {seed}, {error}"))
sys.exit("no schedule caught it")
"""


class Guard(NamedTuple):
    name: str
    promise: int
    file: str
    # The guard's text, and what takes its place.
    text: str
    without: str


GUARDS = [
    Guard(
        "a vote is on disk before the reply",
        1,
        "core/election/voter.py",
        "self._once_stored(Reply(number, reply))",
        "state.do(Reply(number, reply))",
    ),
    Guard(
        "a new agent adopts a healthy Ray",
        14,
        "core/ray/lifecycle.py",
        "runs = launch.ports and",
        "runs = False and",
    ),
    Guard(
        "a head whose GCS answers is alive",
        3,
        "core/protocol/silence.py",
        "if Probe.ANSWERED in (agent, gcs):\n            self.heard()",
        "if Probe.ANSWERED in (agent, gcs):\n            self.refused += PROBE_PERIOD",
    ),
    Guard(
        "the later of two heads stays",
        4,
        "core/election/ballots.py",
        "return later is rival",
        "return later is not rival",
    ),
    Guard(
        "a new head waits out the old lease",
        5,
        "core/work/attempts.py",
        "lease_began_by + policy.lease + LEASE_GRACE + FENCE_MARGIN",
        "0.0",
    ),
    Guard(
        "a claim is stored by a majority first",
        5,
        "core/work/attempts.py",
        "if self._stored(facts) and facts.unconfirmed < policy.lease and",
        "if",
    ),
    Guard(
        "a command that its lease ended did not finish",
        6,
        "core/work/command.py",
        "bool(child and child.lease_expired)",
        "False",
    ),
    Guard(
        "an unknown outcome is never 0",
        6,
        "core/member/link.py",
        "self._state.end(Outcome(UNAVAILABLE, text, self._head_gone))",
        "self._state.end(Outcome(0, text))",
    ),
    Guard(
        "ready means alive in Ray's table",
        7,
        "core/state.py",
        'if self.ray.phase != "up":',
        'if self.ray.phase == "starting":\n            return ""\n        if self.ray.phase != "up":',
    ),
    Guard(
        "a probe that was not sent is no silence",
        13,
        "core/cluster/probing.py",
        "if Probe.NOT_SENT not in probes)",
        "if results.update({rank: (Probe.SILENT,) * 2} if Probe.NOT_SENT in probes else {}) is None)",
    ),
    Guard(
        "a start of Ray has a deadline",
        12,
        "core/ray/lifecycle.py",
        "START_LIMIT = 120.0",
        "START_LIMIT = 1e9",
    ),
    Guard(
        "a run without a head gives up",
        12,
        "core/member/link.py",
        "self._lost_touch + config.join_timeout",
        "1e9",
    ),
    Guard(
        "the roll call comes before the blame",
        13,
        "core/work/attempts.py",
        "if not (facts.roll_answered or self._expired(now)):",
        "if False:",
    ),
    Guard(
        "a quick reboot is a fault",
        13,
        "core/cluster/roster.py",
        "if before.incarnation and before.node_id and not was_gone:",
        "if False:",
    ),
    Guard(
        "a head that may be cut off buries no one",
        14,
        "core/cluster/table.py",
        "probing.probed(self._roster, probed.results, cut_off)",
        "probing.probed(self._roster, probed.results)",
    ),
    Guard(
        "a report that was overtaken is ignored",
        14,
        "core/cluster/rendezvous.py",
        "join.sent < known.reported_at",
        "False",
    ),
]


# Where the search begins: a seed that caught it once, or a story for a case that schedules seldom reach.
BEGIN_WITH = {
    "a new agent adopts a healthy Ray": 26,
    "a new head waits out the old lease": 369,
    "a claim is stored by a majority first": 72,
    "a command that its lease ended did not finish": 141,
    "the roll call comes before the blame": 99,
    "a quick reboot is a fault": 1088,
    "a head that may be cut off buries no one": 109,
    "a probe that was not sent is no silence": "test_a_head_without_descriptors_blames_no_one",
    "a report that was overtaken is ignored": "test_a_report_that_comes_after_a_later_one_changes_nothing",
}


def caught(guard, schedules=MOST_SCHEDULES):
    """The seed and the violation; empty if no schedule noticed."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(
            ROOT / "raybootd", Path(folder, "raybootd"), ignore=shutil.ignore_patterns("__pycache__")
        )
        file = Path(folder, "raybootd", guard.file)
        assert file.read_text().count(guard.text) == 1, f"{guard.file} no longer has the guard: {guard.name}"
        file.write_text(file.read_text().replace(guard.text, guard.without))
        env = os.environ | {"PYTHONPATH": os.pathsep.join([folder, str(ROOT)])}
        search = [
            sys.executable,
            "-P",
            "-c",
            SEARCH,
            *map(str, (guard.promise, BEGIN_WITH.get(guard.name, 0), schedules)),
        ]
        return subprocess.run(search, env=env, capture_output=True, text=True).stdout.strip()


def main(word=""):
    guards, missed = [guard for guard in GUARDS if word in guard.name], 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for guard, result in zip(guards, pool.map(caught, guards), strict=True):
            print(f"{guard.name}: {result or 'NOT CAUGHT'}", flush=True)
            missed += not result
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
