"""The oldest supported Ray on Python 3.11, and the newest on the newest Python. `make other-rays` installs them."""

import json
import re
import subprocess

import pytest

from raybootd.patches import table
from raybootd.rayctl import internals
from tests.conftest import lacking
from tests.hosts import JOBS, ROOT, SMALL, until


def test_condas_python_has_each_system_call_that_the_source_names():
    """It is built for an old C library, and leaves out some that other builds have."""
    python = ROOT / ".tools" / "ray-newest" / "bin" / "python"
    if not python.exists():
        lacking("needs `make other-rays`")
    source = "".join(file.read_text() for file in (ROOT / "raybootd").rglob("*.py"))
    calls = set(re.findall(r"(?<![\w.])((?:os|signal|select|fcntl|resource)\.\w+)\(", source))
    check = "; ".join(["import os, signal, select, fcntl, resource", *sorted(calls)])
    assert (len(calls) > 50, subprocess.run([python, "-c", check], capture_output=True).stderr) == (True, b"")


@pytest.mark.parametrize(
    ("name", "release"), [("oldest", table.OLDEST_TESTED), ("newest", table.NEWEST_TESTED)]
)
def test_a_job_a_killed_raylet_and_each(hosts, name, release):
    programs = ROOT / ".tools" / f"ray-{name}" / "bin"
    if not programs.exists():
        lacking("needs `make other-rays`")
    net, raybootd = hosts(2), programs / "raybootd"
    version = net[0].run(programs / "python", "-c", "import ray; print(ray.__version__)").stdout
    assert internals.release(version) == release
    assert net[0].run(programs / "python", "-m", internals.__name__).stdout == "[]\n"

    job = f"python {JOBS}/everywhere.py; until [ -e {net.folder}/go ]; do sleep 0.1; done; raybootd each -- hostname; exit 7"
    runs = [host.start(raybootd, "run", *net.peers, *SMALL, "--", "sh", "-c", job) for host in net]
    until(lambda: "\n" in runs[0].out)
    assert sorted(json.loads(runs[0].out.splitlines()[0])["nodes"]) == ["node0", "node1"]
    net[1].kill("raylet")
    until(
        lambda: (
            [(n["restarts"], n["state"]) for n in net[0].status()["nodes"]] == [(0, "ready"), (1, "ready")]
        )
    )
    (net.folder / "go").touch()
    assert [run.wait() for run in runs] == [7, 7]
    assert {line.split()[-1] for line in runs[0].out.splitlines()[1:] if line} >= {"node0", "node1"}
    assert runs[1].last_line.startswith("raybootd: node1: the raylet was killed by SIGKILL")
