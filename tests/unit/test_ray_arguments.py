"""The user's options for `ray start`, merged with raybootd's."""

import pytest

from raybootd.host.ports import Claims
from raybootd.launchers import make_plan
from raybootd.rayctl import arguments


@pytest.mark.parametrize(
    "given",
    [
        "--min-worker-port 20000 --max-worker-port 20999",
        "--min-worker-port 6000 --max-worker-port 10100",
        "--min-worker-port 54001",
        "--max-worker-port 2999",
        "--node-manager-port 20500",
    ],
)
def test_no_port_is_used_twice_whatever_the_user_fixes(given):
    plan = make_plan("serve", {"config": "/dev/null", "ray_args": given}, {})[0]
    start = arguments.build(plan, "head", 0, "a", "127.0.0.1", claims := Claims())
    claims.release()
    options = dict(arg.partition("=")[::2] for arg in start.args)
    workers = range(int(options["--min-worker-port"]), int(options["--max-worker-port"]) + 1)
    assert options.items() >= dict(zip(given.split()[::2], given.split()[1::2], strict=True)).items()
    assert len(workers) > 900
    assert len(set(start.ports.values()) - set(workers)) == len(start.ports)


def test_resources_and_labels_that_are_given_twice_are_merged():
    given = """--resources '{"a": 1}' --labels zone=x --resources='{"b": 2}' --labels rack=7"""
    plan = make_plan("serve", {"config": "/dev/null", "ray_args": given}, {})[0]
    start = arguments.build(plan, "worker", 1, "n", "127.0.0.1", claims := Claims())
    claims.release()
    options = dict(arg.partition("=")[::2] for arg in start.args)
    assert (options["--resources"], options["--labels"].startswith("zone=x,rack=7,")) == (
        '{"a": 1, "b": 2}',
        True,
    )
