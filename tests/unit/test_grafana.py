"""What the Grafana dashboard's queries give, by real promtool."""

import json

from tests.unit.test_alerts import FOLDER, lost, promtool, series


def queries():
    panels = json.loads((FOLDER / "grafana-dashboard.json").read_text())["panels"]
    return {
        panel["title"]: [
            t["expr"].replace("$cluster", "c").replace("$__range", "1h") for t in panel["targets"]
        ]
        for panel in panels
    }


def test_every_query_of_the_dashboard_parses(tmp_path):
    promtool(tmp_path, {}, [(expr, 1, {}) for exprs in queries().values() for expr in exprs])


def test_the_dashboard_shows_gpus_their_holders_pace_and_lost_time(tmp_path):
    # Prometheus keeps the label `job` for itself, and renames the agent's.
    ann, bob = {"exported_job": "a", "user": "ann"}, {"exported_job": "b", "user": "bob"}
    story = (
        series("cluster_gpus", "16x100")
        | series("job_gpus", "8x70 stale", **ann)
        | series("job_gpus", "2x70 stale", **bob)
        | series("job_steps_total", "0+30x70 stale", **ann)
        | series("lost_seconds_total", "0x20 90x100", cause="fault")
        | series("lost_seconds_total", "0x20 30x100", "n1", cause="fault")
        | series("lost_seconds_total", "0x40 600x100", cause="stall")
        | lost("0x20 3x100")
    )
    of_ann, of_bob = '{exported_job="a", user="ann"}', '{exported_job="b", user="bob"}'
    shown = [
        ("GPUs in use", 60, {"{}": 10}),
        ("GPUs idle", 60, {"{}": 6}),
        ("GPUs in use", 80, {"{}": 0}),
        ("GPUs idle", 80, {"{}": 16}),
        ("GPUs by user", 60, {'{user="ann"}': 8, '{user="bob"}': 2}),
        ("Who holds GPUs now", 60, {of_ann: 8, of_bob: 2}),
        ("Each job's pace, in steps a minute", 60, {of_ann: 30}),
        ("Time lost, by cause", 60, {'{cause="fault"}': 120, '{cause="stall"}': 600}),
        ("Jobs and actors lost", 60, {"{}": 3}),
    ]
    promtool(tmp_path, story, [(queries()[title][0], minute, samples) for title, minute, samples in shown])
