"""Hosts as they are in the field: odd addresses, ports, limits and folders."""

import json
import signal
import time

import pytest

from tests.conftest import need, need_module
from tests.hardware import FakePort
from tests.hosts import JOBS, NO_DASHBOARD, RAYBOOTD, SMALL, until

LOOK = ("--", "python", JOBS / "everywhere.py")
HOLD = "import socket, sys, time; held = [socket.create_server(('', int(p))) for p in sys.argv[1:]];"
HOLD += "print('held', flush=True); time.sleep(999)"


def own_hosts_file(host, text):
    file = host.net.folder / f"hosts-{host.name}"
    file.write_text(f"127.0.0.1 localhost\n{text}")
    host.run("mount", "--bind", file, "/etc/hosts")
    return file


def add_decoy(host):
    """An interface that comes first and has the default route, which leads nowhere."""
    host.sh(
        """ip link add docker0 type bridge; ip addr add 10.78.0.1/24 dev docker0; ip link set docker0 up
        ip route add default dev docker0 src 10.78.0.1"""
    )


def addresses(run):
    return {name: node["NodeManagerAddress"] for name, node in json.loads(run.out)["nodes"].items()}


def test_gloo_forms_a_group_despite_a_decoy_interface_and_a_name_on_loopback(hosts):
    need_module("torch")
    net = hosts(2)
    for host, other in [net.hosts, net.hosts[::-1]]:
        add_decoy(host)
        own_hosts_file(host, f"127.0.1.1 {host.name}\n{other.address} {other.name}\n")
    runs = net.everywhere("run", *NO_DASHBOARD, "--", "python", JOBS / "all_reduce.py")
    assert [run.wait() for run in runs] == [0, 0]
    assert runs[0].out.splitlines()[-1] == "[3, 3]"


def test_a_head_that_knows_no_peer_uses_the_address_at_which_it_is_reached(hosts):
    net = hosts(2)
    add_decoy(net[0])
    own_hosts_file(net[0], "127.0.1.1 node0\n")
    runs = [
        host.start(RAYBOOTD, "run", "--peers", "node0", "--nodes", "2", *SMALL, *NO_DASHBOARD, *LOOK)
        for host in net
    ]
    assert [run.wait() for run in runs] == [0, 0]
    assert addresses(runs[0]) == {"node0": "10.77.0.10", "node1": "10.77.0.11"}


def test_ipv6_only(hosts):
    net = hosts(2)
    for host in net:
        host.sh(f"ip -4 addr flush dev eth0; ip addr add fd77::{host.index + 1}/64 dev eth0 nodad")
        own_hosts_file(host, "fd77::1 node0\nfd77::2 node1\n")
    runs = net.everywhere("run", *LOOK)
    assert [run.wait() for run in runs] == [0, 0]
    assert addresses(runs[0]) == {"node0": "fd77::1", "node1": "fd77::2"}


@pytest.mark.parametrize("store", [False, True])
def test_rays_tls_settings_are_passed_on(hosts, store):
    need("openssl")
    net = hosts(2)
    key, cert = net.folder / "key", net.folder / "cert"
    names = "subjectAltName=IP:10.77.0.10,IP:10.77.0.11,IP:127.0.0.1,DNS:localhost"
    net.login.sh(
        f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=ray -addext {names} -keyout {key} -out {cert}"
    )
    files = {"SERVER_KEY": key, "SERVER_CERT": cert, "CA_CERT": cert}
    env = {"RAY_USE_TLS": "1"} | {f"RAY_TLS_{name}": str(file) for name, file in files.items()}
    job = (
        f"openssl s_client -connect $RAY_ADDRESS </dev/null 2>&1 | grep -c ^subject=; python {JOBS}/alive.py"
    )
    options = ("--head-store", net.folder / "store") if store else ()
    runs = net.everywhere("run", *options, *NO_DASHBOARD, "--", "sh", "-c", job, env=env)
    assert [run.wait() for run in runs] == [0, 0]
    # With a store, the head is a second node on its host.
    assert runs[0].out == f"1\n{json.dumps(['node0'] * (1 + store) + ['node1'])}\n"


def test_names_that_resolve_late_or_anew_and_rank_order_that_is_not_the_names(hosts):
    net = hosts(2)
    files = [own_hosts_file(host, "") for host in net]
    line = (RAYBOOTD, "serve", "--peers", "gpu10,gpu9", "--silence-timeout", "2s", *SMALL, *NO_DASHBOARD)
    line += ("--tls",)  # the new address needs a new certificate too
    agents = [host.start(*line) for host in net]
    agents[0].says("gpu10 does not resolve")
    for file in files:
        file.write_text("10.77.0.11 gpu10\n10.77.0.10 gpu9\n")
    assert [(node["name"], node["rank"]) for node in net.until_ready()["nodes"]] == [
        ("node1", 0),
        ("node0", 1),
    ]

    # As a pod does, the head returns under its name with a new address.
    net[1].power_off()
    net[1].power_on()
    net[1].sh("ip addr flush dev eth0; ip addr add 10.77.0.99/24 dev eth0")
    for file in (files[0], own_hosts_file(net[1], "")):
        file.write_text("10.77.0.99 gpu10\n10.77.0.10 gpu9\n")
    net[1].start(*line)
    net.until_ready(also=lambda status: status["ray_address"] == "10.77.0.99:6379")


def test_a_one_way_firewall_is_named_by_doctor_and_by_run(hosts):
    need("nft")
    net = hosts(2)
    rule = "table inet f { chain in { type filter hook input priority 0; ip saddr 10.77.0.10 ct state new drop; }; }"
    net[1].run("nft", "-f", "-", input=rule.replace("ct state new", "tcp flags == syn"))
    doctors = [host.start(RAYBOOTD, "doctor", *net.peers) for host in net]
    assert [doctor.wait() for doctor in doctors] == [1, 1]
    assert "node0 cannot reach node1 (10.77.0.11) on port" in doctors[1].out
    assert "node1 cannot reach" not in doctors[1].out

    head, worker = net.everywhere("run", *NO_DASHBOARD, "--", "echo", "began")
    assert worker.wait() == 69
    assert "the head node0 cannot reach it on 10.77.0.11 port" in worker.last_line
    head.says("cannot reach it")
    assert head.out == ""


def test_ports_avoid_the_ephemeral_range_and_other_programs_and_limits_are_heeded(hosts):
    (host,) = net = hosts(1)
    host.sh("echo 9000 65000 >/proc/sys/net/ipv4/ip_local_port_range")
    held = (8265, 6379, 1280, 2100)
    host.start("python3", "-c", HOLD, *held).says("held")
    net.folder.joinpath("theirs").mkdir()
    host.sh(f"ln -s {net.folder}/theirs /tmp/raybootd-0")
    job = f"python {JOBS}/everywhere.py; ulimit -n; ss -Hltnp"
    run = host.run(
        "prlimit", "--nofile=1024:4096", "taskset", "-c", "0", RAYBOOTD, "run", "--", "sh", "-c", job
    )
    seen, files, *sockets = run.stdout.splitlines()
    node = json.loads(seen)["nodes"]["node0"]
    assert (node["Resources"]["CPU"], files) == (1, "4096")
    assert node["RayletSocketName"].startswith("/tmp/raybootd-0b/")
    assert len(sockets) - len(held) - 1 >= 5  # Ray's: all but the held ones and the agent's
    assert all(any(name in line for line in sockets) for name in ("raylet", "gcs_server"))
    assert [line for line in sockets if int(line.split()[3].rpartition(":")[2]) >= 9000] == []
    assert "only 4096 open files" in run.stderr
    assert "since 8265 is taken" in run.stderr

    for fixed in (("--head-args", "--dashboard-port 8265"), ("--port", "8265")):
        refused = host.raybootd("run", *fixed, "--", "true", check=False)
        assert refused.returncode == 69
        assert "port 8265 on node0 is held by python" in refused.stderr.splitlines()[-1]


def test_two_clusters_on_the_same_hosts_leave_each_other_alone(hosts):
    net = hosts(2)
    agents = {name: net.everywhere("serve", "--cluster", name, *NO_DASHBOARD) for name in ("a", "b")}
    for name in agents:
        net[1].raybootd("wait", "--cluster", name)
    net[1].raybootd("stop", "--cluster", "a")
    assert [agent.wait() for agent in agents["a"]] == [0, 0]
    assert (net.until_ready()["cluster"], net[0].driver("alive.py")) == ("b", ["node0", "node1"])


def test_a_node_short_of_gpus_is_refused_a_spare_steps_in_and_a_restart_waits_for_gpu_memory(
    hosts, fake_gpus
):
    net = hosts(3)
    line = (RAYBOOTD, "serve", *net.peers, "--nodes", "2", "--gpus", "8", *SMALL, *NO_DASHBOARD)
    agents = [
        host.start(*line, env=fake_gpus(net, count)) for host, count in zip(net, (8, 7, 8), strict=True)
    ]
    assert agents[1].wait() == 69
    assert "node1: is refused: it sees 7 GPUs, but --gpus asks for 8" in agents[1].last_line
    net.until_ready(nodes=2)

    (net.folder / "holder").write_text(str(net[0].driver("counters.py", "make", "node2")["node2"][0]))
    net[2].kill("raylet")
    agents[2].says("starting Ray again")
    time.sleep(3)
    assert not any("raybootd.patches.node.starter" in line for line in net[2].processes().values())
    (net.folder / "holder").unlink()
    net.until_ready(nodes=2)


def test_slow_agents_of_rays_own_are_waited_for(hosts):
    """Ray alone gives them 15 s."""
    from ray import _raylet

    (host,) = net = hosts(1)
    woke = net.folder / "woke"
    slow = "import sys, time\nif any(word.endswith('dashboard/agent.py') for word in sys.orig_argv):\n"
    slow += f"    time.sleep(20)\n    open('{woke}', 'w').close()\n"
    (net.folder / "sitecustomize.py").write_text(slow)
    env = {"PYTHONPATH": f"{net.folder}:{net.env.get('PYTHONPATH', '')}"}
    agent = host.start(RAYBOOTD, "serve", *SMALL, *NO_DASHBOARD, env=env)
    host.raybootd("wait")
    if hasattr(_raylet, "DASHBOARD_AGENT_LISTEN_PORT_NAME"):  # older agents do not say when they serve
        assert woke.exists()
    assert host.pid("dashboard_agent")
    assert "again" not in agent.err


def test_a_driver_starts_though_workers_take_longer_than_the_raylet_waits_for_them(hosts):
    (host,) = net = hosts(1)
    slow = "import sys, time\nif 'default_worker.py' in ' '.join(sys.orig_argv):\n    time.sleep(600)\n"
    (net.folder / "sitecustomize.py").write_text(slow)
    path = f"{net.folder}:{net.env.get('PYTHONPATH', '')}"
    env = {"PYTHONPATH": path, "RAY_worker_register_timeout_seconds": "2"}
    line = ("--", "python", "-c", "import ray; ray.init(); exit(7)")
    assert host.start(RAYBOOTD, "run", *SMALL, *NO_DASHBOARD, *line, env=env).wait(90) == 7


def test_a_ray_without_the_expected_internals_is_started_plainly(hosts):
    (host,) = net = hosts(1)
    change = "import sys\nif 'raybootd.patches.node.starter' in sys.orig_argv:\n"
    change += "    from ray._private import services\n    del services.RAYLET_EXECUTABLE\n"
    (net.folder / "sitecustomize.py").write_text(change)
    agent = host.start(
        RAYBOOTD,
        "serve",
        *SMALL,
        *NO_DASHBOARD,
        env={"PYTHONPATH": f"{net.folder}:{net.env.get('PYTHONPATH', '')}"},
    )
    session = net.until_ready()["session"]
    assert "plain `ray start` is used" in host.sh("cat /tmp/raybootd-0/node0/*/*/logs/*/ray.log")
    host.kill("raylet", signal.SIGTERM)
    agent.says("the raylet")
    net.until_ready(also=lambda status: status["session"] != session)


def test_with_a_moved_module_a_local_cluster_works_keeps_the_dashboards_home_and_says_what_is_off(hosts):
    (host,) = net = hosts(1)
    change = "import sys\nif 'raybootd.patches.node.starter' in sys.orig_argv:\n    sys.modules['ray._private.node'] = None\n"
    (net.folder / "sitecustomize.py").write_text(change)
    env = {"PYTHONPATH": f"{net.folder}:{net.env.get('PYTHONPATH', '')}"}
    agent = host.start(RAYBOOTD, "serve", "--local", "2", *SMALL, env=env)
    status = net.until_ready(nodes=2)
    assert ["plain `ray start` is used" in node["reason"] for node in status["nodes"]] == [True, True]
    assert "this Ray has no ray." in agent.err
    assert f"HOME={net.env['HOME']}\0" not in host.sh(f"cat /proc/{host.pid('dashboard')}/environ")


def test_doctor_says_when_ray_is_newer_than_any_that_was_tested(hosts):
    (host,) = net = hosts(1)
    (net.folder / "ray-2.99.0.dist-info").mkdir()
    answer = host.raybootd("doctor", env={"PYTHONPATH": f"{net.folder}:{net.env.get('PYTHONPATH', '')}"})
    assert "Ray 2.99.0 is newer than" in answer.stdout


def test_doctor_on_one_host_names_each_limit_with_its_remedy(hosts):
    (host,) = net = hosts(1)
    assert json.loads(host.raybootd("doctor", "--json").stdout)["ok"]
    host.sh("mount -t tmpfs -o size=64m tmpfs /dev/shm")  # A remount is refused in a user namespace.
    host.sh(f"echo s >{net.folder}/secret && chmod 644 {net.folder}/secret")
    line = (
        "prlimit",
        "--nofile=1024:1024",
        "--nproc=512",
        RAYBOOTD,
        "doctor",
        "--json",
        "--gpus",
        "8",
        "--secret-file",
        net.folder / "secret",
    )
    answer = host.run(*line, check=False)
    faults = {
        finding["check"]: finding["remedy"]
        for finding in json.loads(answer.stdout)["findings"]
        if finding["level"] == "fault"
    }
    assert (answer.returncode, sorted(faults)) == (
        1,
        ["/dev/shm", "GPUs", "open files", "processes", "secret"],
    )
    assert "--shm-size" in faults["/dev/shm"]
    assert all(faults.values())


def test_doctors_find_the_odd_ones_out(hosts, fake_gpus):
    net = hosts(5)
    healthy = [host.start(RAYBOOTD, "doctor", *net.peers, env=fake_gpus(net, 8)) for host in net]
    assert [doctor.wait() for doctor in healthy] == [0] * 5

    net[1].sh("ip link set eth0 mtu 1400")
    for host in net:
        for device in ("mlx5_0", "mlx5_1"):
            FakePort(net.folder / host.name, device, active=(host.index, device) != (3, "mlx5_1"))
        host.run("mount", "--bind", net.folder / host.name, "/sys/class")
    (net.folder / "sitecustomize.py").write_text(
        "import time\nnow = time.time\ntime.time = lambda: now() + 90\n"
    )
    odd = {2: fake_gpus(net, 7), 3: {"PYTHONPATH": f"{net.folder}:{net.env.get('PYTHONPATH', '')}"}}
    line = (RAYBOOTD, "doctor", *net.peers, "--join-timeout", "10s")
    doctors = [host.start(*line, env=fake_gpus(net, 8) | odd.get(host.index, {})) for host in net[:4]]
    assert [doctor.wait() for doctor in doctors] == [1] * 4
    for words in (
        "node2 has 7 GPUs; the other 3 have 8",
        "node1 has MTU 1400",
        "node3 has active RDMA ports: 1 at 400 Gb/sec; the other 3 have 2 at 400 Gb/sec",
        "clock is 90s ahead",
        "no doctor on node4",
    ):
        assert words in doctors[1].out


def test_a_late_rank_0_joins_as_a_worker(hosts):
    net = hosts(3)
    net.everywhere("serve", *NO_DASHBOARD, hosts=net[1:])
    until(lambda: net[2].status().get("head") == "node1")
    net.everywhere("serve", *NO_DASHBOARD, hosts=net[:1])
    assert [node["role"] for node in net.until_ready()["nodes"]] == ["worker", "head", "worker"]
