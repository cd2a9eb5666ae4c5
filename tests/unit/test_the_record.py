"""Work that must go on, and work whose loss must be said, in the simulation."""

import pytest

from raybootd.core.protocol.jobs import Failure
from tests.simulation.faults import Faults
from tests.simulation.jobs import Job
from tests.simulation.stories import attempts, exits, formed
from tests.simulation.world import Shape, World


def job(world, driver, *actors, **more):
    raylets = [world.hosts[rank].keeper.processes["ray"] for rank in (driver, *actors)]
    return Job(raylets[0], raylets[1:], more.pop("seconds", 500), **more)


def boot_until_the_job_starts(world):
    world.boot()
    deadline = world.now + 10
    while not world.jobs:
        assert world.now < deadline
        world.pass_time(0.001)


def lost(world):
    return [record.message for _, _, record in world.history if record.kind == "lost"]


def test_a_head_returns_from_quarantine_only_once_that_ends_no_work():
    world, faults = formed(voters=1, minimum=2)
    faults.raise_xid(world.hosts[0], 40)
    world.pass_time(25)
    users = job(world, 1, 2, seconds=100)
    world.pass_time(120)
    assert (users.state, world.hosts[0].quarantine) == ("succeeded", None)


def test_a_lost_gpu_on_the_head_leaves_a_job_that_has_other_nodes_too():
    world, faults = formed()
    users = job(world, 1, 0, 2, seconds=60)
    world.pass_time(5)
    faults.raise_xid(world.hosts[0], 500)
    world.pass_time(70)
    assert (users.state, bool(world.hosts[0].quarantine)) == ("succeeded", True)


def test_a_check_that_has_long_failed_elsewhere_does_not_excuse_a_lost_gpu():
    world, faults = formed(mode="run", nodes=4, minimum=4, retries=1, command_seconds=400)
    faults.fail_check(world.hosts[1], 1000)
    world.pass_time(100)
    faults.raise_xid(world.hosts[2], 1000)
    world.pass_time(1)
    assert world.hosts[2].quarantine


def test_a_run_that_moves_does_without_a_quarantined_node():
    world, faults = formed(mode="run", voters=1, command_seconds=200, command_is_fragile=False)
    faults.raise_xid(world.hosts[2], 1000)
    world.pass_time(210)
    assert [code for code, _ in exits(world)] == [0, 0, 0]


def test_another_users_job_is_waited_for_and_does_not_give_the_run_its_code():
    world, _ = formed(mode="run", voters=1, command_seconds=10)
    users = job(world, 1, seconds=20, submitted=True, code=3)
    world.pass_time(40)
    assert (users.state, users.code, exits(world)[0][0]) == ("failed", 3, 0)


def test_a_sites_check_that_fails_briefly_does_not_excuse_the_jobs_own_error():
    world, faults = formed(mode="run", retries=2, command_code=1, check_is_the_sites=True)
    world.jobs[0].stand_still()
    faults.fail_check(world.hosts[1], 25)
    world.pass_time(30)
    assert (len(attempts(world)), exits(world)[0][0]) == (1, 1)


@pytest.mark.parametrize("known_after", [0, 5])
def test_a_node_that_a_job_has_used_only_between_two_looks_is_blamed(known_after):
    world = World(Shape(mode="run", voters=1, command_seconds=15, command_code=1, command_is_fragile=False))
    faults = Faults(world)
    boot_until_the_job_starts(world)
    command, raylet = world.jobs[0], world.hosts[2].keeper.processes["ray"]
    command.raylets.clear()
    world.pass_time(5)
    command.stand_still()
    faults.kill_raylet(world.hosts[2])
    world.pass_time(known_after)
    command.failure = Failure("its node has died", raylet.node_id, "node", world.now)
    world.pass_time(20)
    assert exits(world)[0][1].startswith("node2: ")


def just_started(**shape):
    """A run whose job has begun, and that the head has not yet seen. It is going to fail by itself."""
    world = World(
        Shape(mode="run", voters=1, command_seconds=8, command_code=1, command_is_fragile=False, **shape)
    )
    boot_until_the_job_starts(world)
    (job,) = world.jobs
    job.raylets.clear()
    job.stand_still()
    assert not job.seen_by
    return world, job, Faults(world)


@pytest.mark.parametrize(
    ("used", "traceable", "count"), [(False, True, 1), (True, True, 2), (False, False, 2)]
)
def test_a_fault_before_the_first_look_counts_only_where_the_job_may_have_run(used, traceable, count):
    world, job, faults = just_started(retries=1)
    job.traceable = traceable
    job.used_briefly = [world.hosts[2 if used else 1].keeper.processes["ray"]]
    faults.kill_raylet(world.hosts[2])
    world.pass_time(40)
    assert len(attempts(world)) == count


def test_a_new_agent_on_the_head_does_not_link_the_job_to_a_node_that_it_never_used():
    world, _, faults = just_started(retries=1)
    world.pass_time(3)
    faults.kill_raylet(world.hosts[2])
    world.pass_time(1)
    faults.kill_agent(world.hosts[0])
    world.pass_time(40)
    assert len(attempts(world)) == 1


def test_a_failing_check_is_blamed_on_a_node_that_no_look_has_found_the_job_on():
    world, job, faults = just_started()
    world.pass_time(5)
    job.used_briefly = [world.hosts[2].keeper.processes["ray"]]
    faults.fail_check(world.hosts[2], 1000)
    world.pass_time(20)
    assert exits(world)[0][1].startswith("node2: ")


@pytest.mark.parametrize("store", [False, True])
@pytest.mark.parametrize(("fault", "rank"), [("stop", 0), ("reboot", 1), ("reboot", 2), ("kill_raylet", 1)])
def test_what_a_fault_or_a_stop_ends_is_said(store, fault, rank):
    world, faults = formed(store=store)
    job(world, 1, 2)
    world.pass_time(5)
    getattr(faults, fault)(world.hosts[rank], 100)
    world.pass_time(20)
    assert [text.startswith("job job0 ") for text in lost(world)][:1] == [True]


def test_the_next_head_says_once_what_went_with_the_last():
    world, faults = formed()
    job(world, 1, 2)
    world.pass_time(5)
    faults.reboot(world.hosts[0], 100)
    world.pass_time(20)
    assert lost(world) == ["job job0 ended: the head's host stopped answering"]


@pytest.mark.parametrize("order", ["drain", "restart_service"])
def test_a_job_that_finishes_in_time_is_no_loss(order):
    world, faults = formed()
    users = job(world, 1, 1, seconds=6)
    world.pass_time(5)
    getattr(faults, order)(world.hosts[1])
    world.pass_time(20)
    assert (users.state, lost(world)) == ("succeeded", [])
