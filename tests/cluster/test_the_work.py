"""What raybootd does for the jobs on real Ray: `jobs`, maintenance, signals, the end of an attempt, and blame."""

import json
import signal

import pytest

from tests.conftest import open_net
from tests.hosts import NO_DASHBOARD, RAYBOOTD, until

# A driver with an actor on the node in the first argument. It makes steps until the file in the second exists.
STEPS = """
import os, sys, time, ray
ray.init()
@ray.remote(num_cpus=0, num_gpus=1, label_selector={"raybootd/name": sys.argv[1]})
class Trainer:
    def step(self):
        time.sleep(0.2)
trainer = Trainer.remote()
ray.get(trainer.step.remote())
print("working", flush=True)
while not os.path.exists(sys.argv[2]):
    ray.get(trainer.step.remote())
"""
SAVES = """
import os, signal, sys, time
def save(*_):
    time.sleep(3)
    open(sys.argv[1], "w").close()
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
print("working", flush=True)
time.sleep(600)
"""
RAISES = """
import os, sys, time, ray
ray.init()
@ray.remote(num_cpus=0, label_selector={"raybootd/name": "node1"})
def step(last):
    if last:
        raise ValueError("the loss is NaN")
ray.get(step.remote(False))
print("working", flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.1)
ray.get(step.remote(True))
"""


def events(host, kind):
    lines = map(json.loads, host.raybootd("events", "--json").stdout.splitlines())
    return [event["message"] for event in lines if event["kind"] == kind]


class TestAStandingCluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def net():
        with open_net(3) as net:
            net.serve(
                *NO_DASHBOARD, "--ray-args", "--num-cpus 1 --num-gpus 2 --object-store-memory 100000000"
            )
            yield net

    def start(self, net, driver, actor, name):
        job = net[driver].start(RAYBOOTD, "exec", "--", "python", "-c", STEPS, actor, net.folder / name)
        job.says("working")
        return job

    def test_a_job_is_listed_and_maintenance_waits_for_it(self, net):
        job = self.start(net, 1, "node2", "first")

        def listed():
            rows = map(json.loads, net[2].raybootd("jobs", "--json").stdout.splitlines())
            return [row for row in rows if row["last_progress"] is not None]

        (row,) = until(listed)
        assert (row["driver"], row["hosts"], row["gpus"], bool(row["user"])) == ("node1", ["node2"], 1, True)
        assert "node[1-2]" in net[0].raybootd("jobs").stdout

        refused = net[0].raybootd("handover", check=False)
        assert (refused.returncode != 0, f"would end job {row['id']}" in refused.stderr) == (True, True)
        assert f"it waits for job {row['id']}" in net[0].raybootd("drain", "node1").stdout
        with pytest.raises(AssertionError, match="not within"):
            until(lambda: net[0].status()["nodes"][1]["state"] != "draining", timeout=8)
        (net.folder / "first").touch()
        assert job.wait() == 0
        until(lambda: net[0].status()["nodes"][1]["state"] == "drained")
        assert events(net[0], "lost") == []

    def test_work_that_a_fault_ends_is_said_and_counted(self, net):
        self.start(net, 0, "node2", "never")
        until(
            lambda: "node2" in net[0].raybootd("jobs").stdout or "node[0,2]" in net[0].raybootd("jobs").stdout
        )
        net[2].kill("raylet")
        (lost,) = until(lambda: events(net[0], "lost"))
        assert "lost 1 actor" in lost
        assert lost.endswith("on node2: the raylet was killed by SIGKILL")
        assert 'raybootd_work_lost_total{cause="fault"} 1.0' in net[0].get("/metrics")[1]

    def test_a_forced_handover_says_what_it_has_ended(self, net):
        net.until_ready(nodes=2)
        self.start(net, 2, "node2", "never")
        net[0].raybootd("jobs")
        net[0].raybootd("handover", "--force")
        until(lambda: any("the head has moved from node0" in text for text in events(net[2], "lost")))
        assert "the head has moved" in net[2].why()["summary"]


def test_a_submitted_job_hears_the_signal_and_has_the_grace(hosts):
    net = hosts(1)
    script, saved = net.folder / "saves.py", net.folder / "saved"
    script.write_text(SAVES)
    (run,) = net.everywhere(
        "run", "--grace", "60s", "--", "ray", "job", "submit", "--", "python", script, saved
    )
    run.says("working")
    run.signal(signal.SIGTERM)
    assert (run.wait(), saved.exists()) == (0, True)


def test_a_jobs_own_error_is_not_put_down_to_a_raylet_that_it_never_used(hosts):
    net = hosts(3)
    go = net.folder / "go"
    runs = net.everywhere("run", "--retries", "1", *NO_DASHBOARD, "--", "python", "-c", RAISES, go)
    runs[0].says("working")
    net[2].kill("raylet")
    runs[0].says("node2: the raylet was killed")
    go.touch()
    assert [run.wait() for run in runs] == [1, 1, 1]
    assert runs[2].last_line == "raybootd: node1: the command exited with code 1: ValueError: the loss is NaN"
    assert "will run again" not in runs[0].err
