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
    # Where the search begins. It is a seed that caught it once, and may no longer.
    seed: int = 0


GUARDS = [
    Guard(
        "each epoch belongs to one rank",
        1,
        "core/election.py",
        "epoch = last + 1 + (self.me.rank - last) % self.rules.voters",
        "epoch = last + 1",
    ),
    Guard(
        "a vote is on disk before the reply",
        1,
        "core/vote.py",
        "self._once_stored(Reply(number, reply))",
        "state.do(Reply(number, reply))",
    ),
    Guard(
        "a new agent adopts a healthy Ray", 14, "core/ray.py", "runs = launch.ports and", "runs = False and"
    ),
    Guard(
        "a head whose GCS answers is alive",
        3,
        "core/silence.py",
        "if Probe.ANSWERED in (agent, gcs):\n            self.heard()",
        "if Probe.ANSWERED in (agent, gcs):\n            self.refused += PROBE_PERIOD",
    ),
    Guard(
        "the later of two heads stays",
        4,
        "core/election.py",
        "return later is rival",
        "return later is not rival",
    ),
    Guard(
        "each epoch has its own copy of the store",
        4,
        "core/ray.py",
        '"prepare", want.session, want.epoch',
        '"prepare", want.session, want.epoch * 0 + 1',
    ),
    Guard(
        "a new head waits out the old lease",
        5,
        "core/run.py",
        "lease_began_by + policy.lease + LEASE_GRACE + FENCE_MARGIN",
        "0.0",
    ),
    Guard(
        "a claim is stored by a majority first",
        5,
        "core/run.py",
        "if self._stored(facts) and facts.unconfirmed < policy.lease and",
        "if",
    ),
    Guard(
        "a command that its lease ended did not finish",
        6,
        "core/head/command.py",
        "bool(child and child.lease_expired)",
        "False",
    ),
    Guard(
        "an unknown outcome is never 0",
        6,
        "core/follow.py",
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
        14,
        "core/roster.py",
        "if Probe.NOT_SENT not in probes)",
        "if results.update({rank: (Probe.SILENT,) * 2} if Probe.NOT_SENT in probes else {}) is None)",
    ),
    Guard("a start of Ray has a deadline", 12, "core/ray.py", "START_LIMIT = 120.0", "START_LIMIT = 1e9"),
    Guard(
        "a run without a head gives up", 12, "core/follow.py", "self._lost_touch + config.join_timeout", "1e9"
    ),
    Guard(
        "the roll call comes before the blame",
        13,
        "core/run.py",
        "if not (facts.roll_answered or self._expired(now)):",
        "if False:",
    ),
    Guard(
        "a quick reboot is a fault",
        13,
        "core/roster.py",
        "if before.incarnation and before.node_id and not was_gone:",
        "if False:",
    ),
    Guard(
        "a head that may be cut off buries no one",
        14,
        "core/head/table.py",
        "self._roster.probed(probed.results, cut_off)",
        "self._roster.probed(probed.results)",
    ),
    Guard(
        "a report that was overtaken is ignored",
        14,
        "core/head/rendezvous.py",
        "0 < join.sent < known.reported_at",
        "False",
    ),
]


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
        search = [sys.executable, "-P", "-c", SEARCH, *map(str, (guard.promise, guard.seed, schedules))]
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
