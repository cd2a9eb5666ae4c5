"""Twins and --preload on real Ray. tests/unit/test_twins.py has the many ways in which a start may differ."""

import json
import re
import signal
import subprocess
import sys

import pytest

from raybootd.rayctl.environment import twins_can_import_ray
from tests import libraries
from tests.conftest import need_module, open_net
from tests.hosts import JOBS, NO_DASHBOARD, RAYBOOTD, until

ROOMY = ("--ray-args", "--num-cpus 16 --num-gpus 4 --object-store-memory 100000000")
# Each does as it is imported what real libraries do.
ORDINARY_LIBRARIES = {
    "opens_log": "import os; LOG = open(os.environ['TESTNET'] + '/library.log', 'w', buffering=1)",
    "opens_port": "import socket; SERVER = socket.create_server(('127.0.0.1', 9400))",
    "patches_math": "import math; math.tau = 7",
    # As Lightning and loguru do.
    "looks_at_logging": "import logging, sys; HAD_HANDLERS, SINK = logging.root.hasHandlers(), sys.stderr",
    "reads_arguments": """
        import argparse, time
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", default="0.1")
        RATE = parser.parse_known_args()[0].lr
    """,
}
SETS_UP_LOGGING_FIRST = """
import io, logging, sys
logging.basicConfig(filename="/tmp/own.log")
sys.stderr = own = io.StringIO()
import looks_at_logging
result = [looks_at_logging.HAD_HANDLERS, looks_at_logging.SINK is own]
"""
# It prints its attempt, and whether it and its actor had their library before they were started.
NEXT_ATTEMPT = """
import os, sys, time
import ray

class Trainer:
    def slow_began(self):
        return sys.modules["slow"].BEGAN

began, attempt = time.time(), os.environ["RAYBOOTD_ATTEMPT"]
ray.init(runtime_env={"env_vars": {"SLOW_SETTING": "of the job"}})
nodes = [{"ray.io/node-id": node["NodeID"]} for node in ray.nodes() if node["Alive"]]
trainers = [ray.remote(num_cpus=1, label_selector=node)(Trainer).remote() for node in nodes]
early = [ray.get(trainer.slow_began.remote()) < began for trainer in trainers]
print("ATTEMPT", attempt, began - sys.modules["slow"].BEGAN > 5, *early, flush=True)
time.sleep(0 if int(attempt) else 3600)
sys.exit(7)
"""
RETRIED = """
import os, sys, time
import ray, reads_arguments

class Trainer:
    def train(self):
        import takes_seconds
        return [name for name in sys.modules if name.startswith("raybootd")]

ray.init()
trainer = ray.remote(Trainer).remote()
ours = ray.get(trainer.train.remote()), [name for name in sys.modules if name.startswith("raybootd")]
print("RATE", reads_arguments.RATE, "PATCHED", *map(bool, ours), flush=True)
while not os.path.exists(os.environ["TESTNET"] + "/end"):
    ray.get(trainer.train.remote())
    time.sleep(0.2)
"""
LAZY_MODULE = """
import os, time
import ray, transformers
from transformers import Trainer

@ray.remote(num_cpus=0, label_selector={"raybootd/rank": "1"})
class Worker:
    def step(self):
        time.sleep(1)
        return Trainer.__name__

worker = Worker.remote()
for step in range(2 if int(os.environ["RAYBOOTD_ATTEMPT"]) else 400):
    print("STEP", step, ray.get(worker.step.remote()), flush=True)
"""


def metric(host, name):
    found = re.search(rf"^raybootd_{re.escape(name)} (\S+)$", host.get("/metrics")[1], re.MULTILINE)
    return float(found[1]) if found else 0


def warm_starts(host, process="worker"):
    return metric(host, f'starts_total{{kind="warm",process="{process}"}}')


def journal(host):
    lines = host.sh("cat /tmp/raybootd-0/*/*/*/logs/*/journal.jsonl").splitlines()
    return "\n".join(json.loads(line).get("message", "") for line in lines)


def differences(one, other):
    """Of two portraits, as short as can be."""
    if isinstance(one, list) and isinstance(other, list) and set(one) != set(other):
        return sorted(set(one) - set(other)), sorted(set(other) - set(one))
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return one, other
    return {
        key: differences(one.get(key), other.get(key))
        for key in one | other
        if one.get(key) != other.get(key)
    }


def install_libraries(net):
    for name, source in ORDINARY_LIBRARIES.items():
        libraries.install(net.folder, name, source)
    libraries.install(net.folder, "takes_seconds", "import time; time.sleep(4)")
    return {"PYTHONPATH": f"{libraries.install(net.folder)}:{JOBS}"}


class Job:
    """A driver of tests/jobs/warm_actors.py on a standing cluster."""

    def __init__(self, host):
        self.host = host
        self.driver = host.start(
            RAYBOOTD, "exec", "--", "python", JOBS / "warm_actors.py", stdin=subprocess.PIPE
        )

    def ask(self, line):
        count = self.driver.out.count("]\n")
        self.driver.type(f"{line}\n")
        until(lambda: self.driver.out.count("]\n") > count or not self.driver.running)
        return json.loads(self.driver.out.rpartition("SEEN ")[2])

    def actors(self, *wanted):
        return self.ask(json.dumps(wanted))

    def actor(self, code, **options):
        return self.actors(("Trainer", options, code))[0]

    def until_warm(self, twins):
        until(lambda: metric(self.host, "twins") >= twins and self.host.status()["warm"], every=0.5)
        assert metric(self.host, "twins") == twins

    def end(self):
        self.driver.signal(signal.SIGKILL)
        until(
            lambda: (
                not any("twin" in line or "ray::Trainer" in line for line in self.host.processes().values())
            )
        )


@pytest.mark.qualifies
def test_by_default_an_actor_cannot_tell_a_twin_which_has_imported_none_of_its_libraries(hosts):
    if not twins_can_import_ray():
        pytest.skip("this Ray has twins only with --preload")
    (host,) = net = hosts(1)
    agent = host.start(RAYBOOTD, "serve", *ROOMY, *NO_DASHBOARD, env=install_libraries(net))
    host.raybootd("wait")
    job, first = Job(host), "import sys; loaded = sorted(sys.modules); result = portrait(), loaded\n"
    cold = job.actor(first + "import opens_log, opens_port, patches_math; opens_log.LOG.write('step 1')")
    job.ask("kill")
    job.actor(
        "import opens_log, opens_port, patches_math, looks_at_logging; print('step 1', file=opens_log.LOG)"
    )
    job.until_warm(twins=1)
    assert "a restart would be warm, with only Ray's own modules" in host.raybootd("status").stdout
    assert (net.folder / "library.log").read_text() == "step 1\n"
    job.ask("kill")

    before = warm_starts(host)
    busy = "import threading, time; threading.Thread(target=lambda: time.sleep(600), daemon=True).start()"
    warm = job.actor(f"{first}import math, opens_port; assert math.tau < 7\n{busy}")
    assert warm_starts(host) == before + 1, journal(host)
    assert set(warm["result"][1]) ^ set(cold["result"][1]) == set()
    assert differences(warm["result"][0], cold["result"][0]) == {}
    assert f"pid {warm['pid']}" in host.raybootd("stacks").stdout
    job.ask("kill")
    job.until_warm(twins=1)
    assert job.actor(SETS_UP_LOGGING_FIRST)["result"] == [True, True]
    assert warm_starts(host) == before + 2

    job.until_warm(twins=1)
    job.end()
    until(lambda: host.status()["warm"] is None)
    agent.signal(signal.SIGKILL)
    until(lambda: host.processes() == {})


@pytest.mark.qualifies
class TestPreload:
    @pytest.fixture(scope="class")
    @staticmethod
    def host():
        need_module("torch")
        with open_net(1) as net:
            line = ("--preload", "slow,torch,ray.util.queue", *ROOMY, *NO_DASHBOARD)
            net[0].start(RAYBOOTD, "serve", *line, env=install_libraries(net))
            net[0].raybootd("wait", "--timeout", "240s")
            yield net[0]

    def test_classes_made_at_once_start_alike_warm_or_cold_each_with_its_threads_gpus_and_rank(self, host):
        code = """
import numpy, os, sys, threadpoolctl, torch
assert 'ray.util.queue' in sys.modules
pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
result = portrait(), torch.get_num_threads(), sorted(pools), os.environ["CUDA_VISIBLE_DEVICES"], os.environ["RANK"]
"""

        def make(*ranks):
            options = [
                {"num_cpus": cpus, "num_gpus": cpus, "runtime_env": {"env_vars": {"RANK": rank}}}
                for cpus, rank in zip((1, 2), ranks, strict=True)
            ]
            return job.actors(("Trainer", options[0], code), ("Engine", options[1], code))

        job = Job(host)
        cold = make("0", "1")
        job.until_warm(twins=2)
        job.ask("kill")
        warm = make("2", "3")
        assert [actor["early"] for actor in (*cold, *warm)] == [False, False, True, True], journal(host)
        for actor, threads, rank in zip((*cold, *warm), (1, 2, 1, 2), "0123", strict=True):
            seen, *given = actor["result"]
            assert given[:2] == [threads, [threads]]
            assert (len(given[2].split(",")), given[3], seen["copied"]) == (threads, rank, "of the job")
            del seen["variables"]["RANK"], seen["variables"]["CUDA_VISIBLE_DEVICES"]
            # An older Ray needs two variables as it is loaded, and gives a worker no process group of its own.
            if not twins_can_import_ray():
                del seen["leads its group"]
                for name in ("RAY_JOB_ID", "RAY_RAYLET_PID"):
                    seen["its import saw"]["variables"].pop(name, None)
            # Until a process has its actor, it may be for either class.
            assert seen["its import saw"]["variables"].pop("OMP_NUM_THREADS") in ("1", "2")
        for one, other in zip(warm, cold, strict=True):
            assert not (found := differences(one["result"][0], other["result"][0])), str(found)
        job.end()

    def test_a_task_does_not_pay_for_it_but_its_worker_imports_it_before_it_becomes_an_actor(self, host):
        job = Job(host)
        (task,) = job.ask("task")
        code = "import sys; result = sys.modules['slow'].SAW['variables']"
        saw = job.actor(code, num_cpus=2, num_gpus=1)["result"]
        assert (task["result"], saw["OMP_NUM_THREADS"], "CUDA_VISIBLE_DEVICES" in saw) == (False, "2", False)
        job.end()


def test_the_next_attempt_of_a_module_starts_warm_under_the_next_head_and_on_a_spare(hosts):
    net = hosts(3)
    env = install_libraries(net)
    libraries.install(net.folder, "job", NEXT_ATTEMPT)
    line = ("--nodes", "2", "--retries", "1", "--silence-timeout", "4s", "--preload", "slow")
    agents = net.everywhere("run", *line, *NO_DASHBOARD, "--", "python", "-m", "job", env=env)
    agents[0].says("ATTEMPT 0 False False False")
    until(lambda: all(metric(host, "twins") == 2 for host in net) and net[0].status()["warm"], every=1)
    net[0].power_off()
    assert [agent.wait() for agent in agents[1:]] == [7, 7]
    assert "ATTEMPT 1 True True True" in agents[1].out + agents[2].out, [journal(host) for host in net[1:]]
    assert [host.processes() for host in net[1:]] == [{}, {}]


@pytest.mark.parametrize("is_patched", [True, False], ids=["by default", "with --patches none"])
def test_a_retry_has_the_jobs_arguments_and_one_line_names_its_slow_imports(hosts, is_patched):
    net = hosts(2)
    (job := net.folder / "job.py").write_text(RETRIED)
    line = ("--retries", "1", *NO_DASHBOARD, *(() if is_patched else ("--patches", "none")))
    agents = net.everywhere("run", *line, "--", "python", job, "--lr", "0.0003", env=install_libraries(net))
    printed = f"RATE 0.0003 PATCHED {is_patched} {is_patched}\n"
    agents[0].says(printed)
    status = until(lambda: (found := net[0].status()).get("warm") is is_patched and found)
    assert (status["tls"], "would have saved" in agents[0].err) == (True, False)
    next(host for host in net if any("ray::Trainer" in one for one in host.processes().values())).kill(
        "raylet"
    )
    until(lambda: "".join(agent.out for agent in agents).count(printed) == 2)
    if is_patched:
        until(lambda: any("would have saved" in agent.err for agent in agents))
        assert "takes_seconds" in re.search("`--preload (.*)`", "".join(one.err for one in agents))[1].split(
            ","
        )
    (net.folder / "end").touch()
    assert [agent.wait() for agent in agents] == [0, 0]
    assert "".join(agent.err for agent in agents).count("would have saved") == is_patched


def test_a_module_that_one_host_cannot_import_stops_the_run_before_the_command(hosts):
    net = hosts(2)
    source = "import os\nif os.uname().nodename == 'node1':\n    import its_missing_dependency"
    env = {"PYTHONPATH": str(libraries.install(net.folder, "picky", source))}
    line = ("--preload", "picky", *NO_DASHBOARD, "--", "touch", net.folder / "ran")
    agents = net.everywhere("run", *line, env=env)
    assert [agent.wait(90) for agent in agents] == [69, 69]
    cause = "node1: --preload: picky cannot be imported: ModuleNotFoundError: No module named 'its_missing_dependency'"
    assert [cause in agent.last_line for agent in agents] == [True, True]
    assert not (net.folder / "ran").exists()


@pytest.mark.long
@pytest.mark.parametrize("flags", [(), ("--preload", "transformers.trainer")], ids=["no flag", "preloaded"])
def test_a_retry_can_pickle_a_class_of_a_lazy_module(hosts, flags):
    need_module("transformers")
    net = hosts(2)
    (job := net.folder / "job.py").write_text(LAZY_MODULE)
    agents = net.everywhere("run", "--retries", "1", *flags, *NO_DASHBOARD, "--", sys.executable, job)
    agents[0].says("STEP 1")
    until(lambda: net[0].status()["warm"], every=1)
    net[1].kill("raylet")
    assert [agent.wait() for agent in agents] == [0, 0]
    assert agents[0].out.count("STEP 1 Trainer") == 2


@pytest.mark.long
def test_ray_train_goes_on_with_warm_workers(hosts):
    need_module("torch")
    net = hosts(2)
    steps = net.folder / "steps"
    steps.touch()
    net.everywhere("run", *NO_DASHBOARD, "--", sys.executable, JOBS / "steady_train.py", net.folder)

    def last_step():
        return json.loads(steps.read_text().rsplit("\n", 2)[-2])

    until(lambda: steps.read_text().count("\n") > 20 and net[0].status()["warm"], 600, every=3)
    before, warm_before = last_step(), [warm_starts(host) for host in net]
    worker = next(pid for pid, line in net[1].processes().items() if line.startswith("ray::RayTrainWorker"))
    net[1].signal(worker, signal.SIGKILL)
    until(lambda: last_step()["began at"] != before["began at"])
    assert last_step()["step"] >= before["step"]
    assert all(warm_starts(host) > count for host, count in zip(net, warm_before, strict=True)), journal(
        net[1]
    )
