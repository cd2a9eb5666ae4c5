"""The service, under a real systemd on each of three hosts."""

import json
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.conftest import need, open_net
from tests.hosts import JOBS, RAYBOOTD, ROOT, SMALL, restarts, until

CONFIG = "/etc/raybootd/raybootd.toml"
UNIT = "/etc/systemd/system/raybootd.service"
REPAIRS = (ROOT / "docs/hardware.md").read_text().partition("\n## Repairs")[2].partition("\n## ")[0]
# A task is the service's child, as a repair is.
IN_THE_SERVICE = """
import os, subprocess, sys, ray
ray.init(logging_level="ERROR")
@ray.remote(label_selector={"raybootd/name": "node1"}, max_retries=0)
def run(line, reason):
    return subprocess.run(line, shell=True, env=os.environ | {"RAYBOOTD_REASON": reason}).returncode
sys.exit(ray.get(run.remote(*sys.argv[1:])))
"""


@pytest.fixture(scope="module")
def net():
    need("systemctl", "dbus-daemon", root=True)
    with open_net(3, "with-systemd") as net:
        del net.env["RAYBOOTD_SECRET"]
        net.login.raybootd("secret", net.folder / "secret")
        for host in net:
            host.prefix = ["sd", str(host.index)]
            # Each host has its own copy-on-write view of these.
            host.run("chmod", "o+x", *(folder for folder in ROOT.parents if folder.parts[1:2] != ("tmp",)))
        yield net


def unit(host, name):
    return host.run("systemctl", "show", "--value", f"--property={name}", "raybootd").stdout.strip()


def journal(host, *options):
    return host.run("journalctl", "--unit=raybootd", "--output=cat", *options).stdout


def as_user(host, user, *argv):
    return host.run("setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups", *argv, check=False)


def install_program(host, name, body):
    host.sh(f"cat >/usr/local/bin/{name}; chmod +x /usr/local/bin/{name}", input=f"#!/bin/sh\n{body}\n")


def test_install_writes_all_and_a_host_starts_without_the_others(net):
    line = ("install-service", *net.peers, *SMALL, "--grace", "3s", "--secret-file", net.folder / "secret")
    assert 'peers = "node[0-2]"' in net[0].raybootd(*line, "--dry-run").stdout
    assert net[0].run("test", "-e", CONFIG, check=False).returncode == 1
    for host in reversed(net.hosts):
        assert host.raybootd(*line).stdout.splitlines()[-1] == "Next: systemctl enable --now raybootd"
        host.run("systemctl", "enable", "--now", "raybootd")
        assert host.get("/healthz")[0] == 200
    assert net[0].run("systemd-analyze", "verify", UNIT).stderr == ""
    assert net[0].sh("stat -c '%a %U' /etc/raybootd/secret") == "600 root\n"
    net[1].raybootd("wait")
    until(lambda: unit(net[1], "StatusText") == "worker, 3/3 nodes, head node0")
    assert net[1].sh(f"ps -o user= -p {net[1].pid('raylet')}") == "raybootd\n"


def test_the_group_may_use_it_and_others_may_not(net):
    net[1].sh("useradd --groups raybootd member; useradd outsider")
    job = as_user(net[1], "member", RAYBOOTD, "exec", "--", "python", JOBS / "everywhere.py")
    assert job.returncode == 0, job.stderr
    assert sorted(json.loads(job.stdout)["nodes"]) == ["node0", "node1", "node2"]
    for command in ("status", "why", "wait"):
        refused = as_user(net[1], "outsider", RAYBOOTD, command)
        assert (refused.returncode, "members of the group raybootd" in refused.stderr) == (69, True)


def test_installing_again_keeps_an_admins_edits(net):
    net[2].sh(f"echo '# mine' >>{CONFIG}; echo '# mine' >>{UNIT}")
    assert "has been edited, and is kept" in net[2].raybootd("install-service", "--grace", "4s").stdout
    config = net[2].sh(f"cat {CONFIG}")
    assert all(text in config for text in ("# mine", 'grace = "4s"', 'peers = "node[0-2]"'))
    assert "# mine" in net[2].sh(f"cat {UNIT}")


def test_reload_and_a_frozen_agent_leave_actors_alone(net):
    before = net[0].driver("counters.py", "make", "node0", "node1", "node2")
    keepers = [unit(host, "MainPID") for host in net]
    net[2].kill("agent", signal.SIGSTOP)
    net[0].sh(
        f"""sed -i '1i sidecar = {{ new = "exec sleep 4242" }}\\ngpus = 1' {CONFIG}; systemctl reload raybootd"""
    )
    net[1].sh(f"echo 'pears = 1' >>{CONFIG}; systemctl reload raybootd")
    until(lambda: "only at a restart: gpus" in journal(net[0], "--priority=warning"))
    until(lambda: "sleep 4242" in net[0].processes().values())
    until(lambda: "kept the running settings" in journal(net[1]) and "pears" in journal(net[1]))
    until(lambda: "the agent froze" in journal(net[2]))
    assert "reloaded" not in journal(net[0], "--priority=err")
    assert net[1].driver("counters.py", "call", *before) == {
        name: [pid, 2] for name, (pid, _) in before.items()
    }
    assert ([unit(host, "MainPID") for host in net], restarts(net.until_ready())) == (keepers, [0, 0, 0])


def test_after_a_power_cycle_the_host_rejoins(net):
    net[2].power_off()
    net[2].power_on()
    net.login.start("boot-systemd", 2).wait()
    net.until_ready(asked=2)
    assert net[2].driver("alive.py") == ["node0", "node1", "node2"]


def test_the_manuals_recipes_reset_and_reboot_and_allow_nothing_else(net):
    need("pkcheck")
    host, done = net[1], net.folder / "repairs"
    reset, reboot, either = re.findall(r"^\|[^|]+\| `(.*)` \|$", REPAIRS, re.MULTILINE)

    def repair(line, reason="GPU 1 fell off the bus (Xid 79)"):
        return (
            net[0]
            .raybootd("exec", "--", "python", "-c", IN_THE_SERVICE, line, reason, check=False)
            .returncode
        )

    install_program(host, "nvidia-smi", f'echo "$(id -un) $*" >>{done}; test ! -e {done}.refused')
    units = {
        "polkit": Path("/lib/systemd/system/polkit.service").read_text(),
        "systemd-reboot": "[Unit]\nDefaultDependencies=no\nRequires=shutdown.target\nAfter=shutdown.target\n"
        f"[Service]\nType=oneshot\nExecStart=sh -c 'echo reboot >>{done}'\n",
    }
    for name, text in units.items():
        host.sh(f"cat >/etc/systemd/system/{name}.service", input=text)
    assert repair(reboot) != 0
    host.sh(re.search(r"```sh\n(.*?)```", REPAIRS, re.DOTALL)[1] + "systemctl restart polkit")
    assert repair("systemctl restart systemd-journald || systemctl stop gpu-reset") != 0
    assert (repair(reset), repair(either, "the disk of /tmp is full")) == (0, 0)
    assert done.read_text() == "root --gpu-reset\n"

    Path(f"{done}.refused").touch()
    repair(either)
    until(lambda: done.read_text() == "root --gpu-reset\nroot --gpu-reset\nreboot\n")
    host.sh(f"sed -i /^pears/d {CONFIG}")
    host.power_off()
    host.power_on()
    net.login.start("boot-systemd", 1).wait()
    net.until_ready(asked=1)
    host.sh(f"echo 'pears = 1' >>{CONFIG}")  # as it was


def test_no_stop_and_no_config_error_is_undone(net):
    net[2].run("systemctl", "stop", "raybootd")
    assert (unit(net[2], "ActiveState"), unit(net[2], "Result")) == ("inactive", "success")
    net[0].raybootd("stop")
    for host in net[:2]:
        until(lambda: unit(host, "ActiveState") == "inactive")
        assert not any(sys.prefix in line or "sleep 77777" in line for line in host.processes().values())
    assert net[1].run("systemctl", "start", "raybootd", check=False).returncode != 0
    assert (unit(net[1], "SubState"), unit(net[1], "ExecMainStatus")) == ("failed", "2")


def test_every_nvidia_device_is_made_for_the_service_and_for_its_doctor(net):
    host, calls = net[2], net.folder / "modprobe"
    install_program(host, "nvidia-modprobe", f'echo "$(id -un) $*" >>{calls}')
    host.sh(
        "mount -t tmpfs tmpfs /proc/driver; mkdir /proc/driver/nvidia; cd /proc/driver/nvidia;"
        "mkdir -p gpus/0000:{1b,3d}:00.0 capabilities/gpu0/mig/gi1; touch capabilities/gpu0/mig/gi1/access;"
        r"printf 'Model: \t\t H100\nDevice Minor: \t 0\n' >gpus/0000:1b:00.0/information;"
        r"printf 'Model: \t\t H100\nDevice Minor: \t 12\n' >gpus/0000:3d:00.0/information"
    )
    mig = "-f /proc/driver/nvidia/capabilities/gpu0/mig/gi1/access"
    expected = [f"root {arguments}" for arguments in ("-c 255", "-c 0", "-c 12", "-u -c 0", mig)]
    assert "open files" in host.raybootd("doctor", check=False).stdout
    host.run("systemctl", "start", "raybootd")
    assert calls.read_text().splitlines() == 2 * expected
    assert "nvidia-fabricmanager.service" in unit(host, "After")
