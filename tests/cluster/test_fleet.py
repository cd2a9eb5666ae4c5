"""The Ansible role, run by real Ansible over real sshd, on hosts with real systemd. Each test goes on from the last."""

import base64
import json
import re
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from raybootd import __version__
from tests.conftest import lacking, need, need_module, open_net
from tests.hosts import JOBS, ROOT, SMALL, restarts

pytestmark = pytest.mark.long

WHEELS = ROOT / ".tools" / "wheels"
VENV = "/opt/raybootd"
SETTINGS = {
    "ray_args": SMALL[1],
    "head_args": "--include-dashboard=false",
    "grace": "3s",
    "sidecar": {"quoted": "test \"é\" = 'é' && exec sleep 4242", "plain": "exec sleep 4243"},
}


@pytest.fixture(scope="module")
def net():
    need("systemctl", "dbus-daemon", "sshd", "ssh", root=True)
    need_module("ansible")
    if not any(WHEELS.glob("ray-*")):
        lacking(f"needs the wheels of the dependencies in {WHEELS}")
    with open_net(3, "with-sshd", "with-systemd") as net:
        del net.env["RAYBOOTD_SECRET"]
        site = sysconfig.get_path("purelib", "venv", {"base": VENV})
        for host in net:
            host.prefix = ["sd", str(host.index)]
            host.run("chmod", "o+x", *(folder for folder in ROOT.parents if folder.parts[1:2] != ("tmp",)))
            # This sshd is a service of the host's systemd, and so sees the host's own files.
            sshd = ("/usr/sbin/sshd", "-D", "-p", "2222", "-f", net.folder / "ssh" / "sshd_config")
            host.run("systemd-run", "--property=RuntimeDirectory=sshd", *sshd)
        # To save time, all but the last host find the dependencies there already.
        for host in net[:2]:
            host.sh(f"mkdir -p {site}; echo {sysconfig.get_path('purelib')} >{site}/borrowed.pth")
        (net.folder / "index").mkdir()
        yield net


def play(net, count, *options, check=True, **variables):
    ssh = net.folder / "ssh"
    variables = {
        "ansible_port": 2222,
        "ansible_become": False,  # it logs in as root
        "ansible_pipelining": True,
        "ansible_python_interpreter": sys.executable,
        "ansible_ssh_common_args": f"-F {ssh}/ssh_config",
        "raybootd_python": str(Path(sys.executable).resolve()),
        "raybootd_pip_args": ["--no-index", f"--find-links={WHEELS}", f"--find-links={net.folder}/index"],
        "raybootd_settings": SETTINGS,
        "raybootd_timeout": "4m",
    } | variables
    inventory = {"raybootd": {"hosts": {host.name: None for host in net[:count]}, "vars": variables}}
    (net.folder / "inventory.json").write_text(json.dumps(inventory))
    done = net.login.run(
        *(sys.executable, "-m", "ansible", "playbook", "-vvv", "--diff", *options),
        *("-i", net.folder / "inventory.json", "deploy/ansible/raybootd.yml"),
        # With no way out, the wheel is built by the hatchling that is here. pip reads this variable backwards.
        env={"PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_INDEX": "1", "LC_ALL": "C.UTF-8"},
        check=False,
        timeout=450,
    )
    said = done.stdout + done.stderr
    assert (done.returncode == 0) == check, said[-6000:]
    return said


def changed(said):
    return [int(count) for count in re.findall(r"^node\d +: ok=\d+ +changed=(\d+)", said, re.MULTILINE)]


def secret_of(host):
    return host.sh("cat /etc/raybootd/secret")


def assert_not_logged(net, secret, said):
    logs = said + "".join(host.run("journalctl", "--output=export").stdout for host in net)
    assert len(secret) > 20
    assert secret.strip() not in logs
    assert base64.b64encode(secret.encode()).decode()[:24] not in logs


def driver(host, *args):
    lines = host.run("/usr/local/bin/raybootd", "exec", "--", "python", JOBS / "counters.py", *args).stdout
    return json.loads(next(line for line in lines.splitlines() if line.startswith("{")))


def states(host):
    return [node["state"] for node in host.status()["nodes"]]


def test_the_example_inventory_keeps_its_hosts_in_order(net):
    listed = net.login.run(
        *(sys.executable, "-m", "ansible", "inventory", "-i", "deploy/ansible/inventory.yml", "--list"),
        env={"LC_ALL": "C.UTF-8"},
    )
    assert json.loads(listed.stdout)["raybootd"]["hosts"] == [f"gpu{n:02}" for n in range(1, 17)]


def test_one_command_ends_with_a_ready_cluster_and_logs_no_secret(net):
    said = play(net, 2)
    assert states(net[0]) == ["ready"] * 2
    assert net[1].sh("systemctl is-enabled raybootd; stat -c '%a %U' /etc/raybootd/secret") == (
        "enabled\n600 root\n"
    )
    assert {"sleep 4242", "sleep 4243"} <= set(net[1].processes().values())
    assert_not_logged(net, secret_of(net[1]), said)


def test_a_second_run_changes_nothing(net):
    agents = [host.pid("agent") for host in net[:2]]
    assert changed(play(net, 2)) == [0, 0]
    assert [host.pid("agent") for host in net[:2]] == agents


def test_it_refuses_to_found_a_second_cluster_or_to_change_ray(net):
    said = play(net, 3, "--limit", "node2", check=False)
    assert '"msg": "None of these hosts is in a cluster yet, and node0, node1 may be' in said
    said = play(net, 2, check=False, raybootd_ray_version="2.52.0")
    assert ('"msg": "A cluster has one version of Ray' in said, changed(said)) == (True, [0, 0])


def test_a_new_host_gets_the_clusters_secret_and_ray(net):
    before = driver(net[0], "make", "node0", "node1")
    # A newer Ray has come out meanwhile, with which the new host would be refused.
    with zipfile.ZipFile(net.folder / "index" / "ray-99.0.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("ray-99.0.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: ray\nVersion: 99.0.0\n")
        wheel.writestr("ray-99.0.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("ray-99.0.0.dist-info/RECORD", "")
    said = play(net, 3)
    assert (states(net[2]), restarts(net[0].status())) == (["ready"] * 3, [0] * 3)
    assert driver(net[2], "call", *before) == {name: [pid, 2] for name, (pid, _) in before.items()}
    assert "which ends this host's work: " not in said
    assert_not_logged(net, secret_of(net[2]), said)


def test_a_newer_raybootd_with_a_new_secret_and_settings_leaves_running_work_alone(net):
    before = driver(net[0], "keep", "node0", "node1", "node2")
    newer = net.folder / "newer"
    shutil.copytree(ROOT / "raybootd", newer / "raybootd", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, newer)
    first = newer / "raybootd" / "__init__.py"
    first.write_text(first.read_text().replace(f'"{__version__}"', '"99.0.0"'))
    secret = "a new secret, from the vault\n"

    said = play(
        net, 3, raybootd_source=str(newer), raybootd_secret=secret, raybootd_settings=SETTINGS | {"gpus": 0}
    )
    assert (states(net[2]), restarts(net[0].status())) == (["ready"] * 3, [0] * 3)
    assert all('version="99.0.0"' in host.get("/metrics")[1] for host in net)
    assert driver(net[2], "call", *before) == {name: [pid, n + 1] for name, (pid, n) in before.items()}
    assert said.count("which ends this host's work: gpus") == 3
    assert [host.sh("cat /run/raybootd/raybootd.secret") for host in net] == [secret] * 3
    assert_not_logged(net, secret, said)
