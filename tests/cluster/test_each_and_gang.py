"""`each` and `gang` on a standing cluster with a dedicated head."""

import json
import sys

import pytest

from tests.conftest import need_module, open_net
from tests.hosts import JOBS, RAYBOOTD, ROOT, SMALL, until

LINE = (
    RAYBOOTD,
    "serve",
    "--dedicated-head",
    "--peers",
    "node0",
    "--nodes",
    "2:3",
    "--silence-timeout",
    "3s",
    *SMALL,
)
FREE = "import ray; ray.init(); print(ray.available_resources().get('CPU'), ray.cluster_resources()['CPU'])"


@pytest.fixture(scope="module")
def net():
    with open_net(4) as net:
        for host in net[:3]:
            host.start(
                *LINE,
                "--rank",
                host.index,
                "--on-missing",
                f'echo "$RAYBOOTD_MISSING" >>{net.folder}/missing',
            )
        net[0].raybootd("wait")
        yield net


def sleepers(net):
    return [
        sorted(line for line in host.processes().values() if line.startswith("sleep 9")) for host in net[1:3]
    ]


def test_each_runs_once_on_every_host_but_the_dedicated_head(net):
    (folder := net.folder / "work").mkdir()
    (folder / "job.sh").write_text(
        'echo "$(hostname) $RAYBOOTD_JOB_RANK/$RAYBOOTD_JOB_COUNT $RAYBOOTD_JOB_ADDRESS $X $1"'
    )
    out = (
        net[0]
        .raybootd("each", "--working-dir", folder, "--env", "X=${HOME}", "--", "sh", "job.sh", "a; $b")
        .stdout
    )
    assert sorted(out.splitlines()) == [
        f"node{i}: node{i} {i - 1}/2 10.77.0.11 ${{HOME}} a; $b" for i in (1, 2)
    ]
    # Within an event loop, as in a notebook.
    code = "import asyncio, raybootd\nasync def cell():\n"
    code += "    print(list(raybootd.each(['hostname'], labels={'raybootd/rank': '2'})))\nasyncio.run(cell())"
    assert net[1].run(sys.executable, "-c", code).stdout == "node2: node2\n['node2']\n"


def test_each_stops_stale_jobs_of_its_name_only_and_the_first_failure_stops_the_rest(net):
    for name, seconds in [("other", "901"), ("each", "902")]:
        net[0].raybootd("each", "--name", name, "--detach", "--", "sleep", seconds)
    until(lambda: sleepers(net) == [["sleep 901", "sleep 902"]] * 2)
    net[0].raybootd(
        "each",
        "--detach",
        "--",
        "sh",
        "-c",
        'test $RAYBOOTD_JOB_RANK = 0 && exec sleep 903; echo "last words"; exit 5',
    )
    failed = net.login.raybootd("each", "--wait", "--peers", "node0", check=False)
    assert (failed.returncode, failed.stdout) == (5, "node2: last words\n")
    assert failed.stderr.splitlines()[-1] == "raybootd: node2: the job exited with code 5"
    assert sleepers(net) == [["sleep 901"]] * 2


def test_gang_takes_torchxs_file_encoded_once_or_twice(net):
    (twice := net.folder / "actors.json").write_text(
        json.dumps((ROOT / "examples" / "actors.json").read_text())
    )
    for file in (ROOT / "examples" / "actors.json", twice):
        first, second = sorted(net[0].raybootd("gang", "--actors", file).stdout.splitlines())
        assert first.startswith("first: trainer meets at 10.77.0.1")
        assert second == f"second: reader meets at {first.split()[-1]}"


def test_a_gang_that_fails_or_does_not_fit_leaves_nothing_reserved(net):
    failed = net[0].raybootd(
        "gang",
        "--replicas",
        "2:3",
        "--",
        "sh",
        "-c",
        "test $RAYBOOTD_REPLICA = 1 && exit 6; sleep 904",
        check=False,
    )
    assert (failed.returncode, failed.stderr.splitlines()[-1]) == (
        6,
        "raybootd: replica-1: the command exited with code 6",
    )
    big = net[0].raybootd("gang", "--replicas", "3", "--timeout", "2s", "--", "true", check=False)
    assert (big.returncode, "they ask for 3 CPU, and 2 CPU are free" in big.stderr) == (69, True)
    assert net[0].raybootd("exec", "--", "python", "-c", FREE).stdout == "2.0 2.0\n"
    assert sleepers(net) == [["sleep 901"]] * 2


@pytest.mark.long
def test_torchrun_grows_from_two_to_three_when_a_node_joins(net):
    need_module("torch")
    torchrun = "torchrun --nnodes 2:3 --max-restarts 5 --rdzv-backend c10d --rdzv-id g --rdzv-conf last_call_timeout=1"
    line = f"exec {torchrun} --rdzv-endpoint $MASTER_ADDR:$MASTER_PORT {JOBS}/all_reduce.py torchrun"
    gang = net[0].start(
        RAYBOOTD,
        "gang",
        "--replicas",
        "2:3",
        "--",
        "sh",
        "-c",
        f"TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 {line}",
    )
    gang.says("world of 2: 3", timeout=120)
    net[3].start(*LINE)
    assert gang.wait(170) == 0
    assert gang.out.count("world of 3: 6") == 3


@pytest.mark.long
def test_a_dead_host_ends_each_moves_its_replica_and_is_reported_missing(net):
    if len(net[0].status()["nodes"]) < 4:
        net[3].start(*LINE)
    net.until_ready()
    job = (
        f"hostname >>{net.folder}/replica-$RAYBOOTD_REPLICA; until [ -e {net.folder}/go ]; do sleep 0.1; done"
    )
    gang = net[0].start(RAYBOOTD, "gang", "--replicas", "2", "--", "sh", "-c", job)
    each = net[0].start(RAYBOOTD, "each", "--", "sh", "-c", "echo up; exec sleep 905")
    until(lambda: each.out.count("up") == 3)
    homes = net.folder / "replica-1"
    victim = until(lambda: homes.exists() and homes.read_text().strip())
    net[int(victim[-1])].power_off()
    assert (each.wait(), each.last_line) == (
        69,
        f"raybootd: {victim}: its host or raylet died while the job ran",
    )
    until(lambda: len(homes.read_text().split()) == 2)
    (net.folder / "go").touch()
    assert gang.wait() == 0
    assert until(
        lambda: (net.folder / "missing").exists() and victim in (net.folder / "missing").read_text().split()
    )
