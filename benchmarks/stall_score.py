"""Scores the stall watch on a folder of other people's programs: `python -m benchmarks.stall_score FOLDER [NAME...]`.

Each is a driver for one node. A `hang_*.py` writes the time to the file `$ONSET` as it hangs, and a `well_*.py` is
healthy and ends by itself. They run several at once, each on a cluster of its own, so the machine is busy.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.hosts import NO_DASHBOARD, RAYBOOTD, Net

AT_ONCE = 7
STALL_TIMEOUT = 60
SAID_WITHIN = 75
RAY_ARGS = ("--ray-args", "--num-cpus 4 --object-store-memory 200000000")


def play(program: Path) -> dict[str, object]:
    with Net(1) as net:
        onset, logs = net.folder / "onset", net.folder / "logs"
        line = ("--stall-timeout", STALL_TIMEOUT, "--log-dir", logs, *RAY_ARGS, *NO_DASHBOARD)
        agent = net[0].start(RAYBOOTD, "run", *line, "--", "python", program, env={"ONSET": str(onset)})

        def since_onset(at: float) -> float:
            return at - float((onset.exists() and onset.read_text()) or at)

        deadline = time.time() + 600
        while agent.running and time.time() < deadline and since_onset(time.time()) < SAID_WITHIN + 15:
            time.sleep(1)
        lines = (line for file in logs.rglob("journal.jsonl") for line in file.read_text().splitlines())
        words = [
            (round(since_onset(entry["time"])), entry["message"])
            for entry in map(json.loads, lines)
            if entry.get("fault", {}).get("process") == "job"
        ]
        status = None if agent.running else agent.wait()
        if program.name.startswith("hang_"):
            is_right = any(0 < seconds <= SAID_WITHIN for seconds, _ in words)
        else:
            is_right = status == 0
        found = {"program": program.stem, "right": is_right, "status": status, "said": words}
        print(json.dumps(found | ({} if is_right else {"stderr": agent.err[-1500:]})), flush=True)
        return found


def main(folder: str, *names: str) -> None:
    programs = sorted(Path(folder).resolve().glob("[hw]*_*.py"), reverse=True)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        found = list(pool.map(play, [one for one in programs if not names or one.stem in names]))
    print(f"{sum(bool(one['right']) for one in found)} of {len(found)} were judged rightly")


if __name__ == "__main__":
    main(*sys.argv[1:])
