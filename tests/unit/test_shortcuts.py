"""The steps of Ray's that raybootd cuts short, each beside Ray's own code. No cluster is started."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from raybootd.rayctl import internals, setup_worker, warm
from raybootd.rayctl.work import early_calls, names, teardown
from tests.conftest import need_module

SHOW = (
    "import json, os, ray, sys; print(json.dumps([sys.argv, os.getcwd(), dict(os.environ)], sort_keys=True))"
)
ASK_STATE = """
import contextlib, requests
from ray.util.state.api import StateApiClient
from ray.util.state.common import ListApiOptions, StateResource

def answer(*_, timeout, **__):
    print(round(timeout))
    if not answers.pop(0):
        raise requests.ReadTimeout
    response = requests.Response()
    response.status_code, response._content = 200, b'{"result": true, "data": {"result": {}}}'
    return response

requests.request, answers = answer, [False, False, True, True]
for seconds in (10, 30, 30, 30):
    with contextlib.suppress(Exception):
        client = StateApiClient("http://127.0.0.1:1")
        client.list(StateResource.NODES, ListApiOptions(timeout=seconds), False)
"""
TEAR_DOWN = """
import sys, types, ray
from ray.train.torch.config import _TorchBackend
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from ray.train.v2._internal.execution.worker_group.poll import WorkerGroupPollStatus, WorkerStatus

class Group(list):
    def get_latest_poll_status(self):
        return WorkerGroupPollStatus({0: WorkerStatus(running=False, error=self[0])})

    def execute_async(self, *_, **__):
        asked.append(type(self[0]).__name__)

ray.get = lambda *_, **__: None
for setting in ({}, {sys.argv[1]: "9"}):
    asked = []
    __import__("os").environ.update(setting)
    for error in (None, ValueError(), WorkerHealthCheckFailedError("it died", OSError())):
        _TorchBackend().on_shutdown(Group([error]), None)
    print(*asked)
"""


@pytest.mark.parametrize(
    ("context", "is_short"),
    [
        ({}, True),
        ({"env_vars": {"WORDS": "a 'b' \"c\"\n"}, "command_prefix": ["cd", "/", "&&"]}, True),
        ({"env_vars": {"WORDS": "${HOME}/x"}}, False),
    ],
)
def test_a_worker_starts_as_through_rays_own_script(tmp_path, context, is_short):
    (worker := tmp_path / "the worker.py").write_text(SHOW)
    words = [str(worker), "--name=a b", "--language=PYTHON"]
    words.append(f"--serialized-runtime-env-context={json.dumps(context)}")
    rays = Path(warm.worker_script()).with_name(Path(internals.SETUP_WORKER).name)
    ours, theirs = (
        subprocess.check_output([sys.executable, script, *words]) for script in (setup_worker.__file__, rays)
    )
    assert json.loads(ours) == json.loads(theirs)
    assert bool(setup_worker.plain_start(words)) == is_short


def test_only_a_group_with_a_dead_worker_is_not_waited_for_and_the_users_setting_holds():
    need_module("torch")
    argv = [sys.executable, "-c", TEAR_DOWN, names.TEARDOWN_VARIABLE]
    printed = subprocess.check_output(argv, env=os.environ | teardown.VARIABLES, text=True)
    assert printed.splitlines() == ["NoneType ValueError", f"NoneType ValueError {names.DEAD_WORKER}"]


def test_the_state_api_waits_for_a_dashboard_that_has_not_answered_yet_unless_it_is_in_a_hurry():
    env = os.environ | early_calls.VARIABLES | {"RAY_AUTH_MODE": "disabled"}
    asked = subprocess.run([sys.executable, "-c", ASK_STATE], env=env, capture_output=True, text=True)
    assert asked.stdout.split() == ["8", "120", "120", "24"], asked.stderr


def test_a_function_is_wrapped_once_though_its_line_of_the_pth_file_runs_twice():
    program = """
from raybootd.rayctl.work import patches
for _ in range(2):
    patches.on_import("colorsys:ONE_THIRD", lambda value: [value], "nothing")
    patches.on_import("colorsys:gone", print, "a feature is off")
import colorsys
print(colorsys.ONE_THIRD == [1 / 3])
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr.count("a feature is off")) == ("True\n", 1)
