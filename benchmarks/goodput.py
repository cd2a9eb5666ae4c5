"""The training time that each fault costs, under raybootd and under plain Ray.

    python -m benchmarks.goodput [ROUNDS] [more]
    python -m benchmarks.goodput task [ROUNDS]

One Ray Train job runs on two of three hosts. The same seeded list of faults strikes it under each contender.
A round takes ten minutes or more, so with `more` the rounds that were saved are kept, and count toward ROUNDS.
With `task` the job is one plain task, whose host loses power.
"""

import json
import random
import sys
import time
from pathlib import Path

from benchmarks.bring_up import HEAD, RAY, TOKEN
from benchmarks.report import RESULTS, save, spread, spreads
from tests.hardware import FakeGpus
from tests.hosts import JOBS, RAYBOOTD, SMALL, Net, until

FAULTS = ["raylet killed", "host powered off", "head powered off", "GPU lost", "hung rank"]
random.Random(1).shuffle(FAULTS)
# A job that has taken no step for this long is counted as needing a person, and the benchmark plays that person.
PERSON_AFTER = 100.0
# Plain Ray has no mechanism for these. They are tried in the first round only, since each costs the full wait.
NEVER_HEALED = ("head powered off", "hung rank")
# Ray then gives up on a silent node after ten seconds, as raybootd does.
TUNED = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "1000",
    "RAY_health_check_failure_threshold": "5",
}
# Plain Ray runs such a task again by itself, if it is given long enough.
TASK_PATIENCE = 600.0
FOR_EVER = ("sh", "-c", 'while true; do "$@"; sleep 1; done', "-")


class Trial:
    """The hosts, the job's steps and the faults. A subclass says how a host is started."""

    def __init__(self, net: Net, *job: object) -> None:
        self.net, self.job = net, (sys.executable, *(job or (JOBS / "steady_train.py", net.folder)))
        self.gpus = [FakeGpus(net.folder, host.name, count=1) for host in net]
        (net.folder / "steps").touch()
        for host in net:
            self.start(host)

    def steps(self) -> list[dict]:
        lines = (self.net.folder / "steps").read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def settle(self) -> None:
        """Until all three hosts are there, and the job has been stepping for a few seconds."""
        until(self.is_whole, 180, every=2)
        count = len(self.steps())
        until(lambda: len(self.steps()) > count + 8, 180)

    def strike(self, fault: str) -> float | None:
        """Seconds from the last step before the fault to the first new one after it; None if a person was needed."""
        self.settle()
        head, before = self.head(), self.steps()[-1]
        worker = next(self.net[int(name[4:])] for name in reversed(before["hosts"]) if name != head.name)
        victim = head if fault == "head powered off" else worker
        if fault == "raylet killed":
            victim.kill("raylet")
        elif fault == "GPU lost":
            self.gpus[victim.index].xid(0, 79)
            self.gpus[victim.index].fail("lost")
        elif fault == "hung rank":
            (self.net.folder / f"hang-{victim.name}").touch()
        else:
            victim.power_off()
        deadline, lost = time.monotonic() + PERSON_AFTER, None
        while time.monotonic() < deadline and (lost := self._lost_since(before)) is None:
            time.sleep(0.5)
        self._repair(fault, victim, by_hand=lost is None)
        return lost

    def _lost_since(self, before: dict) -> float | None:
        steps = [step for step in self.steps() if step["time"] >= before["time"]]
        last = [step for step in steps if step["began at"] == before["began at"]][-1]
        return next((step["time"] - last["time"] for step in steps if step["step"] > last["step"]), None)

    def _repair(self, fault: str, victim, by_hand: bool) -> None:
        if fault.endswith("powered off"):
            victim.power_on()
            self.start(victim)
        elif fault == "GPU lost":
            self.gpus[victim.index].mend("lost")
            self.put_back(victim)
        elif by_hand:
            victim.kill("raylet")


class UnderRaybootd(Trial):
    def start(self, host) -> None:
        line = ("--nodes", "2:3", "--retries", "9", "--stall-timeout", "15s", "--", *self.job)
        host.start(RAYBOOTD, "run", *self.net.peers, *SMALL, *line, env=self.gpus[host.index].env)

    def is_whole(self) -> bool:
        return [node["state"] for node in self.net[0].status().get("nodes", [])] == ["ready"] * 3

    def head(self):
        return self.net[int(self.net[0].status()["head"][4:])]

    def put_back(self, host) -> None:
        until(lambda: host.raybootd("undrain", host.name, check=False).returncode == 0)


class PlainRay(Trial):
    """`ray start` and the driver each run in a loop, as under a supervisor that restarts them."""

    variables = TOKEN

    def start(self, host) -> None:
        env = self.variables | self.gpus[host.index].env | {"GLOO_SOCKET_IFNAME": self._interface(host)}
        role = ("--address", HEAD) if host.index else ("--head",)
        line = (RAY, "start", "--block", *role, "--node-ip-address", host.address, *SMALL[1].split())
        host.start(*FOR_EVER, *line, env=env)
        if not host.index:
            host.start(*FOR_EVER, *self.job, env=env | {"RAY_ADDRESS": HEAD})

    @staticmethod
    def _interface(host) -> str:
        return host.sh(f"ip -o address show to {host.address}").split()[1]

    def is_whole(self) -> bool:
        status = self.net[0].run(RAY, "status", "--address", HEAD, env=TOKEN, check=False).stdout
        return "/3.0 CPU" in status

    def head(self):
        return self.net[0]

    def put_back(self, host) -> None:
        """It has never left."""


class TunedRay(PlainRay):
    variables = TOKEN | TUNED


CONTENDERS = {"raybootd": UnderRaybootd, "Ray, tuned": TunedRay, "Ray, defaults": PlainRay}


def one_round(kind: type[Trial], faults: list[str]) -> dict[str, float | None]:
    with Net(3) as net:
        try:
            trial = kind(net)
            return {fault: trial.strike(fault) for fault in faults}
        finally:
            Path(net.folder.parent, f"goodput-{kind.__name__}.log").write_text(net.transcript(most=60_000))


def task_on_a_lost_host(kind: type[Trial]) -> float:
    """Seconds from the loss of its host until the task has run elsewhere."""
    with Net(3) as net:
        began, ended = net.folder / "began", net.folder / "ended"
        began.touch()
        ended.touch()
        kind(net, JOBS / "stranded.py", "node1", net.folder, "task")
        until(lambda: "node1" in began.read_text())
        lost = time.time()
        net[1].power_off()
        return float(until(ended.read_text, TASK_PATIENCE).split()[2]) - lost


def compare_tasks(rounds: int = 1) -> None:
    found = [{name: task_on_a_lost_host(kind) for name, kind in CONTENDERS.items()} for _ in range(rounds)]
    save("goodput_task", {"seconds until the task has run again": spreads(found)})


def summarize(found: dict[str, list[dict]]) -> dict:
    """A wait that a person ended counts as PERSON_AFTER, which understates what plain Ray loses."""

    def cost(one: dict, fault: str) -> float:
        return one.get(fault) or PERSON_AFTER

    seconds = {
        name: {
            fault: spread([cost(one, fault) for one in rounds if fault in one])
            | {"needed a person": sum(one[fault] is None for one in rounds if fault in one)}
            for fault in FAULTS
        }
        for name, rounds in found.items()
    }
    ratios = {}
    for name in list(found)[1:]:
        pairs = list(zip(found["raybootd"], found[name], strict=True))
        ratios[f"raybootd / {name}"] = {
            fault: spread([cost(ours, fault) / cost(theirs, fault) for ours, theirs in pairs])
            for fault in FAULTS
        } | {
            "all faults": spread(
                [sum(cost(a, f) for f in FAULTS) / sum(cost(b, f) for f in FAULTS) for a, b in pairs]
            )
        }
    return {"a person comes after": PERSON_AFTER, "seconds lost": seconds, "ratios": ratios, "rounds": found}


def main(rounds: int = 7, more: bool = False) -> None:
    found: dict[str, list[dict]] = {name: [] for name in CONTENDERS}
    if more:
        found = json.loads((RESULTS / "goodput.json").read_text())["rounds"]
    while len(found["raybootd"]) < rounds:
        for name, kind in CONTENDERS.items():
            skipped = [
                f for f in NEVER_HEALED if name != "raybootd" and found[name] and not found[name][0][f]
            ]
            found[name].append(one_round(kind, [fault for fault in FAULTS if fault not in skipped]))
            print(name, found[name][-1], file=sys.stderr, flush=True)
        save("goodput", summarize(found))


if __name__ == "__main__":
    if "task" in sys.argv:
        compare_tasks(*map(int, sys.argv[2:3]))
    else:
        main(*map(int, sys.argv[1:2]), more="more" in sys.argv)
