"""`raybootd events`, from journals as a log folder has them."""

import json
import re
import subprocess

import msgspec
import pytest

from raybootd.core.protocol.messages import Fault
from raybootd.host import journals
from raybootd.host.journals import Entry
from tests.conftest import need
from tests.hosts import RAYBOOTD

START = 1_800_000_000
HOSTILE = '<script>document.title="taken"</script><img src=x onerror="document.title=1">"\x1b[2J'


def recorded(at, kind, about, message, seconds=None):
    return Entry(1, START + at, "gpu0", "info", "event", message, seconds=seconds, event=kind, about=about)


def write(folder, node, *entries, name=journals.FILE):
    life = folder / "default" / node / "life"
    life.mkdir(parents=True, exist_ok=True)
    (life / name).write_bytes(b"".join(msgspec.json.encode(entry) + b"\n" for entry in entries))


def events(folder, *options):
    return subprocess.run(
        [RAYBOOTD, "events", "--log-dir", folder, *options], capture_output=True, text=True, check=True
    ).stdout


@pytest.fixture
def logs(tmp_path):
    heard, unheard = Fault("gpu1", "raylet", "the raylet died"), Fault("gpu2", "setup", HOSTILE)
    write(
        tmp_path,
        "gpu0",
        recorded(0, "head", "gpu0", "gpu0 is head", 0.0),
        recorded(10, "working", None, "working"),
        recorded(70, "fault", "gpu1", str(heard), 10.0),
    )
    write(
        tmp_path,
        "gpu0",
        recorded(90, "working", None, "working"),
        recorded(200, "stall", None, "nothing has moved", 60.0),
        recorded(210, "outcome", None, "it ended"),
        name=f"{journals.FILE}~2",
    )
    write(
        tmp_path,
        "gpu1",
        Entry(1, START + 69, "gpu1", "error", "fault", f"{heard}; starting Ray again", heard),
    )
    write(tmp_path, "gpu2", Entry(1, START + 5, "gpu2", "error", "fault", str(unheard), unheard))
    return tmp_path


def test_each_thing_is_told_once_and_in_order_and_a_fault_counts_from_its_beginning(logs):
    *lines, summary = map(json.loads, events(logs, "--json").splitlines())
    assert [(line["kind"], line["node"]) for line in lines] == [
        ("head", "gpu0"),
        ("fault", "gpu2"),
        ("working", None),
        ("fault", "gpu1"),
        ("working", None),
        ("stall", None),
        ("outcome", None),
    ]
    assert lines[0]["time"] == "2027-01-15T08:00:00.000Z"
    assert summary["seconds"] == {"forming": 10, "working": 100, "recovering": 30, "stalled": 70}
    text = events(logs)
    assert ("\x1b" in text, text.splitlines()[-1].endswith("stalled 0:01:10 (33%)")) == (False, True)


def test_quiet_work_counts_until_the_node_was_last_seen(tmp_path):
    write(
        tmp_path, "gpu0", recorded(0, "head", "gpu0", "head", 0.0), recorded(10, "working", None, "working")
    )
    write(tmp_path, "gpu0", journals.last_seen("gpu0", START + 5000), name=journals.LAST_SEEN_FILE)
    *lines, summary = map(json.loads, events(tmp_path, "--json").splitlines())
    assert (len(lines), summary["seconds"]["working"]) == (2, 4990)


def test_a_browser_shows_a_lane_for_each_of_a_thousand_nodes_and_runs_no_text(logs):
    need("chromium")
    joins = (recorded(1 + n / 200, "join", f"gpu{n}", f"gpu{n} joined") for n in range(1000))
    write(logs, "gpu0", *joins, recorded(8, "join", HOSTILE, "odd"), name="journal-1.jsonl")
    events(logs, "--html", logs / "page.html")
    # The frame's page has no script of its own, so the one around it measures.
    (logs / "measure.html").write_text(
        """<iframe src="page.html" width="1200" height="800" onload="
        const page = this.contentDocument; page.querySelector('details').open = true;
        const lanes = [...page.querySelectorAll('.lane')].slice(3);
        document.title = JSON.stringify([page.title, page.querySelectorAll('script, img').length, lanes.length,
          Math.min(...lanes.map(lane => lane.offsetHeight)), page.body.scrollWidth <= 1200,
          lanes.slice(0, 2).map(lane => lane.innerText.trim()), page.body.innerText.includes('<script>')])"></iframe>"""
    )
    browser = ["chromium", "--headless", "--no-sandbox", "--allow-file-access-from-files", "--dump-dom"]
    line = ["unshare", "--user", "--map-root-user", "--net", *browser, f"--user-data-dir={logs / 'profile'}"]
    shown = subprocess.run(
        [*line, (logs / "measure.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    measured = json.loads(re.search("<title>(.*)</title>", shown.stdout)[1])
    assert measured == ["raybootd events", 0, 1001, 20, True, ["gpu1", "gpu2"], True]
