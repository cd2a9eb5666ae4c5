"""Ray's `ray start`, with no more changed than any Ray allows: `python -m raybootd.rayctl.plain_start FOLDER ARG...`."""

import importlib.metadata
import os
import re
import site
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from raybootd.core.protocol.ray_names import GCS, RAYLET
from raybootd.rayctl import agents, dashboard_calls, handoff, internals, logs

POLL = 0.02
_AGENT_COMMAND = "--dashboard_agent_command="
_SETUP_WORKER = re.compile(r"^(--python_worker_command=\S+ )\S+/_private/workers/setup_worker\.py ")


def prepare(folder: Path) -> None:
    """What every `ray start` gets, adapted or not."""
    _adapt_children(folder / "home")
    orders = handoff.read_orders(folder)
    if orders and orders.loopback and not internals.lacking(internals.LOOPBACK_WORKERS):
        from ray._private import ray_constants, services

        # The switch that keeps Ray on loopback also forbids workers, so this process alone lifts it.
        ray_constants.ENABLE_RAY_CLUSTER = True
        services.get_node_ip_address = lambda address=None: "127.0.0.1"


def _adapt_children(home: Path) -> None:
    """This goes through Python's own `subprocess`, so that it holds whatever Ray renames."""
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    moved = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    ours = Path(__file__).with_name("setup_worker.py")
    start, calls = subprocess.Popen.__init__, os.environ.pop(dashboard_calls.FOR_THE_DASHBOARD, "")

    def start_adapted(self: Any, args: Any, *more: Any, **options: Any) -> None:
        words = [str(word) for word in args] if isinstance(args, list) else []
        # Unless its HOME holds that file, the dashboard queries cloud metadata addresses, usage statistics on or off.
        if (
            any(word.endswith("/dashboard.py") for word in words)
            and os.environ.get("RAY_USAGE_STATS_ENABLED") != "1"
        ):
            options["env"] = (options.get("env") or dict(os.environ)) | moved
        if any(word.endswith("/dashboard.py") for word in words) and calls:
            options["env"] = (options.get("env") or dict(os.environ)) | {dashboard_calls.VARIABLE: calls}
        # The raylet starts its dashboard agent, and its own environment would reach every worker.
        if calls and any(word.startswith(_AGENT_COMMAND) for word in words):
            with_calls = f"{_AGENT_COMMAND}/usr/bin/env {dashboard_calls.VARIABLE}={calls} "
            args = words = [word.replace(_AGENT_COMMAND, with_calls) for word in words]
        # The Ray Client server forks for each client, and gRPC's fork handlers now and then crash that child.
        if "ray.util.client.server" in words:
            options["env"] = {"GRPC_ENABLE_FORK_SUPPORT": "0"} | (options.get("env") or dict(os.environ))
        if any(_SETUP_WORKER.match(word) for word in words) and " " not in str(ours):
            args = [_SETUP_WORKER.sub(lambda found: f"{found[1]}{ours} ", word) for word in words]
        start(self, args, *more, **options)

    subprocess.Popen.__init__ = start_adapted  # type: ignore[method-assign]


def watch(folder: Path, temp: Path, args: list[str], limits: list[str]) -> int:
    """Run it in a child, and tell the agent from outside when it is up. Returns its exit code."""
    started = temp / "ray_current_cluster"
    started.unlink(missing_ok=True)
    ray = subprocess.Popen([sys.executable, "-P", "-m", __name__, str(folder), *args])
    while not started.exists() and ray.poll() is None:
        time.sleep(POLL)
    if ray.poll() is None:
        children = {child.name(): child for child in psutil.Process(ray.pid).children()}
        options = agents.raylet_options(children[RAYLET].pid)
        pids = {name: children[name].pid for name in (RAYLET, GCS) if name in children}
        logs.open_to_drivers(log_folder := str(temp.joinpath("session_latest", "logs").resolve()))
        handoff.write(
            folder, handoff.Progress(options["node_id"], log_folder, pids, serves=True, limits=limits)
        )
    return ray.wait()


if __name__ == "__main__":
    prepare(Path(sys.argv[1]))
    sys.argv = ["ray", *sys.argv[2:]]
    importlib.metadata.distribution("ray").entry_points["ray"].load()()
