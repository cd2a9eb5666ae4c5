"""`@ray_launch` and `raybootd.testing`, used on a test host as a user would."""

import signal
import sys

from tests.hosts import JOBS, ROOT, until

LAUNCH = (sys.executable, JOBS / "launch_local.py")


def test_ray_launch_returns_the_value(hosts):
    (host,) = hosts(1)
    host.run(*LAUNCH, "value")
    assert host.processes() == {}


def test_ray_launch_takes_the_cluster_down_on_ctrl_c(hosts):
    (host,) = hosts(1)
    script = host.start("env", "--default-signal=INT", *LAUNCH, "interrupted")
    script.says("started")
    script.signal(signal.SIGINT)
    assert script.wait() != 0
    assert (script.last_line, host.processes()) == ("KeyboardInterrupt", {})


def test_under_a_launcher_the_value_is_on_the_head_and_a_failure_is_everywhere(hosts):
    net = hosts(2)
    sky = {"SKYPILOT_NUM_NODES": "2", "SKYPILOT_NODE_IPS": "10.77.0.10\n10.77.0.11"}
    head, worker = (
        host.start(*LAUNCH, "launched", env=sky | {"SKYPILOT_NODE_RANK": str(host.index)}) for host in net
    )
    assert (head.wait(), worker.wait()) == (1, 1)
    assert (head.out, worker.out) == ("2 nodes, head node0\n", "None\n")
    assert head.last_line == "KeyError: 'lost'"
    assert ", in broken\n" in head.err.partition("on the head:")[2]
    assert (
        "RaybootdError: the function did not return: node0: the command exited with code 1"
        in worker.last_line
    )


def test_the_test_cluster(hosts):
    (host,) = hosts(1)
    options = ("-q", "--tb=short", "--noconftest", "-p", "no:cacheprovider")
    out = host.run(
        sys.executable,
        "-m",
        "pytest",
        *options,
        JOBS / "test_with_cluster.py",
        ROOT / "examples" / "test_actor_restart.py",
        timeout=280,
    ).stdout
    assert "3 passed" in out
    assert host.processes() == {}


def test_a_test_cluster_ends_with_a_killed_test(hosts):
    (host,) = hosts(1)
    code = "from raybootd.testing import Cluster; import time;"
    code += "Cluster().add_node(include_dashboard=False); print('up', flush=True); time.sleep(999)"
    test = host.start(sys.executable, "-c", code)
    test.says("up")
    test.signal(signal.SIGKILL)
    until(lambda: host.processes() == {}, timeout=20)
    assert host.sh("find /tmp -name 'raybootd-test-*' -o -name 'session_*'") == ""
