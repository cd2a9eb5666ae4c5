"""Faults that overlap, and faults of the agent's own surroundings, on real Ray. The simulation has many more."""

import fcntl
import os
import signal
import sys

import pytest

from tests.conftest import need_store, open_net
from tests.hosts import JOBS, NO_DASHBOARD, RAYBOOTD, SMALL, restarts, until

HOLD_PORT = """
import socket, sys, time
while True:
    try:
        held = socket.create_server(("", 1280), family=socket.AF_INET6, dualstack_ipv6=True)
        break
    except OSError:
        time.sleep(0.002)
print("held", flush=True)
time.sleep(999)
"""
SAVES_ON_TERM = """
import signal, sys, time
def save(*_):
    time.sleep(3)
    open(sys.argv[1], "w").write("saved")
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
open(sys.argv[1], "w").write("started")
time.sleep(999)
"""


def small_tmp(host):
    """The checkout may lie under /tmp, so only raybootd's own folder goes onto the small disk."""
    host.sh("mkdir -m 700 /tmp/raybootd-0; mount -t tmpfs -o size=30m,mode=700 tmpfs /tmp/raybootd-0")
    return lambda: host.sh("cat /dev/zero >/tmp/raybootd-0/filler 2>/dev/null || true")


class TestAStandingCluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def net():
        with open_net(2) as net:
            net.env["PYTHONPATH"] = f"{net.folder}:{net.env.get('PYTHONPATH', '')}"
            net.agents = net.serve(*NO_DASHBOARD, "--silence-timeout", "3s")
            net.actors = net[0].driver("counters.py", "make", "node0", "node1")
            yield net

    def no_work_is_lost(self, net):
        assert restarts(net.until_ready()) == [0, 0]
        called = net[0].driver("counters.py", "call", "node0", "node1")
        assert [pid for pid, _ in called.values()] == [pid for pid, _ in net.actors.values()]

    def test_another_program_holds_the_port_during_a_reload(self, net):
        thief = net[1].start(sys.executable, "-c", HOLD_PORT)
        until(lambda: any("create_server" in line for line in net[1].processes().values()))
        net.agents[1].signal(signal.SIGHUP)
        thief.says("held")
        net.agents[1].says("Ray runs on, and the agent waits for it")
        thief.signal(signal.SIGKILL)
        until(lambda: net[1].get("/readyz")[0] == 200)
        self.no_work_is_lost(net)

    def test_a_new_agent_that_cannot_start_leaves_ray_alone(self, net):
        broken = "import sys\nif 'raybootd.agent' in sys.orig_argv:\n    from raybootd.rayctl import environment as e\n"
        broken += "    def gone(): raise e.UsageError('Ray is not installed')\n    e.ray_version = gone\n"
        (net.folder / "sitecustomize.py").write_text(broken)
        net.agents[0].signal(signal.SIGHUP)
        until(lambda: net.agents[0].err.count("a new agent cannot start: Ray is not installed") > 1)
        (net.folder / "sitecustomize.py").unlink()
        self.no_work_is_lost(net)

    def test_a_drivers_log_can_be_copied_whatever_its_umask(self, net):
        net[1].sh(f"umask 077; {RAYBOOTD} exec -- python {JOBS}/alive.py")
        modes = net[1].sh("stat -c %a /tmp/raybootd-0/*/session_latest/logs/python-core-driver-*").split()
        assert {int(mode, 8) & 0o040 for mode in modes} == {0o040}

    def test_a_wiped_tmp_costs_that_nodes_ray_and_why_says_that_all_is_well_again(self, net):
        net[1].sh("rm -rf /tmp/raybootd-0 || rm -rf /tmp/raybootd-0")
        net.until_ready(asked=1, also=lambda status: restarts(status) == [0, 1])
        assert (net[1].why()["node"], net[1].why()["recovered"]) == ("node1", True)
        assert "the cluster has recovered" in net[0].raybootd("why").stdout

    def test_after_a_power_cut_why_says_so(self, net):
        for host in net:
            host.power_off()
            host.power_on()
        assert "as in a power cut" in net[0].why()["summary"]
        net.everywhere("serve", *NO_DASHBOARD, hosts=net[:1])
        net.until_ready(nodes=1)
        assert net[0].why()["summary"].startswith("node0: the node ended without a word")


def test_a_standard_error_that_no_one_reads_holds_nothing_up(hosts):
    (host,) = hosts(1)
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    line = [RAYBOOTD, "run", *SMALL, *NO_DASHBOARD, "--", "sh", "-c", "exit 7"]
    assert host.popen(line, stderr=writer).wait(100) == 7
    assert "froze" not in host.sh("cat /tmp/raybootd-0/*/*/*/logs/*/journal.jsonl")
    os.close(reader)
    os.close(writer)


def test_the_grace_belongs_to_the_commands_whole_process_group(hosts):
    (host,) = net = hosts(1)
    checkpoint = net.folder / "checkpoint"
    job = ("sh", "-c", 'python -c "$0" "$1" | tee /dev/null', SAVES_ON_TERM, checkpoint)
    run = host.start(RAYBOOTD, "run", *SMALL, *NO_DASHBOARD, "--", *job)
    until(lambda: checkpoint.exists() and checkpoint.read_text())
    run.signal(signal.SIGTERM)
    assert (run.wait(), checkpoint.read_text()) == (128 + signal.SIGTERM, "saved")


def test_attempts_do_not_overlap_when_the_head_is_cut_off_with_its_agent_frozen(hosts):
    net = hosts(3)
    work = "echo attempt $RAYBOOTD_ATTEMPT; test $RAYBOOTD_ATTEMPT = 1 || sleep 999"
    job = f"exec flock --nonblock {net.folder}/running sh -c '{work}'"
    line = ("--nodes", "2:3", "--retries", "1", "--silence-timeout", "3s", *NO_DASHBOARD)
    runs = net.everywhere("run", *line, "--", "sh", "-c", job)
    runs[0].says("attempt 0")
    # Each new agent is stopped as well, so that only the keeper is left to end the command.
    net[0].start("sh", "-c", "while :; do pkill -STOP -f 'm raybootd[.]agent'; sleep 0.05; done")
    net[0].cut_off()
    assert ([run.wait() for run in runs[1:]], runs[1].out) == ([0, 0], "attempt 1\n")


def test_a_cut_off_head_with_a_store_costs_no_actor_though_the_other_agents_are_late(hosts):
    need_store()
    net = hosts(3)
    net.serve("--silence-timeout", "3s", "--head-store", net.folder / "store", *NO_DASHBOARD)
    before = net[1].driver("counters.py", "make", "node1", "node2")
    late = [host.kill("agent", signal.SIGSTOP) for host in net[1:]]
    net.login.sh("cut-off 0; sleep 8")
    for host, agent in zip(net[1:], late, strict=True):
        host.signal(agent, signal.SIGCONT)
    net.until_ready(asked=1, nodes=2, also=lambda status: status["head"] != "node0")
    assert net[1].driver("counters.py", "call", *before) == {
        name: [pid, 2] for name, (pid, _) in before.items()
    }

    other = net.login.raybootd("serve", "--head-store", net.folder / "store", check=False)
    assert (other.returncode, "is in use by another cluster named default" in other.stderr) == (2, True)


@pytest.mark.long
def test_the_last_line_names_the_host_on_which_a_constructor_raised(hosts):
    net = hosts(2)
    job = "import ray\n@ray.remote(label_selector={'raybootd/name': 'node1'})\nclass A:\n"
    job += "    def __init__(self): raise ValueError('no model')\n    def go(self): pass\n"
    runs = net.everywhere("run", *NO_DASHBOARD, "--", "python", "-c", job + "ray.get(A.remote().go.remote())")
    assert [run.wait() for run in runs] == [1, 1]
    assert runs[0].last_line == "raybootd: node1: the command exited with code 1: ValueError: no model"


def test_a_node_whose_disk_is_full_says_so_to_all_and_one_with_other_retries_is_refused(hosts):
    net = hosts(2)
    small_tmp(net[1])()
    (head,) = net.everywhere("run", *NO_DASHBOARD, "--", "true", hosts=net[:1])
    (other,) = net.everywhere("run", "--retries", "1", *NO_DASHBOARD, "--", "true", hosts=net[1:])
    assert (other.wait(), "has --retries 1" in other.last_line) == (69, True)
    (full,) = net.everywhere("run", *NO_DASHBOARD, "--", "true", hosts=net[1:])
    assert [head.wait(), full.wait()] == [69, 69]
    assert head.last_line.startswith("raybootd: node1: ")
    assert "No space left" in head.last_line or "is full" in head.last_line


@pytest.mark.parametrize(
    ("doom", "words"),
    [
        ("ctypes.string_at(0)", "node1: a worker was killed by SIGSEGV"),
        (
            "open('/tmp/raybootd-0/filler', 'wb').write(bytes(50 << 20))",
            "node1: the disk of /tmp/raybootd-0/",
        ),
    ],
)
def test_the_last_line_names_the_host_on_which_a_worker_failed(hosts, doom, words):
    net = hosts(2)
    small_tmp(net[1])
    job = "import ctypes, ray\n@ray.remote(label_selector={'raybootd/name': 'node1'})\n"
    job += f"class A:\n    def go(self): {doom}\n"
    runs = net.everywhere("run", *NO_DASHBOARD, "--", "python", "-c", job + "ray.get(A.remote().go.remote())")
    # If the disk check is the first to notice, the node is quarantined, and too few are left.
    assert [run.wait() for run in runs] in ([1, 1], [69, 69] * ("disk" in words))
    assert [words in run.last_line for run in runs] == [True, True]
