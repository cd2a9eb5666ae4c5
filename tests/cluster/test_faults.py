"""One standing cluster, and each fault of a process or a worker's host in turn."""

import signal

import pytest

from tests.conftest import open_net
from tests.hosts import restarts, until

SILENCE = 4


@pytest.fixture(scope="module")
def standing():
    with open_net(3) as net:
        net.agents = net.serve("--silence-timeout", f"{SILENCE}s")
        yield net


@pytest.fixture
def net(standing):
    standing.before = standing.until_ready()
    return standing


def until_restarted(net, *counts):
    wanted = [before + more for before, more in zip(restarts(net.before), counts, strict=True)]
    return net.until_ready(also=lambda status: restarts(status) == wanted)


def verdict(host):
    why = host.why()
    return why["node"], why["process"], why["signal"]


@pytest.mark.parametrize(
    ("index", "process", "number"),
    [
        (2, "raylet", signal.SIGKILL),
        (1, "raylet", signal.SIGTERM),
        (2, "dashboard_agent", signal.SIGTERM),
        (1, "runtime_env_agent", signal.SIGKILL),
        (2, "ray start", signal.SIGKILL),
    ],
)
def test_a_worker_whose_process_ends_returns_with_a_clean_slate(net, index, process, number):
    name = f"node{index}"
    net[0].driver("counters.py", "make", name)
    assert "sleep 77777" in net[index].processes().values()
    net[index].kill(process, number)
    until_restarted(net, 0, index == 1, index == 2)
    assert verdict(net[0]) == (name, process, None if process.endswith("_agent") else number.name)
    assert "sleep 77777" not in net[index].processes().values()
    assert net[0].driver("alive.py") == ["node0", "node1", "node2"]


def test_what_ray_can_live_without_comes_back_and_costs_no_work(net):
    before = net[0].driver("counters.py", "make", "node0", "node1")
    for index, process, number in [
        (0, "dashboard", signal.SIGKILL),
        (0, "monitor", signal.SIGKILL),
        (1, "log_monitor", signal.SIGTERM),
    ]:
        old = net[index].kill(process, number)
        net.agents[index].says(f"was killed by {number.name}; starting it again")
        until(lambda: net[index].pid(process) != old)
    until(lambda: net[1].get("/api/gcs_healthz", "http://127.0.0.1:8265")[0] == 200)
    assert net[0].driver("counters.py", "kill", "node0", "node1") == {
        name: [pid, 2] for name, (pid, _) in before.items()
    }
    assert 'raybootd_restarts_total{cause="signal",process="dashboard"} 1.0' in net[0].get("/metrics")[1]
    until_restarted(net, 0, 0, 0)


def test_agents_that_are_killed_frozen_or_reloaded_cost_nothing(net):
    names = ("node0", "node1", "node2")
    before = net[0].driver("counters.py", "make", *names)
    old = [net[0].kill("agent"), net[1].kill("agent", signal.SIGSTOP), net[2].pid("agent")]
    net.agents[2].signal(signal.SIGHUP)
    net.agents[1].says("the agent froze; a new one carries on")
    assert [host.pid("agent") in old for host in net] == [False] * 3
    assert net[1].driver("counters.py", "kill", *names) == {
        name: [pid, 2] for name, (pid, _) in before.items()
    }
    assert until_restarted(net, 0, 0, 0)["epoch"] == 1


def test_a_blip_costs_nothing_and_a_node_that_was_cut_off_rejoins(net):
    before = net[0].driver("counters.py", "make", "node2")
    net.login.sh(f"cut-off 2; sleep {SILENCE - 2}; reconnect 2")
    assert net[0].driver("counters.py", "call", "node2")["node2"] == [before["node2"][0], 2]

    net[2].cut_off()
    until(lambda: net[0].status()["nodes"][2]["state"] == "lost", timeout=30)
    assert net[0].driver("alive.py") == ["node0", "node1"]
    assert (net[0].status()["state"], net[0].status()["missing"]) == ("degraded", ["node2"])
    assert net[2].get("/readyz")[0] == 503
    net[2].reconnect()
    assert until_restarted(net, 0, 0, 1)["epoch"] == 1
    assert verdict(net[2]) == ("node2", "host", None)


def test_frozen_processes_are_found(net):
    """All at once, since each takes a minute."""
    net[1].kill("raylet", signal.SIGSTOP)
    net[2].kill("runtime_env_agent", signal.SIGSTOP)
    frozen = net[0].kill("dashboard", signal.SIGSTOP)
    net.agents[1].says("the raylet froze")
    net.agents[2].says("the runtime-env agent froze")
    net.agents[0].says("the dashboard froze")
    until_restarted(net, 0, 1, 1)
    assert net[0].pid("dashboard") != frozen


@pytest.mark.parametrize(
    ("process", "number"),
    [("gcs_server", signal.SIGTERM), ("raylet", signal.SIGKILL), ("gcs_server", signal.SIGSTOP)],
)
def test_after_a_fault_of_the_heads_ray_every_worker_joins_the_new_session(net, process, number):
    net[0].kill(process, number)
    status = net.until_ready(also=lambda status: status["session"] != net.before["session"], timeout=200)
    assert (status["head"], status["epoch"]) == ("node0", 1)
    assert verdict(net[1]) == ("node0", process, None if number == signal.SIGSTOP else number.name)
    assert net[2].driver("alive.py") == ["node0", "node1", "node2"]


def test_deleted_sockets_are_noticed(net):
    net[1].sh("rm -rf /tmp/raybootd-*/*/session_latest/sockets")
    until_restarted(net, 0, 1, 0)
    assert "temp cleaner" in net[0].why()["summary"]


def test_a_host_that_reboots_at_once_is_no_duplicate(net):
    net[2].power_off()
    net[2].power_on()
    (net.agents[2],) = net.everywhere("serve", "--silence-timeout", f"{SILENCE}s", hosts=net[2:])
    net.agents[2].says("joined node0")
    net.until_ready(asked=2)
    assert net[0].driver("alive.py") == ["node0", "node1", "node2"]
