"""Merging stacks, judging what waits for resources, and the head's word on a job that stands still."""

import os
import subprocess
import sys
import time

import msgspec
import pytest

from raybootd import consent
from raybootd.core.protocol import stacks
from raybootd.core.protocol.demand import Bundle, Capacity, Condition, Request, never_met
from raybootd.core.protocol.stacks import Frame, Group, NodeStacks, Stack
from raybootd.host.stacks import loops, watch
from raybootd.host.stacks.processes import JobProcess
from tests.conftest import need
from tests.simulation.stories import attempts, blame_hang_on, exits, formed, said


def worker(node, function, collective=False, state="busy", line=1):
    frames = tuple(Frame(function, "/code/train.py", line) for _ in range(stacks.MOST_FRAMES))
    stack = Stack("worker", state, f"{function} (train.py:{line})", "Trainer", collective, frames)
    return NodeStacks((Group(stack, 1, ((node, 4711),), node),))


def waiting(node):
    return worker(node, "all_reduce", collective=True)


def test_the_one_that_the_others_wait_for_comes_first_and_is_named():
    found = stacks.combine([waiting("gpu01"), waiting("gpu02"), worker("gpu07", "load_batch")], {})
    assert stacks.summary(found) == (
        "2 workers in all_reduce (train.py:1); 1 worker on gpu07, pid 4711, in load_batch (train.py:1)"
    )
    assert [group.nodes for group in found.groups] == ["gpu07", "gpu[01-02]"]


def test_no_host_is_named_when_two_differ():
    answers = [waiting("a1"), waiting("a2"), worker("a3", "load"), worker("a4", "save")]
    assert stacks.combine(answers, {}).odd is None


def test_a_worker_that_directs_the_others_is_not_the_odd_one():
    director = worker("a1", "ray.get")
    assert stacks.combine([director, worker("a2", "step"), worker("a3", "step")], {}).odd is None
    ranks = [worker("a1", "backward"), worker("a2", "backward"), worker("a3", "load")]
    assert stacks.combine([director, *ranks], {}).odd.nodes == "a3"


LIBRARY = """
import hashlib, threading, time
def train():
    for step in range(10**9):
        time.sleep(0.05)
def update():
    time.sleep(0.05)
def solve():
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
def wait():
    while not threading.Event().wait(0.05):
        pass
"""


@pytest.mark.parametrize(
    ("job", "moves"),
    [
        ("def main(): library.train()\nmain()", True),
        ("for step in range(10**9): library.update()", True),
        ("def main():\n    for step in range(9): library.solve()\nmain()", True),
        ("for step in range(10**9): library.wait()", False),
        (
            "def spin(flag):\n    while not flag:\n" + "        flag = not not flag\n" * 200 + "spin(False)",
            False,
        ),
    ],
    ids=["its loop", "its step", "its call into C", "a wait", "a spin over many lines"],
)
def test_a_job_that_works_inside_a_library_moves_and_one_that_waits_or_spins_does_not(
    tmp_path, monkeypatch, job, moves
):
    monkeypatch.setattr(watch, "COMPUTING_SHARE", 0.001)  # this machine may be busy
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "library.py").write_text(LIBRARY)
    (tmp_path / "job.py").write_text(f"import library\nprint(flush=True)\n{job}")
    env, watching = os.environ | {"PYTHONPATH": str(packages)}, watch.Watch()
    with subprocess.Popen([sys.executable, tmp_path / "job.py"], env=env, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        looks = []
        for _ in range(6):
            time.sleep(0.3)
            looks.append(watching.look("a", [JobProcess(process.pid, "driver", "", False, True)]).moved)
        process.kill()
    assert all(looks[2:]) == moves


def test_the_reply_stays_small_when_a_thousand_nodes_all_differ():
    answers = [worker(f"gpu{n:04}", "step", line=n) for n in range(1000)]
    found = stacks.combine(answers, {f"gpu{n}": "does not answer" for n in range(1000, 3000, 2)})
    assert (len(found.groups), found.left_out) == (stacks.MOST_GROUPS, 1000 - stacks.MOST_GROUPS)
    assert len(msgspec.json.encode(found)) < 100_000


TWO_ZONES = [Capacity({"GPU": 4, "CPU": 8}, {"zone": name}) for name in "ab"]


def zone(*names, negated=False):
    return ((Condition("zone", names, negated),),)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (
            Request((Bundle({"GPU": 8}),) * 2, "PACK"),
            "waiting for 2 bundles of 8 GPUs; the largest node has 4 GPUs",
        ),
        (
            Request((Bundle({"GPU": 3}),) * 3, "PACK"),
            "waiting for 3 bundles of 3 GPUs; all nodes together hold 2",
        ),
        (
            Request((Bundle({"GPU": 1}),) * 3, "STRICT_SPREAD"),
            "each on a node of its own; the cluster has 2 such nodes",
        ),
        (
            Request((Bundle({"GPU": 3}),) * 2, "STRICT_PACK"),
            "6 GPUs in all on one node; no node has all of that",
        ),
        (
            Request((Bundle({"disk": 1}),)),
            "waiting for a task or actor of 1 'disk'; the largest node has 0 'disk'",
        ),
        (
            Request((Bundle({}, zone("c")),)),
            "waiting for a node with the labels zone=c; the cluster has none",
        ),
        (Request((Bundle({}, zone("a", "b", negated=True)),)), "labels zone!=a|b; the cluster has none"),
        (
            Request((Bundle({"GPU": 4}, zone("a")),) * 2, "PACK"),
            "all nodes together hold 1 (counting only nodes with the labels zone=a)",
        ),
    ],
)
def test_a_request_that_can_never_be_met_is_put_in_words(asked, words):
    assert words in never_met([asked], TWO_ZONES)


def test_a_request_that_only_waits_its_turn_is_not():
    asked = [Request((Bundle({"GPU": 0.1}),) * 80, "PACK"), Request((Bundle({"GPU_group_0_ab": 1}),))]
    asked += [
        Request(
            (Bundle({"GPU": 4}, zone("a")), Bundle({"GPU": 4}, zone("a", negated=True))), "STRICT_SPREAD"
        ),
        Request((Bundle({"GPU": 4}, zone("c") + zone("b")),)),
    ]
    assert never_met(asked, TWO_ZONES) == ""


@pytest.mark.parametrize(
    ("body", "verdict"),
    [("for step in range(9):", "shows"), ("for self.step in range(9):", "hidden"), ("if self:", "hidden")],
)
def test_only_a_loop_that_counts_in_a_local_variable_shows_its_progress(tmp_path, body, verdict):
    (tmp_path / "job.py").write_text(f"def train(self):\n    {body}\n        work()\n")
    assert loops.progress([Frame("train", str(tmp_path / "job.py"), 3)]) == verdict


def test_a_process_that_cannot_be_read_is_listed_as_such():
    """A program that is taken for Python, and is none, fails in py-spy as a forbidden one does."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        (group,) = watch.stacks("gpu01", [JobProcess(other.pid, "worker", "Trainer", False, True)]).groups
    assert stacks.describe(group).startswith(f"1 worker on gpu01, pid {other.pid}, cannot be read: ")


def test_under_yama_each_python_process_and_its_forks_consent_to_the_keeper(tmp_path):
    """Few test machines have Yama, so this watches for the call that it would honour."""
    need("gcc")
    (tmp_path / "spy.c").write_text(
        '#include <stdio.h>\nint prctl(int o, long p) { if (o == 0x59616d61) dprintf(1, "%ld\\n", p); return 0; }'
    )
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", tmp_path / "spy.so", tmp_path / "spy.c"], check=True)
    env = os.environ | {"LD_PRELOAD": str(tmp_path / "spy.so"), consent.VARIABLE: "4242"}
    ran = subprocess.run(
        [sys.executable, "-c", "import os; os.fork() and os.wait()"], env=env, capture_output=True
    )
    assert set(ran.stdout.split()) == {b"4242"}
    assert len(ran.stdout.split()) >= 2


def hang(world, odd="node1"):
    blame_hang_on(world.hosts[int(odd[4:])])
    world.stacks = {host.name: waiting(host.name) for host in world.hosts} | {odd: worker(odd, "load_batch")}


def test_a_stall_is_said_once_ends_nothing_and_is_taken_back():
    world, _ = formed(mode="run", command_seconds=400)
    hang(world)
    world.pass_time(55)
    assert said(world, "nothing has moved") == []
    world.pass_time(200)
    (line,) = (text for _, _, text in world.lines if "nothing has moved" in text and "(verdict)" in text)
    assert "1 worker on node1, pid 4711, in load_batch" in line
    world.stacks = {}
    world.pass_time(200)
    assert said(world, "the job moves again") == ["node0"]
    assert [code for code, _ in exits(world)] == [0, 0, 0]


@pytest.mark.parametrize("answer", [None, NodeStacks(moved=True), NodeStacks(unsure=True)])
def test_one_node_that_moves_or_cannot_be_read_rules_a_stall_out(answer):
    world, _ = formed(mode="run", command_seconds=200, stall_timeout=30)
    hang(world)
    world.stacks["node2"] = answer
    world.pass_time(220)
    assert (said(world, "nothing has moved"), [code for code, _ in exits(world)]) == ([], [0, 0, 0])


def test_a_process_that_cannot_be_read_is_named_once_as_the_reason_for_silence():
    world, _ = formed(mode="run", command_seconds=400)
    hang(world)
    unreadable = Group(Stack("driver", "unreadable", "permission is denied"), 1, (("node0", 7),), "node0")
    world.stacks["node0"] = NodeStacks((unreadable,), unsure=True)
    world.pass_time(200)
    assert [line for _, _, line in world.lines if "move" in line] == [
        "cannot tell whether the job moves: the driver on node0, pid 7, cannot be read: permission is denied"
    ]


def test_a_timeout_moves_the_next_attempt_to_the_spare_and_the_last_ends_all():
    world, _ = formed(mode="run", minimum=2, maximum=2, retries=1, command_seconds=400, stall_timeout=30)
    hang(world)
    world.pass_time(50)
    assert (attempts(world), [host.rank for host in world.ready()]) == ([(0, 0), (0, 1)], [0, 2])
    hang(world, "node2")
    world.pass_time(60)
    assert all(
        code == 69 and line.startswith("node2: nothing has moved for 30s") for code, line in exits(world)
    )


def test_a_fault_that_the_job_has_outlived_is_not_blamed_for_its_hang():
    world, faults = formed(mode="run", command_seconds=400, stall_timeout=30, command_is_fragile=False)
    faults.kill_raylet(world.hosts[2])
    world.pass_time(60)
    hang(world)
    world.pass_time(60)
    assert all(line.startswith("node1: nothing has moved") for _, line in exits(world))
