"""Who is woken in each story of a cluster, by real promtool. A sample is a minute."""

import json
import subprocess

import pytest

from tests.conftest import need
from tests.hosts import ROOT

FOLDER = ROOT / "deploy" / "prometheus"
HEAD = "n0"


def series(name, values, node=HEAD, **labels):
    pairs = {"cluster": "c", "node": node, "component": "agent"} | labels
    written = ", ".join(f'{key}="{value}"' for key, value in pairs.items())
    return {f"{name if name == 'up' else f'raybootd_{name}'}{{{written}}}": values}


def healthy(hosts=16):
    found = series("cluster_minimum_nodes", f"{hosts}x200") | series(
        "cluster_nodes", f"{hosts}x200", state="ready"
    )
    for state in ("forming", "ready", "degraded"):
        found |= series("cluster_state", f"{int(state == 'ready')}x200", state=state)
    for node in (f"n{n}" for n in range(hosts)):
        found |= series("up", "1x200", node) | series("is_head", f"{int(node == HEAD)}x200", node)
        found |= lost("0x200", node) | series("bring_up_seconds", "0.5x200", node, phase="agent")
    return found


def lost(values, node=HEAD):
    return series("work_lost_total", values, node, cause="fault")


def state(**values):
    return {
        key: text
        for name, given in values.items()
        for key, text in series("cluster_state", given, state=name).items()
    }


def away(story, *nodes, back=None):
    """From minute 31 on, for good or for `back` minutes."""
    for key, values in story.items():
        if any(f'node="{node}"' in key for node in nodes):
            was, is_up = values.partition("x")[0], key.startswith("up")
            gap = f"0x{(back or 200) - 1}" if is_up else f"stale _x{(back or 200) - 1}"
            story = story | {key: f"{was}x30 {gap} {was}x100"}
    return story


def short_of(count, until=200):
    degraded = state(ready=f"1x30 0x{until} 1x100", degraded=f"0x30 1x{until} 0x100")
    return degraded | series("cluster_nodes", f"16x30 {16 - count}x{until} 16x100", state="ready")


def promtool(folder, story, checks):
    need("promtool")
    test = {
        "interval": "1m",
        "input_series": [{"series": key, "values": values} for key, values in story.items()],
        "promql_expr_test": [
            {
                "expr": expr,
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": labels, "value": value} for labels, value in samples.items()],
            }
            for expr, minute, samples in checks
        ],
    }
    (file := folder / "story.json").write_text(
        json.dumps({"rule_files": [str(FOLDER / "alerts.yml")], "tests": [test]})
    )
    done = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


REBOOT = away(healthy(), HEAD, back=3) | series("is_head", "0x30 1x200", "n1")
# Each has the minute at which to look, the pages of the last 30 minutes, and the warnings.
STORIES = {
    "all is well": (healthy(), 40, [], []),
    "the head reboots, and the next finds all work lost": (
        REBOOT | lost("0x30 3x200", "n1"),
        33,
        ["WorkLost"],
        ["AgentDown"],
    ),
    "the head reboots, and the store keeps the work": (REBOOT, 45, [], ["AgentDown"]),
    "the only host reboots, and loses as much as once before": (
        away(healthy(1), HEAD, back=1)
        | lost("1x30 stale 1x100")
        | series("bring_up_seconds", "0.5x30 stale 0.6x100", phase="agent"),
        41,
        ["WorkLost"],
        [],
    ),
    "work is lost before Prometheus first sees the head": (
        healthy() | lost("_x30 2x100"),
        32,
        ["WorkLost"],
        [],
    ),
    "work is lost again": (healthy() | lost("2x50 3x100"), 52, ["WorkLost"], []),
    "a host with an old loss is cut off, and comes back": (
        away(healthy() | lost("2x200", "n5"), "n5", back=20),
        60,
        [],
        ["AgentDown"],
    ),
    "every host is off": (away(healthy(3), "n0", "n1", "n2"), 35, ["ClusterDown"], ["AgentDown"]),
    "no head has ever listed the targets": ({'up{job="other"}': "1x30"}, 15, ["ClusterNotFound"], []),
    "the voters are off": (away(healthy(), "n0", "n1", "n2"), 35, ["ClusterHasNoHead"], ["AgentDown"]),
    "forming for 15 minutes": (
        healthy() | state(forming="1x200", ready="0x200"),
        15,
        ["ClusterNeverForms"],
        [],
    ),
    "forming under one head after another": (
        healthy() | state(forming="1x5 stale 1x5 stale 1x5", ready="0x200"),
        15,
        ["ClusterNeverForms"],
        [],
    ),
    "forming for 8 minutes": (healthy() | state(forming="1x8 0x100", ready="0x8 1x100"), 20, [], []),
    "one host of sixteen is away": (
        away(healthy(), "n9") | short_of(1),
        60,
        [],
        ["AgentDown", "ClusterDegraded"],
    ),
    "Ray is down on all hosts": (healthy() | short_of(16), 40, ["ClusterMostlyDown"], ["ClusterDegraded"]),
    "Ray starts again on all hosts": (healthy() | short_of(16, until=1), 45, [], []),
    "a job stands still": (healthy() | series("job_stalled", "0x30 1x100"), 35, ["JobStalled"], []),
    "a job is slow": (healthy() | series("job_slow", "0x30 1x100"), 40, [], ["JobSlow"]),
    "the old token still works": (
        healthy() | series("old_token_in_force", "0x30 1x100"),
        40,
        [],
        ["OldTokenInForce"],
    ),
}


@pytest.mark.parametrize("name", STORIES)
def test_what_pages_and_what_only_warns(name, tmp_path):
    story, minute, pages, warnings = STORIES[name]
    fired = 'group by (alertname, severity) (max_over_time(ALERTS{alertstate="firing"}[30m]))'
    expected = {
        f'{{alertname="Ray{alert}", severity="{severity}"}}': 1
        for severity, alerts in (("critical", pages), ("warning", warnings))
        for alert in alerts
    }
    promtool(tmp_path, story, [(fired, minute, expected)])
