"""Each hardware check, on a stand-in for NVML and on a sysfs made of files."""

import asyncio
import os
import shutil

import pytest

from raybootd.core.protocol.findings import HealthFinding
from raybootd.host import health
from raybootd.host.health import amd, nvidia, rdma, site
from raybootd.host.health.seen_working import SeenWorking
from raybootd.host.health.subject import Subject
from raybootd.launchers import make_plan
from tests.conftest import need
from tests.hardware import FakeGpus, FakePort
from tests.hosts import until


def seen(findings):
    return [(finding.severity, finding.text) for finding in findings]


@pytest.fixture
async def gpus(tmp_path):
    need("gcc")
    gpus, watches = FakeGpus(tmp_path, count=3), []

    def watch(limit=30, seen_working=None, **env):
        row = health.TABLE[0]._replace(limit=limit)
        subject = Subject(os.environ | gpus.env | env, seen_working=seen_working or SeenWorking())
        watches.append(running := health.Running(row, nvidia.Watch(subject)))

        async def look():
            running.hurry()
            return seen(await running.look())

        return look

    gpus.watch = watch
    yield gpus
    for running in watches:
        running.close()
    await asyncio.sleep(0.05)  # for the children to be reaped


@pytest.mark.parametrize(
    ("xid", "found"),
    [
        (79, [("fault", "GPU 1 fell off the bus (Xid 79)")]),
        (31, [("program", "GPU 1 was given a bad memory address (Xid 31)")]),
        (94, [("contained", "GPU 1 had a memory error, which it contained (Xid 94)")]),
        (149, [("warning", "GPU 1 reported an error (Xid 149)")]),
        (45, []),
    ],
)
async def test_an_xid_is_said_once_with_whose_fault_it_is(gpus, xid, found):
    look = gpus.watch()
    assert await look() == []
    gpus.xid(1, xid)
    assert await look() + await look() + await look() == found


@pytest.mark.parametrize(
    ("how", "found"),
    [
        ("lost", [("fault", "GPU 1 is lost")]),
        ("unknown", [("fault", "GPU 1 fails (Unknown Error)")]),
        ("reset", [("fault", "GPU 1 needs a reset, says its driver")]),
        ("row", [("fault", "GPU 1 has a memory row that it could not remap")]),
        ("pending", [("warning", "GPU 1 has a memory row that waits for a reset to be remapped")]),
        ("link", [("fault", "GPU 1 has lost NVLink 1")]),
        ("slow", [("warning", "GPU 1 is slowed down by heat or by its power supply")]),
        ("capped", []),
    ],
)
async def test_what_a_poll_finds_stands_until_it_is_mended(gpus, how, found):
    look = gpus.watch()
    await look()
    gpus.fail(how, 1)
    assert [await look() for _ in range(4)][-1] == found
    gpus.mend(how)
    assert [await look() for _ in range(2)][-1] == []


async def test_one_gpus_error_hides_no_other_and_only_the_nodes_own_are_judged(gpus):
    gpus.fail("lost", 0)
    gpus.fail("row", 2)
    gpus.fail("mig", 2)
    assert [text[:5] for _, text in await gpus.watch()()] == ["GPU 0", "GPU 2"]
    assert await gpus.watch(CUDA_VISIBLE_DEVICES="1")() == []
    assert [text[:5] for _, text in await gpus.watch(CUDA_VISIBLE_DEVICES="MIG-301")()] == ["GPU 2"]


async def test_a_driver_that_hangs_is_a_fault_and_holds_nothing_up(gpus):
    gpus.fail("hang")
    look = gpus.watch(limit=0.5)
    assert await look() == [("fault", "the NVIDIA driver does not answer")]


def test_a_host_without_any_of_it_has_only_the_disk_check(tmp_path):
    assert [
        check.name for check in health.checks_of(Subject({"CUDA_VISIBLE_DEVICES": ""}, sysfs=tmp_path))
    ] == ["disk"]


def test_only_a_port_that_was_active_is_judged(tmp_path):
    port, _ = FakePort(tmp_path / "class"), FakePort(tmp_path / "class", "mlx5_4", active=False)
    look = rdma.make(Subject({}, sysfs=tmp_path)).look
    assert (look(), rdma.summary(tmp_path)) == ([], "1 at 400 Gb/sec")
    port.set(active=False)
    assert seen(look() + look()) == [
        ("contained", "port 1 of mlx5_0 went down"),
        ("fault", "port 1 of mlx5_0 is down"),
    ]
    shutil.rmtree(port.path.parents[1])
    assert seen(look()) == [("fault", "port 1 of mlx5_0 is down")]


async def test_the_next_agent_knows_which_gpus_ports_and_links_have_worked_unless_it_begins_afresh(
    gpus, tmp_path
):
    async def faults(seen_working):
        look = rdma.make(Subject({}, sysfs=tmp_path, seen_working=seen_working)).look
        look()
        return [text for _, text in seen(look()) + await gpus.watch(seen_working=seen_working)()]

    port = FakePort(tmp_path / "class")
    assert await faults(SeenWorking(tmp_path)) == []
    until(lambda: SeenWorking(tmp_path).of("nvidia"), every=0.01)
    port.set(active=False)
    gpus.fail("link", 1)
    assert await faults(SeenWorking(tmp_path)) == ["port 1 of mlx5_0 is down", "GPU 1 has lost NVLink 1"]
    gpus.env["FAKE_GPUS"] = "2"
    assert "GPU 2 is lost" in await faults(SeenWorking(tmp_path))
    assert await faults(SeenWorking(tmp_path, afresh=True)) == []


def test_a_link_that_is_back_explains_a_failure_and_the_third_time_takes_the_node_out(tmp_path):
    port = FakePort(tmp_path / "class")
    port.set(active=True, downs=4)
    look, severities = rdma.make(Subject({}, sysfs=tmp_path)).look, []
    for downs in (4, 5, 5, 6, 7):
        port.set(active=True, downs=downs)
        severities += [finding.severity for finding in look()]
    assert severities == ["contained", "contained", "fault"]


def test_efa_is_judged_by_its_network_device(tmp_path):
    port = FakePort(tmp_path / "class", "efa_0")
    (interface := port.path.parents[1] / "device/net/eth1").mkdir(parents=True)
    (interface / "operstate").write_text("down\n")
    assert rdma.is_active(port.path) is False


def test_a_rise_in_amds_uncorrectable_errors_is_a_fault(tmp_path):
    (ras := tmp_path / "class/drm/card1/device/ras").mkdir(parents=True)
    look, found = amd.make(Subject({}, sysfs=tmp_path)).look, []
    for counts in ("ue: 2\nce: 0\n", "ue: 2\nce: 9\n", "ue: 3\nce: 9\n"):
        (ras / "umc_err_count").write_text(counts)
        found.append(seen(look()))
    assert found == [[], [], [("fault", "GPU 0 had an uncorrectable error in umc")]]


def test_under_slurm_amds_check_watches_the_jobs_own_gpus(tmp_path):
    for card in range(2):
        (tmp_path / f"class/drm/card{card}/device/ras").mkdir(parents=True)
    environ = {"ROCR_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "0"}
    look = amd.make(Subject(environ, sysfs=tmp_path)).look
    for count in (0, 1):
        for ras in tmp_path.glob("class/drm/*/device/ras"):
            (ras / "umc_err_count").write_text(f"ue: {count}\n")
        found = seen(look())
    assert found == [("fault", "GPU 1 had an uncorrectable error in umc")]


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("echo fine", []),
        (
            "sleep 100 & echo a; printf 'too \\377hot\\n\\n' >&2; exit 1",
            [("fault", "the check nhc failed: too �hot")],
        ),
        ("exit 3", [("fault", "the check nhc failed: it exited with code 3")]),
        ("sleep 100", [("warning", "the check nhc has not ended within 2s")]),
    ],
)
async def test_a_sites_own_check(monkeypatch, line, found):
    monkeypatch.setattr(site, "LIMIT", 2.0)
    *_, check = health.checks_of(Subject(os.environ, site_checks=(("nhc", line),)))
    assert seen(await check.look()) == found


def test_the_list_to_ignore_as_people_type_it():
    ignore = make_plan("serve", {"config": "/dev/null", "health_ignore": "RDMA, Xid 79,xid063,"}, {})[
        0
    ].settings.health_ignore
    assert ignore == ("rdma", "79", "63")
    assert [HealthFinding("fault", "", xid, check="nvidia").is_ignored(ignore) for xid in (79, 48, 0)] == [
        True,
        False,
        False,
    ]
