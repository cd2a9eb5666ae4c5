"""docs/runbook.md, followed line by line under real systemd, with a Serve application answering throughout."""

import json
import re
import sys
from datetime import datetime
from pathlib import Path

import pytest

from tests.conftest import need, need_module, need_store, open_net
from tests.hosts import RAYBOOTD, ROOT, SMALL, until

PAGE = (ROOT / "docs" / "runbook.md").read_text()
ASK_FOR_EVER = """
import time, urllib.request
while True:
    try:
        print(urllib.request.urlopen("http://127.0.0.1:8000", timeout=90).read().decode(), flush=True)
    except OSError as error:
        print("failed:", error, flush=True)
    time.sleep(0.3)
"""
APP = """
from ray import serve
@serve.deployment(ray_actor_options={"num_cpus": 0, "label_selector": {"raybootd/name": "node1"}})
def hello(request):
    return "hello"
app = hello.bind()
"""


@pytest.fixture(scope="module")
def net():
    need("systemctl", "dbus-daemon", "curl", root=True)
    need_module("fastapi")
    need_store()
    with open_net(4, "with-systemd") as net:
        del net.env["RAYBOOTD_SECRET"]
        net.env["PATH"] = f"{Path(RAYBOOTD).parent}:{net.env['PATH']}"
        for host in net:
            host.prefix = ["sd", str(host.index)]
            host.run("chmod", "o+x", *(folder for folder in ROOT.parents if folder.parts[1:2] != ("tmp",)))
            # Left to itself, useradd would now give the service another uid on each host.
            host.sh(f"for n in $(seq {host.index}); do useradd --system other$n; done")
            host.sh(f"mkdir -p {net.folder}/shared; ln -s {net.folder}/shared /shared")
        yield net


def follow(net, heading, on=(0, 1, 2)):
    """Run the commands under that heading. Each block begins by saying where: on one host, or on every host."""
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    blocks = re.findall(r"```sh\n# [Oo]n (every host|node\d)[^\n]*\n(.*?)```", section, re.DOTALL)
    assert blocks
    printed = ""
    for where, lines in blocks:
        lines = lines.replace("install-service --peers", f"install-service {SMALL[0]} '{SMALL[1]}' --peers")
        for index in on if where == "every host" else [int(where[4:])]:
            printed += net[index].run("bash", "-ec", lines).stdout
    return printed


def states(net):
    return {node["name"]: node["state"] for node in net[1].status().get("nodes", [])}


def kept_answering(net):
    count = len(net.asker.out)
    until(lambda: len(net.asker.out) > count)
    assert set(net.asker.out.splitlines()) == {"hello"}


def test_install(net):
    follow(net, "Install")
    until(lambda: net.until_ready(nodes=3)["failover_possible"])
    assert len({host.sh("id -u raybootd") for host in net[:3]}) == 1
    report = net[2].raybootd("doctor").stdout
    assert "another voter could take over" in report
    assert "/var/lib/raybootd" in report
    (net.folder / "shared" / "app.py").write_text(APP)
    start = "cd /shared/code; serve run --non-blocking --working-dir . app:app"
    net[1].sh("mkdir /shared/code; mv /shared/app.py /shared/code")
    net[1].raybootd("exec", "--", "sh", "-c", start)
    until(lambda: net[1].get("/", "http://127.0.0.1:8000")[1] == "hello")
    net.asker = net[1].start(sys.executable, "-c", ASK_FOR_EVER)


def test_a_module_in_a_private_home_gets_a_line_with_the_remedy(net):
    net[1].sh("mkdir -m 700 /home/ada; echo 'import helper' >/home/ada/job.py; touch /home/ada/helper.py")
    said = net[1].raybootd("exec", "--", "python", "/home/ada/job.py").stderr
    assert re.search(r'cannot read /home/ada/helper.py.*"working_dir": "/home/ada"', said)


def test_be_told(net):
    follow(net, "Be told when something happens")
    until(lambda: all(not node["differs"] for node in net[1].status()["nodes"]))


def test_add_a_host(net):
    net[0].raybootd("install-service", "--peers", "node[0-3]")
    assert "not in force yet: peers = node[0-3]" in net[0].raybootd("config").stdout
    follow(net, "Add a host")
    net.until_ready()
    kept_answering(net)


def test_the_dashboard_and_a_handover(net):
    net[2].start(RAYBOOTD, "dashboard").says("http://127.0.0.1:8266")
    status = ("curl", "-so", "/dev/null", "-w", "%{http_code}", "http://127.0.0.1:8266/api/jobs/")
    assert net[2].run(*status).stdout == "200"
    assert net[2].run(*status, "-H", "Host: elsewhere.example").stdout == "403"
    assert net[2].run("setpriv", "--reuid=other1", *status).stdout == "403"
    assert "node2 is head" in follow(net, "Take a host out for maintenance")
    assert net[2].run(*status).stdout == "200"
    until(lambda: states(net).get("node0") == "drained")
    assert net[1].status()["state"] == "ready"
    kept_answering(net)


def test_change_the_secret_while_a_host_is_off(net):
    net[3].run("systemctl", "stop", "raybootd")
    stopped = json.loads(net[3].raybootd("doctor", "--json", check=False).stdout)["findings"]
    texts = {(finding["check"], finding["node"]): finding["text"] for finding in stopped}
    assert texts["state folder", "node3"].startswith("/var/lib/raybootd has")
    assert (texts["node", "node3"], ("cluster", "node2") in texts) == (
        "raybootd does not run on this host",
        True,
    )
    assert "reach" not in {check for check, _ in texts}
    old = net[1].sh("cat /etc/raybootd/secret")
    follow(net, "Change the secret")
    until(lambda: "the old one is refused" in net[1].run("journalctl", "--unit=raybootd").stdout)
    refused = net.login.raybootd("status", "--peers", "node1", env={"RAYBOOTD_SECRET": old}, check=False)
    assert "another secret" in refused.stderr
    net[3].run("systemctl", "start", "raybootd")
    until(lambda: "another secret" in net[1].raybootd("status").stdout)
    net[3].sh("raybootd install-service --secret-file /shared/new-secret; systemctl restart raybootd")
    until(lambda: states(net).get("node3") == "ready")
    assert "node3" in net[3].driver("counters.py", "make", "node3")
    kept_answering(net)


def test_retire_a_voter(net):
    follow(net, "Retire a host", on=(1, 2, 3))
    status = net.until_ready(asked=1, nodes=3, also=lambda status: status["failover_possible"])
    assert [(node["rank"], node["name"]) for node in status["nodes"]] == [
        (0, "node1"),
        (1, "node2"),
        (2, "node3"),
    ]
    assert (status["state"], status["missing"], [node["restarts"] for node in status["nodes"]]) == (
        "ready",
        [],
        [0] * 3,
    )
    net[2].power_off()
    net.until_ready(asked=1, nodes=2, also=lambda status: status["head"] == "node1")
    kept_answering(net)


def test_the_history_has_it_all_and_the_hook_heard_it(net):
    assert "where the time went" in follow(net, "See what happened")
    lines = net[1].raybootd("events", "--json", "--log-dir", "/shared/raybootd/logs").stdout.splitlines()
    told = [json.loads(line) for line in lines]
    commands = [event["message"] for event in told if event["kind"] == "command"]
    assert commands == [
        f"root ran `raybootd {line}`" for line in ("handover node2", "drain node0", "remove node0")
    ]
    assert {"head", "join", "reload", "fault", "working"} <= {event["kind"] for event in told}
    # How the time divides depends on the machine's speed. But all of it is accounted for.
    seconds, began = told[-1]["seconds"], next(event for event in told if event["kind"] == "head")
    lasted = datetime.fromisoformat(told[-1]["time"]) - datetime.fromisoformat(began["time"])
    assert [activity for activity, spent in seconds.items() if spent] == ["forming", "working", "recovering"]
    assert sum(seconds.values()) == pytest.approx(lasted.total_seconds(), abs=1)
    heard = [
        json.loads(line)
        for line in (net.folder / "shared/raybootd/logs/events.jsonl").read_text().splitlines()
    ]
    assert [event["message"] for event in heard if event["kind"] == "command"] == commands
