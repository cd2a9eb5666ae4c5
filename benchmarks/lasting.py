"""Whether the head stays the same size over many joins and restarts: `python -m benchmarks.lasting [THOUSANDS]`.

A real head with real Ray, a log folder and a hook. In each batch, 100 members under new names join, restart
and vanish. The members are those of `benchmarks.members`, and run no Ray.
"""

import json
import sys

from benchmarks.report import save
from tests.hosts import NO_DASHBOARD, RAYBOOTD, SMALL, Net, until

BATCH = 100
USAGE = """
import json, pathlib, psutil, sys
agent = psutil.Process(int(sys.argv[1]))
logs = sum(file.stat().st_size for file in pathlib.Path("/tmp/raybootd-0").glob("*/*/*/logs/*/*"))
print(json.dumps({"MB": round(agent.memory_info().rss / 2**20, 1), "descriptors": agent.num_fds(),
                  "MB of its own logs": round(logs / 2**20, 2)}))
"""


def main(thousands: int = 2) -> None:
    with Net(2) as net:
        flags = ("--peers", "node0", "--silence-timeout", "1s")
        options = ("--log-dir", net.folder / "logs", "--on-event", "true", *SMALL, *NO_DASHBOARD)
        net[0].start(RAYBOOTD, "serve", *flags, *options)
        net[0].raybootd("wait")
        found = {}
        for first in range(1, thousands * 1000, BATCH):
            for _ in ("join", "restart"):
                line = (
                    sys.executable,
                    "-m",
                    "benchmarks.members",
                    first,
                    BATCH,
                    net.folder / "members",
                    *flags,
                )
                (members := net[1].start(*line)).says("PLACED")
                members.signal(9)
                members.wait()
            if (joins := first + BATCH - 1) % 500 == 0:
                until(lambda: sum(node["state"] != "lost" for node in net[0].status()["nodes"]) == 1)
                usage = json.loads(net[0].run(sys.executable, "-c", USAGE, net[0].pid("agent")).stdout)
                found[joins] = usage | {"nodes in status": len(net[0].status()["nodes"])}
    save("lasting", {"the head's agent after so many joins, and as many restarts": found})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
