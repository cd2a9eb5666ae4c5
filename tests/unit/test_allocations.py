"""A run under --requeue, one story each, in the simulation. And what is read from Slurm."""

import signal

import pytest
from msgspec.structs import replace

from raybootd.core.protocol.jobs import Holding
from raybootd.launchers import slurm_job
from tests.simulation.jobs import Job
from tests.simulation.stories import attempts, exits, formed, said

RUN = {"mode": "run", "voters": 1, "command_seconds": 500, "in_slurm": True, "requeue": 2}
# The limit, less the simulation's grace of 3 s and the margin.
LIMIT, NOTICE = 60, 47


def running(limit=LIMIT, **shape):
    """Slurm may stop the run at any time."""
    world, faults = formed(**RUN | shape)
    world.slurm.limit = limit
    for promise in (6, 14):
        world.excuses.grant(promise, world.hosts, "the allocation ends", lambda: True)
    return world, faults


def last_line(world, code, ranks=(0, 1, 2)):
    assert world.until(lambda: all(exits(world)[rank] for rank in ranks), 200), world.story()
    assert {exits(world)[rank][0] for rank in ranks} == {code}, world.story()
    return exits(world)[ranks[0]][1]


def signalled(world):
    return world.invariants.commands[-1].signalled


@pytest.mark.parametrize("reaction", ["die", "exit 0", "ignore"])
def test_notice_comes_in_time_and_the_job_is_requeued_once(reaction):
    world, _ = running(command_on_term=reaction)
    world.pass_until(NOTICE - 1)
    assert not signalled(world)
    assert last_line(world, 75) == "the time limit came; the job is requeued, for allocation 2"
    assert (world.slurm.requeues, world.slurm.idle) == ([(0, ())], False)
    assert NOTICE < world.slurm.requeued_after < LIMIT - 3


def test_the_heads_going_is_no_fault_to_those_that_wait_their_turn_to_requeue():
    world, _ = running()
    last_line(world, 75)
    assert "(fault)" not in world.story()


def test_a_limit_that_is_raised_at_the_last_moment_is_followed():
    world, _ = running()
    world.pass_until(NOTICE - 2)
    world.slurm.limit += 60
    world.pass_time(60)
    assert not signalled(world)
    last_line(world, 75)


def test_a_new_agent_carries_the_notice_on():
    world, faults = running(command_on_term="ignore")
    world.pass_until(NOTICE + 1)
    faults.kill_agent(world.hosts[0])
    assert (last_line(world, 75).startswith("the time limit came"), len(world.slurm.requeues)) == (True, 1)


@pytest.mark.parametrize(("limit", "code"), [(600, 75), (86400, 128 + signal.SIGUSR1)])
def test_the_users_own_signal_is_the_notice_only_near_the_end(limit, code):
    world, _ = running(limit)
    world.slurm.signal(signal.SIGUSR1)
    last_line(world, code)


@pytest.mark.parametrize("state", ["running", "cancelled"])
def test_a_preemption_with_or_without_a_grace_time(state):
    world, _ = running(limit=20)
    world.slurm.state, world.slurm.preempted = state, True
    world.slurm.signal(signal.SIGTERM)
    assert (last_line(world, 75).startswith("the job was preempted"), len(world.slurm.requeues)) == (True, 1)


@pytest.mark.parametrize("second", [10, NOTICE + 1, NOTICE + 3.8])
def test_never_after_scancel(second):
    world, _ = running(command_on_term="ignore")
    world.pass_until(second)
    world.slurm.state = "cancelled"
    world.slurm.signal(signal.SIGTERM)
    world.pass_time(40)
    assert (world.slurm.requeues, {code for code, _ in exits(world)} & {0, 75}) == ([], set())


def test_never_after_scancel_in_the_grace_time_of_a_preemption():
    world, _ = running(command_on_term="ignore")
    world.slurm.preempted = True
    world.slurm.signal(signal.SIGTERM)
    world.pass_time(1)
    world.slurm.state = "cancelled"
    assert (last_line(world, 137).endswith("cancelled"), world.slurm.requeues) == (True, [])


def test_never_after_a_stop_in_the_notice():
    world, faults = running(command_on_term="ignore")
    world.pass_until(NOTICE + 1)
    faults.stop(world.hosts[1])
    last_line(world, 137)
    assert world.slurm.requeues == []


@pytest.mark.parametrize("code", [0, 3, 69, 75])
def test_never_after_success_or_the_jobs_own_failure(code):
    world, _ = running(command_seconds=10, command_code=code)
    assert ("requeue" in last_line(world, code), world.slurm.requeues) == (False, [])


@pytest.mark.parametrize("retries", [0, 1])
def test_a_lost_node_with_no_spare_is_kept_clear_of(retries):
    world, faults = running(None, retries=retries)
    faults.reboot(world.hosts[2], 1000)
    assert last_line(world, 75, (0, 1)).startswith("node2: ")
    assert (world.slurm.requeues, world.slurm.requeued_after < 25) == ([(0, ("node2",))], True)


@pytest.mark.parametrize(("nodes", "second"), [(3, 10), (3, NOTICE + 1), (2, NOTICE + 1)])
def test_another_node_requeues_for_a_head_that_has_died(nodes, second):
    world, faults = running(command_on_term="ignore", nodes=nodes, minimum=nodes)
    world.pass_until(second)
    faults.reboot(world.hosts[0], 1000)
    last_line(world, 75, range(1, nodes))
    assert (world.slurm.requeues, world.slurm.requeued_after < LIMIT) == ([(1, ("node0",))], True)


def test_a_node_that_is_cut_off_does_not_requeue_a_job_that_runs_on():
    world, faults = running(None, minimum=2, command_is_fragile=False, command_seconds=60)
    faults.isolate(world.hosts[2], 1000)
    last_line(world, 0, (0, 1))
    assert (exits(world)[2][0], world.slurm.requeues) == (69, [])


@pytest.mark.parametrize(("was_idle", "code"), [(False, 75), (True, 69)])
def test_two_allocations_with_no_progress_end_the_job(was_idle, code):
    world, _ = running()
    world.slurm.was_idle = was_idle
    world.jobs[0].stand_still()
    assert ("no progress" in last_line(world, code), world.slurm.idle) == (was_idle, True)


def test_the_last_allocation_still_gives_notice():
    world, _ = running(allocation=2, command_on_term="exit 0")
    assert ("--requeue 2 allows no further" in last_line(world, 69), world.slurm.requeues) == (True, [])


def test_where_it_cannot_requeue_it_says_so_at_the_start_and_all_exit_75():
    world, _ = running()
    world.slurm.state, world.slurm.obstacle = "unknown", "there is no scontrol"
    assert (last_line(world, 75).endswith("but there is no scontrol"), world.slurm.requeues) == (True, [])


@pytest.mark.parametrize(("state", "named"), [("timed out", True), ("cancelled", False)])
def test_without_the_flag_nothing_ends_early_and_the_last_line_names_it(state, named):
    world, _ = running(requeue=0)
    world.pass_until(LIMIT + 10)
    assert not signalled(world)
    world.slurm.state = state
    world.slurm.signal(signal.SIGTERM)
    assert ("the time limit came, and --requeue" in last_line(world, 143)) == named


@pytest.mark.parametrize("saves", [True, False])
def test_ray_train_hears_a_drain_and_its_driver_no_signal_until_it_has_saved(monkeypatch, saves):
    observed, saved = Job.as_observed, [1.0]

    def as_trainer(job, *look):
        seen = observed(job, *look)
        holds = {node: Holding(actors=1, bundles=1) for node in seen.holds}
        return replace(seen, hears_drains=True, saved=saved[0], holds=holds)

    monkeypatch.setattr(Job, "as_observed", as_trainer)
    world, _ = running()
    world.pass_until(NOTICE + 0.5)
    (drain,) = world.slurm.drains
    assert (len(drain.node_ids), signalled(world)) == (2, False)
    assert drain.deadline == pytest.approx(world.slurm.began + NOTICE + 3, abs=0.1)
    saved[0] = world.now if saves else 1.0
    world.pass_time(1)
    assert signalled(world) == saves
    last_line(world, 75)


def test_retry_on_runs_the_jobs_own_failure_again_and_strikes_no_host():
    world, _ = formed(mode="run", voters=1, retries=2, retry_on=("3",), command_code=3, command_seconds=5)
    last_line(world, 3)
    assert (attempts(world), said(world, "cluster failed first")) == ([(0, 0), (0, 1), (0, 2)], [])


@pytest.mark.parametrize(
    ("fields", "state", "left"),
    [
        ("JobState=RUNNING TimeLimit=00:10:00", "running", 500),
        ("JobState=RUNNING TimeLimit=UNLIMITED", "running", None),
        ("JobState=RUNNING TimeLimit=UNLIMITED PreemptTime=1050", "running", 500),
        ("JobState=COMPLETING Reason=TimeLimit", "timed out", None),
        ("JobState=COMPLETING Reason=None", "cancelled", None),
        ("JobState=COMPLETING Restarts=2", "requeued", None),
        ("", "unknown", None),
    ],
)
def test_what_scontrol_shows(fields, state, left):
    shown = dict(pair.split("=") for pair in f"StartTime=1000 EndTime=1600 Restarts=1 {fields}".split())
    found = slurm_job.read(shown, {"SLURM_RESTART_COUNT": "1"}, 1100)
    assert (found.state, found.left) == (state, left)


def test_a_requeue_by_someone_else_is_not_taken_for_the_time_limit_nor_repeated():
    world, _ = running()
    world.slurm.state = "requeued"
    world.slurm.signal(signal.SIGTERM)
    assert (last_line(world, 75).startswith("Slurm took the allocation back"), world.slurm.requeues) == (
        True,
        [],
    )
