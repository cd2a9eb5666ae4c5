"""Each job gives the same result under plain Ray, under raybootd, and under raybootd through faults."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os

import pytest

from tests.conftest import need_module, open_net
from tests.hosts import ROOT
from tests.real_jobs import harness
from tests.real_jobs.faults import FAULTS
from tests.real_jobs.jobs import JOBS

pytestmark = pytest.mark.timeout(4 * harness.PATIENCE)
# The one case that `make test` has time for.
QUICK = "finetune-killed_raylet-lost_head"


def fault_cases():
    """Each job with the faults of its row; or with each one that REAL_JOBS_FAULTS names, or `all`, in a run of its own."""
    named = os.environ.get("REAL_JOBS_FAULTS")
    chosen = named and [(fault,) for fault in (FAULTS if named == "all" else named.split(","))]
    for job in JOBS:
        for faults in chosen or [job.faults]:
            if unknown := set(faults) - set(FAULTS):
                raise pytest.UsageError(f"no such fault: {', '.join(unknown)}; there are {', '.join(FAULTS)}")
            name = "-".join([job.name, *faults])
            yield pytest.param(job, faults, id=name, marks=() if name == QUICK else pytest.mark.long)


@pytest.fixture(scope="class")
def shared_cluster():
    """`shared_cluster(kind, hosts)` gives a cluster that lasts for the tests of a class."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda kind, hosts: kind(stack.enter_context(open_net(hosts))))


def fingerprint(job):
    """A digest of all that a job's result under plain Ray depends on."""
    packages = sorted((package.name, package.version) for package in importlib.metadata.distributions())
    digest = hashlib.sha256(repr((packages, harness.MODEL)).encode())
    sources = [harness.HERE / name for name in ("harness.py", "jobs.py", "tiny_gpt2.py")]
    for file in sources + sorted((harness.PROGRAMS / job.name).rglob("*")):
        if file.is_file():
            digest.update(file.read_bytes())
    return digest.hexdigest()


@pytest.fixture
def baseline(job, cache, shared_cluster):
    """The job's result under plain Ray. It stays in pytest's cache until the job or a package changes."""
    for module in ("torch", *job.needs):
        need_module(module)
    key = f"real_jobs/{job.name}-{fingerprint(job)}"
    if (result := cache.get(key, None)) is None:
        result = shared_cluster(harness.PlainCluster, job.hosts).run(job)
        cache.set(key, result)
    return result


def test_the_libraries_are_pinned_to_agree_with_the_projects_own_and_without_torch():
    def pins(folder):
        return {line.split()[0] for line in (folder / "requirements.lock").read_text().splitlines()}

    def name(pin):
        return pin.partition("==")[0]

    libraries, project = pins(harness.HERE), pins(ROOT)
    taken = {"torch", *map(name, project)}
    assert [pin for pin in libraries - project if name(pin) in taken] == [], "run `make lock`"


@pytest.mark.long
class TestUnbroken:
    @pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
    def test_same_result(self, job, baseline, shared_cluster):
        assert shared_cluster(harness.StandingCluster, job.hosts).run(job) == baseline


class TestThroughFaults:
    @pytest.mark.parametrize(("job", "faults"), list(fault_cases()))
    def test_same_result(self, job, faults, baseline, hosts):
        result = harness.run_through_faults(hosts(job.hosts + 1), job, faults)
        assert job.after_fault(result) == job.after_fault(baseline)
