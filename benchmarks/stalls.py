"""Hangs and their healthy look-alikes, on real Ray and Gloo: `python -m benchmarks.stalls [SECONDS]`.

With a --stall-timeout of a minute, the first word comes when it would come unasked, and the next hang can follow.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.report import save
from tests.hosts import JOBS, NO_DASHBOARD, Net
from tests.jobs.stalls import HANGS, HEALTHY


def play(names: tuple[str, ...], seconds: int) -> dict[str, dict]:
    """For each job, what was said of it and how soon."""
    with Net(3) as net, tempfile.TemporaryDirectory(dir=net.folder) as logs:
        line = ("--retries", len(HANGS), "--stall-timeout", seconds, "--log-dir", logs, *NO_DASHBOARD)
        head, *_ = net.everywhere("run", *line, "--", "python", JOBS / "stalls.py", 1.5 * seconds, *names)
        head.wait(timeout=len(names) * (3 * seconds + 120))
        began = [line.split()[1:] for line in head.out.splitlines() if line.startswith("began ")]
        lines = (line for file in Path(logs).rglob("journal.jsonl") for line in file.read_text().splitlines())
        words = [
            entry
            for entry in map(json.loads, lines)
            if entry.get("fault", {}).get("process") == "job" and entry["kind"] == "verdict"
        ]
    results: dict[str, dict] = {name: {"said": None} for name, _ in began}
    for word in words:
        name, at = next((name, float(at)) for name, at in reversed(began) if float(at) < word["time"])
        results[name] = {
            "said": word["message"],
            "host": word["fault"]["node"],
            "seconds": round(word["time"] - at, 1),
        }
    return results


def slow_down(after: int = 40) -> dict[str, object]:
    """What is said, and how soon, of a job whose last host falls to half speed."""
    with Net(3) as net:
        line = ("--progress", "^step ", *NO_DASHBOARD)
        head, *_ = net.everywhere("run", *line, "--", "python", JOBS / "stalls.py", after, "slows")
        head.says("of its pace", timeout=300)
        began = next(float(line.split()[2]) for line in head.out.splitlines() if line.startswith("began "))
        said = next(line for line in head.err.splitlines() if "of its pace" in line)
        return {"said": said, "seconds": round(time.time() - began - after, 1)}


def main(seconds: int = 60) -> None:
    with ThreadPoolExecutor() as pool:
        hangs, healthy = pool.map(play, (HANGS, HEALTHY), (seconds, seconds))
    save("stalls", {"hangs": hangs, "healthy": healthy, "slow": slow_down()})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
