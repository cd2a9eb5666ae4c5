"""The patches at work on real Ray, and a job on a Ray that is not the one that they were written for."""

import json

import pytest

from tests.conftest import need_module, need_patch
from tests.hosts import JOBS, NO_DASHBOARD, RAYBOOTD, SMALL, until

pytestmark = pytest.mark.qualifies
# It prints how many modules of raybootd's its driver and its actor have.
COUNTS_OUR_MODULES = """
import sys, ray
count = lambda *_: sum(name.startswith("raybootd") for name in sys.modules)
actor = ray.remote(type("Actor", (), {"count": count})).remote()
print("OURS", count(), ray.get(actor.count.remote()))
"""
SAVES_ONCE = """
import os, sys, tempfile, ray.train
from ray.experimental.internal_kv import _internal_kv_list
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

def train(config):
    with tempfile.TemporaryDirectory() as saved:
        ray.train.report({}, ray.train.Checkpoint.from_directory(saved) if config["saves"] else None)

for saves in (False, True):
    where = ray.train.RunConfig(f"saves-{saves}", storage_path=os.environ["TESTNET"])
    DataParallelTrainer(train, train_loop_config={"saves": saves}, run_config=where).fit()
    print("NOTED", len(_internal_kv_list("", namespace="raybootd-checkpoints")))
"""


def test_a_workers_variables_its_coroutines_a_lost_host_and_the_last_exception(hosts):
    net = hosts(2)
    line = ("--nodes", "1:2", "--silence-timeout", "4s", *NO_DASHBOARD, "--", "sh", "-c")
    command = f"raybootd wait --nodes 2; exec python {JOBS / 'patched.py'} {net.folder}"
    head, _ = net.everywhere("run", *line, command)
    head.says(f"ADDRESS {net[1].address}")
    until(lambda: (net.folder / "began").exists() and "wait_for_prompts" in net[0].raybootd("stacks").stdout)
    net[1].power_off()
    # Ray alone takes six minutes.
    head.says("RAN ON node0", timeout=90)
    assert head.wait() == 1
    assert "ValueError: the loss is NaN" in head.err.rpartition("Traceback")[2].partition("raybootd: ")[2]


def test_an_actor_with_no_cpu_keeps_off_a_bare_head(hosts):
    need_patch("bare-head")
    (host,) = net = hosts(1)
    program = """
import json, ray
node = lambda self: ray.get_runtime_context().get_node_id()
actors = [ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(type("A", (), {"node": node})).remote() for _ in "abcd"]
used = set(ray.get([actor.node.remote() for actor in actors]))
print(json.dumps(sorted(["raybootd/bare-head" in one["Labels"], one["NodeID"] in used] for one in ray.nodes())))
"""
    line = ("--head-store", net.folder / "store", *SMALL, *NO_DASHBOARD, "--", "python", "-c", program)
    assert json.loads(host.raybootd("run", *line).stdout) == [[False, True], [True, False]]


@pytest.mark.long
def test_trains_controller_notes_a_checkpoint_and_no_other_report(hosts):
    need_patch("train-checkpoints")
    need_module("pandas")
    (host,) = hosts(1)
    line = ("env", "RAYBOOTD_IN_JOB=train-checkpoints", "python", "-c", SAVES_ONCE)
    printed = host.raybootd("run", *SMALL, *NO_DASHBOARD, "--", *line).stdout
    assert [line for line in printed.splitlines() if line.startswith("NOTED")] == ["NOTED 0", "NOTED 1"]


def test_on_a_newer_ray_the_job_runs_with_none_of_our_code_and_one_line_says_so(hosts):
    (host,) = net = hosts(1)
    (net.folder / "ray-2.99.0.dist-info").mkdir()
    env = {"PYTHONPATH": str(net.folder), "RAYBOOTD_PATCHES": None}
    ran = host.raybootd("run", *SMALL, *NO_DASHBOARD, "--", "python", "-c", COUNTS_OUR_MODULES, env=env)
    assert (ran.stdout, ran.stderr.count("patches were not tested on Ray 2.99, so they are off")) == (
        "OURS 0 0\n",
        1,
    )
    assert "none of raybootd's code runs in the job" in host.raybootd("doctor", env=env).stdout


def test_under_the_switches_of_rays_next_releases_the_job_runs_and_a_line_says_what_each_turns_off(hosts):
    (host,) = hosts(1)
    said = {
        "RAY_enable_worker_fork_server": "twins are off",
        "RAY_enable_task_events_to_dashboard_head": "steps and running tasks may go unseen",
        "RAY_ENABLE_GCS_LEADER_ELECTION": "RAY_ENABLE_GCS_LEADER_ELECTION is ignored",
    }
    run = host.start(
        RAYBOOTD, "run", *SMALL, "--", "python", "-c", COUNTS_OUR_MODULES, env=dict.fromkeys(said, "1")
    )
    assert (run.wait(), run.out.startswith("OURS")) == (0, True)
    assert [run.err.count(words) for words in said.values()] == [1, 1, 1]
    assert "lost-hosts is on: closes" in host.raybootd("doctor").stdout
