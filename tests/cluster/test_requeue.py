"""A job that outlives its allocation, under a real Slurm. benchmarks/requeue.py runs the slower cases too."""

import json
import re
import time
from pathlib import Path

import pytest

from tests.cluster.test_slurm import Job
from tests.conftest import need, need_cgroup_v1, need_module, open_net
from tests.hosts import JOBS, NO_DASHBOARD, RAYBOOTD, until

CONF = """KillWait=30
PreemptType=preempt/partition_prio
PreemptMode=CANCEL"""
# It saves on SIGTERM, once the test lets it. With 1 as its argument, it is done in its second allocation.
SCRIPT = """
test "$RAYBOOTD_ALLOCATION" = "${1:-never}" && echo finished && exit
trap 'echo saving; while test -e hold-$SLURM_JOB_ID; do sleep 0.1; done; exit 0' TERM
echo "began $RAYBOOTD_ALLOCATION"
while :; do sleep 0.1; done
"""


def open_slurm():
    return open_net(3, "with-slurm", env={"EXTRA_SLURM_CONF": CONF})


def prepare(net):
    del net.env["RAYBOOTD_SECRET"]
    net.env["PATH"] = f"{Path(RAYBOOTD).parent}:{net.env['PATH']}"
    (net.folder / "job.sh").write_text(SCRIPT)
    for partition in ("low PriorityTier=1 GraceTime=60", "urgent PriorityTier=2"):
        net.login.sh(f"scontrol create PartitionName={partition} Nodes=ALL")
    return net


@pytest.fixture(scope="module")
def slurm():
    need("slurmctld", "slurmd", "munged", root=True)
    need_cgroup_v1()
    with open_slurm() as net:
        yield prepare(net)


class LongJob(Job):
    def __init__(self, net, *options, command="bash job.sh", flags="--requeue 5 --grace 10m"):
        run = f"raybootd run {flags} --silence-timeout 3s --log-dir logs {' '.join(NO_DASHBOARD)}"
        script = f"trap : TERM; srun --no-kill {run} -- {command}"
        super().__init__(net, "--time=60", "--open-mode=append", "--no-kill", *options, "--wrap", script)

    def shown(self, field):
        return re.search(
            rf"\s{field}=(\S*)", self._login.sh(f"SLURM_TIME_FORMAT=%s scontrol show job {self.id}")
        )[1]

    def says(self, text):
        until(
            lambda: text in self.read() or self.shown("JobState") not in ("PENDING", "RUNNING"),
            timeout=150,
            every=0.5,
        )
        assert text in self.read()

    def set_limit(self, minutes):
        self._login.run("scontrol", "update", f"JobId={self.id}", f"TimeLimit={minutes}")

    def shorten(self, seconds=15):
        """To the first whole minute that leaves so long. Returns when it then ends."""
        self.set_limit(int(time.time() + seconds - int(self.shown("StartTime"))) // 60 + 1)
        return int(self.shown("EndTime"))

    def give_notice(self):
        """Slurm's limits count in minutes, so the user's own signal is the quickest notice."""
        self._login.run("scancel", "--signal=USR1", self.id)

    def requeued(self):
        until(lambda: self.shown("JobState") not in ("RUNNING", "COMPLETING"), timeout=150, every=0.5)
        assert self.shown("JobState") == "PENDING", self.read()

    def release(self):
        self.requeued()
        self.set_limit(60)
        # slurmd fails a job that starts in the second in which its last run was killed.
        self._login.run("scontrol", "update", f"JobId={self.id}", "StartTime=now+2")

    def hold_its_save(self):
        (self.folder / f"hold-{self.id}").touch()


def train_over(net, allocations, grace=30):
    """For each allocation that ran out: the steps that were repeated, and the seconds that were left unused."""
    (folder := net.folder / "training").mkdir()
    command = f"python {JOBS}/long_train.py {folder} {allocations - 1}"
    job, unused = LongJob(net, "-N2", command=command, flags=f"--requeue 5 --grace {grace}"), []

    def steps(allocation):
        lines = (folder / "steps").read_text().splitlines() if (folder / "steps").exists() else []
        return [int(line.split()[1]) for line in lines if line.startswith(f"{allocation} ")]

    for allocation in range(allocations - 1):
        until(lambda: steps(allocation), timeout=150)
        end = job.shorten(grace + 10)
        job.requeued()
        unused.append(end - int(job.shown("SubmitTime")))
        job.release()
    assert (job.ended(), job.shown("Restarts"), "trained" in job.read()) == (0, str(allocations - 1), True)
    repeated = [len(set(steps(n)) & set(steps(n + 1))) for n in range(allocations - 1)]
    assert all(steps(n + 1)[0] > steps(n)[0] for n in range(allocations - 1)), job.read()
    return job, repeated, unused


def test_ray_train_saves_on_the_notice_and_goes_on_in_one_history(slurm):
    need_module("ray.train")
    job, (repeated,), _ = train_over(slurm, 2)
    assert repeated <= 2
    logs = ("--log-dir", slurm.folder / "logs", "--cluster", job.id)
    *events, summary = map(json.loads, slurm.login.raybootd("events", "--json", *logs).stdout.splitlines())
    told = [
        event["kind"] for event in events if event["kind"] in ("allocation", "notice", "requeue", "fault")
    ]
    assert (told, summary["seconds"]["queued"] > 0) == (
        ["allocation", "notice", "requeue", "allocation"],
        True,
    )
    first, second, _ = slurm.login.why(*logs)["allocations"]
    assert ("the time limit came" in first, "exited with code 0" in second) == (True, True)


def test_a_preempted_job_is_requeued_and_the_login_node_finds_it_by_its_id(slurm):
    job = LongJob(slurm, "-N2", "--partition=low")
    job.says("began 0")
    status = json.loads(slurm.login.raybootd("status", "--json", "--cluster", job.id).stdout)
    assert status["cluster"] == f"slurm-{job.id}.0"
    assert slurm.login.raybootd("exec", f"--cluster={job.id}", "--", "printenv", "RAY_ADDRESS").stdout
    urgent = Job(slurm, "-N3", "--exclusive", "--partition=urgent", "--wrap", "true")
    job.requeued()
    assert ("saving" in job.read(), "the job was preempted; the job is requeued" in job.read()) == (
        True,
        True,
    )
    assert (urgent.ended(), job.shown("Restarts")) == (0, "1")
    slurm.login.run("scancel", job.id)


def test_scancel_during_the_notice_is_final(slurm):
    job = LongJob(slurm, "-N1")
    job.hold_its_save()
    job.says("began 0")
    job.set_limit(1)
    job.says("saving")
    slurm.login.run("scancel", job.id)
    (slurm.folder / f"hold-{job.id}").unlink()
    job.ended()
    assert (job.shown("JobState"), job.shown("Restarts")) == ("CANCELLED", "0")
    assert "the time limit came; the job was cancelled" in job.read()


def test_where_requeues_are_forbidden_it_says_so_and_exits_75(slurm):
    job = LongJob(slurm, "-N2", "--no-requeue")
    job.says("began 0")
    assert "--requeue: Slurm forbids" in job.read()
    job.give_notice()
    assert (job.ended(), job.read().count("is to go on in another allocation")) == (75, 2)


def test_a_job_that_never_progresses_gets_two_allocations(slurm):
    job = LongJob(slurm, "-N1")
    job.says("began 0")
    job.give_notice()
    job.release()
    job.says("began 1")
    job.give_notice()
    assert (job.ended(), "no progress in two allocations" in job.read()) == (69, True)


@pytest.mark.long
def test_a_job_whose_node_fails_goes_on_without_it(slurm):
    """This one comes last, since its host stays off."""
    job = LongJob(slurm, "-N2", command="bash job.sh 1")
    job.says("began 0")
    lost = slurm.login.sh(f"scontrol show hostnames {job.shown('NodeList')}").split()[1]
    slurm[int(lost.removeprefix("node"))].power_off()
    job.release()
    assert (job.ended(), "finished" in job.read(), job.shown("Restarts")) == (0, True, "1")
    assert f"{lost}: the host stopped answering; too few nodes are left" in job.read()
