"""Twins on real Ray. tests/unit/test_twins.py has the many ways in which a start may differ."""

import json
import re
import signal
import subprocess
import sys

import pytest

from tests import libraries
from tests.conftest import need_module
from tests.hosts import JOBS, NO_DASHBOARD, RAYBOOTD, until

# It prints its attempt, and whether it and its actor had their library loaded before they asked for it.
NEXT_ATTEMPT = """
import os, sys, time
import ray, slow

class Trainer:
    def is_early(self):
        began = time.time()
        return __import__("slow").BEGAN < began

is_early, attempt = time.time() - slow.BEGAN > 5, os.environ["RAYBOOTD_ATTEMPT"]
ray.init(runtime_env={"env_vars": {"SLOW_SETTING": "of the job"}})
here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
trainer = ray.remote(num_cpus=1, label_selector=here)(Trainer).remote()
print(attempt, is_early, ray.get(trainer.is_early.remote()), flush=True)
time.sleep(0 if int(attempt) else 3600)
sys.exit(7)
"""


def metric(host, name):
    found = re.search(rf"^raybootd_{re.escape(name)} (\S+)$", host.get("/metrics")[1], re.MULTILINE)
    return float(found[1]) if found else 0


def journals(net):
    lines = (
        line for file in net.folder.glob("state*/**/journal.jsonl") for line in file.read_text().splitlines()
    )
    return "\n".join(json.loads(line).get("message", "") for line in lines)


def warm_starts(host, process="worker"):
    return metric(host, f'starts_total{{kind="warm",process="{process}"}}')


def test_an_actor_cannot_tell_a_warm_start_and_starts_cold_where_it_could(hosts):
    net = hosts(1)
    host, env = net[0], {"PYTHONPATH": str(libraries.install(net.folder))}
    line = ("--ray-args", "--num-cpus 8 --object-store-memory 100000000", "--state-dir", net.folder / "state")
    agent = host.start(RAYBOOTD, "serve", *line, *NO_DASHBOARD, env=env)
    host.raybootd("wait", "--state-dir", net.folder / "state")
    job = ("exec", "--state-dir", net.folder / "state", "--", "python", JOBS / "warm_actors.py")
    driver = host.start(RAYBOOTD, *job, stdin=subprocess.PIPE)

    def make(kind, cpus=1):
        count = driver.out.count("}\n")
        driver.type(f"{kind} {cpus}\n")
        until(lambda: driver.out.count("}\n") > count or not driver.running)
        seen = json.loads(driver.out.splitlines()[-1])
        return seen.pop("early"), seen.pop("pid"), seen

    early, _, cold = make("Trainer")
    assert not early
    until(lambda: metric(host, "twins"), every=1)
    assert not make("Stranger")[0]
    assert not make("Trainer", cpus=2)[0]
    until(lambda: "starts cold: it may be for a Stranger" in journals(net))

    early, pid, warm = make("Trainer")
    assert early, journals(net)
    assert warm == cold
    assert warm_starts(host) == 1
    assert f"pid {pid}" in host.raybootd("stacks", "--state-dir", net.folder / "state").stdout

    until(lambda: metric(host, "twins"), every=1)
    driver.signal(signal.SIGKILL)
    until(lambda: pid not in host.processes())
    agent.signal(signal.SIGKILL)
    until(lambda: host.processes() == {})


def test_the_next_attempt_starts_warm_under_the_next_head(hosts):
    net = hosts(3)
    (job := net.folder / "job.py").write_text(NEXT_ATTEMPT)
    line = ("--nodes", "2:3", "--retries", "1", "--silence-timeout", "4s", "--log-dir", net.folder / "state")
    env = {"PYTHONPATH": str(libraries.install(net.folder))}
    agents = net.everywhere("run", *line, *NO_DASHBOARD, "--", "python", job, env=env)
    until(lambda: "0 False False" in agents[0].out)
    until(lambda: all(metric(host, "twins") == 2 for host in net[1:]), 300, every=2)
    net[0].power_off()
    assert [agent.wait() for agent in agents[1:]] == [7, 7]
    assert "1 True True" in agents[1].out + agents[2].out, journals(net)
    assert [host.processes() for host in net[1:]] == [{}, {}]


@pytest.mark.long
def test_ray_train_goes_on_with_warm_workers(hosts):
    need_module("torch")
    net = hosts(2)
    steps = net.folder / "steps"
    steps.touch()
    line = ("--log-dir", net.folder / "state", *NO_DASHBOARD)
    agents = net.everywhere("run", *line, "--", sys.executable, JOBS / "steady_train.py", net.folder)

    def last_step():
        return json.loads(steps.read_text().rsplit("\n", 2)[-2])

    # On a busy machine a twin has a twentieth of a core.
    until(lambda: journals(net).count("a twin of RayTrainWorker is ready, 1 of") == 2, 600, every=3)
    before = last_step()
    worker = next(pid for pid, line in net[1].processes().items() if line.startswith("ray::RayTrainWorker"))
    net[1].signal(worker, signal.SIGKILL)
    until(lambda: last_step()["began at"] != before["began at"])
    assert last_step()["step"] >= before["step"]
    assert all(map(warm_starts, net)), journals(net)
    assert "stop before" not in journals(net)
    assert not any("was started warm" in agent.err + agent.out for agent in agents)
