"""NCCL's own status, which it gives from 2.24 on: the ranks that have launched fewer collectives than their peers."""

import contextlib
import os
import re
import socket
import time

LIMIT = 2.0
MOST_BYTES = 1 << 22
_COUNT = re.compile(r"launched up to operation (\d+)|not launched any operations")
_RANK = re.compile(r"managed by process (\d+) on node (\S+)")


def status() -> str:
    """Of whichever job on this host has the port. Empty if none has."""
    host, _, port = os.environ.get("NCCL_RAS_ADDR", "localhost:28028").rpartition(":")
    reply, deadline = b"", time.monotonic() + LIMIT
    with (
        contextlib.suppress(OSError, ValueError, OverflowError),
        socket.create_connection((host.strip("[]"), int(port)), LIMIT) as server,
    ):
        server.sendall(b"TIMEOUT 1\nVERBOSE STATUS\n")
        while len(reply) < MOST_BYTES and time.monotonic() < deadline and (more := server.recv(1 << 16)):
            reply += more
    return reply.decode(errors="replace")


def behind(status: str) -> set[tuple[str, int]]:
    """Each as its address and pid. Those that do not answer NCCL count too."""
    found: set[tuple[str, int]] = set()
    for part in re.split(r"\n(?=#\d+-\d+ )|Communicator ranks have different ", status):
        is_missing = bool(re.match(r"#\S+ \(\w+\) INCOMPLETE", part))
        count, ranks = -1 if is_missing else None, dict[int, set[tuple[str, int]]]()
        for line in part.splitlines():
            if counted := _COUNT.search(line):
                ranks.setdefault(count := int(counted[1] or 0), set())
            if count is not None and (rank := _RANK.search(line)):
                ranks.setdefault(count, set()).add((rank[2], int(rank[1])))
        if len(ranks) > 1 or (ranks and is_missing):
            found |= ranks[min(ranks)]
    return found
