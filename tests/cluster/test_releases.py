"""A running cluster upgrades from the last release, and what any release stored still opens."""

import signal

import pytest

from tests.conftest import need_store
from tests.hosts import NO_DASHBOARD, RAYBOOTD, ROOT, SMALL, restarts, until
from tests.releases import RELEASES, Installation, unpack

NAMES = ("node0", "node1", "node2")


def test_a_rolling_upgrade_and_its_way_back_cost_no_actor(hosts):
    """The release did not encrypt by default, so the cluster does without until it is stopped."""
    net = hosts(3)
    old = unpack(RELEASES[-1], net.folder / "old")
    code = [Installation(host, old) for host in net]
    keepers = [
        net.everywhere("serve", *NO_DASHBOARD, hosts=[host], env=code[host.index].env)[0] for host in net
    ]
    net.until_ready()
    actors = net[0].driver("counters.py", "make", *NAMES)

    def every_actor_remembers():
        nonlocal actors
        before, actors = actors, net[0].driver("counters.py", "call", *NAMES)
        assert actors == {name: [pid, count + 1] for name, (pid, count) in before.items()}

    def reload(index, source):
        code[index].install(source)
        agent, reloads = net[index].pid("agent"), keepers[index].err.count("reloaded")
        keepers[index].signal(signal.SIGHUP)
        until(lambda: keepers[index].err.count("reloaded") > reloads)
        assert net[index].pid("agent") != agent
        assert net.until_ready(asked=index, also=lambda status: status["failover_possible"])["epoch"] == 1

    def a_killed_raylet_returns(index):
        wanted = [count + (rank == index) for rank, count in enumerate(restarts(net.until_ready()))]
        net[index].kill("raylet")
        net.until_ready(also=lambda status: restarts(status) == wanted)
        assert net[0].why()["summary"] == f"node{index}: the raylet was killed by SIGKILL"
        actors.update(net[0].driver("counters.py", "make", f"node{index}"))

    # An old head with new workers: one was reloaded under its old keeper, and one has started anew.
    reload(1, ROOT)
    assert "only at a restart" not in keepers[1].err
    keepers[2].signal(signal.SIGTERM)
    assert keepers[2].wait() == 0
    code[2].install(ROOT)
    keepers[2] = net.everywhere("serve", *NO_DASHBOARD, hosts=[net[2]], env=code[2].env)[0]
    assert [net.until_ready(asked=index)["tls"] for index in (2, 1)] == [False, False]
    assert "not encrypted" in net[2].raybootd("status").stdout
    actors.update(net[0].driver("counters.py", "make", "node2"))
    every_actor_remembers()
    a_killed_raylet_returns(1)

    # A new head, under an old keeper, with old workers, one of them under a new keeper.
    for index, source in enumerate((ROOT, old, old)):
        reload(index, source)
    every_actor_remembers()
    a_killed_raylet_returns(2)
    every_actor_remembers()

    net[0].raybootd("stop")
    assert [keeper.wait() for keeper in keepers] == [0, 0, 0]
    net.everywhere("serve", *NO_DASHBOARD)
    assert net.until_ready()["tls"] is True


@pytest.mark.parametrize("release", RELEASES)
def test_what_the_release_stored_opens_whole(hosts, release):
    need_store()
    (host,) = net = hosts(1)
    old = {"PYTHONPATH": str(unpack(release, net.folder / "old"))}
    state, logs, store, config = (net.folder / name for name in ("state", "logs", "store", "raybootd.toml"))
    options = ("--state-dir", state, "--log-dir", logs, "--head-store", store, "--grace", "1s")
    written = host.raybootd("install-service", "--dry-run", *options, *SMALL, *NO_DASHBOARD, env=old).stdout
    config.write_text(written.partition("raybootd.toml\n")[2].partition("\n# /etc/")[0])
    env = {"RAYBOOTD_CONFIG": str(config)}
    net.env |= env
    assert str(store) in config.read_text()
    settings = host.raybootd("config", env=old).stdout.splitlines()
    assert {" ".join(line.split()) for line in settings} <= {
        " ".join(line.split()) for line in host.raybootd("config").stdout.splitlines()
    }

    def in_ray(line):
        program = f"import ray; from ray.experimental import internal_kv as kv; ray.init(); {line}"
        return host.raybootd("exec", "--", "python", "-c", program).stdout

    first = host.start(RAYBOOTD, "serve", env=old)
    epoch = net.until_ready()["epoch"]
    in_ray("kv._internal_kv_put(b'kept', b'by the release')")
    host.kill("log_monitor")
    first.says("starting it again")
    host.raybootd("stop", env=old)
    assert first.wait() == 0
    for where in ((), ("--log-dir", logs)):
        assert host.why(*where)["summary"] == "node0: the log monitor was killed by SIGKILL"
        assert "the slowest was node0" in host.raybootd("why", "--timeline", *where).stdout
    copied = {file: file.read_bytes() for file in logs.rglob("*") if file.is_file()}

    second = host.start(RAYBOOTD, "serve")
    assert net.until_ready()["epoch"] == epoch + 1
    assert "by the release" in in_ray("print(kv._internal_kv_get(b'kept'))")
    host.raybootd("stop")
    assert second.wait() == 0
    assert "damaged" not in second.err
    assert [file for file, data in copied.items() if not file.read_bytes().startswith(data)] == []
