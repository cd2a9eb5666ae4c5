"""A way to Ray's dashboard on this machine's loopback, which follows the head.

`raybootd dashboard` serves it signed in. Under TLS, a command from outside the cluster gets one in the
background, without the token: `python -m raybootd.dashboard SOCKET PID`, with the cluster on standard input.
"""

import asyncio
import os
import re
import socket
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import h11
import msgspec

from raybootd.access import Cluster
from raybootd.config.secret import Keys
from raybootd.core.protocol.messages import Answer
from raybootd.net import forward, probes, tunnel
from raybootd.net.signing import OtherSecret

# Longer than a failover with a head store takes.
PATIENCE = 60.0
ADDRESS_KEPT = 1.0
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


class Forwarder:
    def __init__(self, cluster: Cluster, signs_in: bool) -> None:
        self._cluster, self._signs_in = cluster, signs_in
        self._answer, self._asked_at = Answer(False), float("-inf")
        self._asking = asyncio.Lock()

    async def serve(self, sock: socket.socket) -> None:
        await asyncio.start_server(self._admit, sock=sock)

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Whoever uses the dashboard can run code on every node, and loopback is open to all of this host's users."""

        async def dial(request: h11.Request) -> tuple[tunnel.Stream, h11.Request]:
            if self._signs_in:
                if _owner(writer) not in (0, os.getuid()):
                    raise forward.Refused("only the user who started `raybootd dashboard` may use it")
                _check_origin(request)
            return await self._dial(request)

        await forward.serve((reader, writer), dial, PATIENCE)

    async def _dial(self, request: h11.Request) -> tuple[tunnel.Stream, h11.Request]:
        async with self._asking:
            if time.monotonic() > self._asked_at + ADDRESS_KEPT:
                try:
                    self._answer = await asyncio.to_thread(self._cluster.ask, "env", Answer)
                except OtherSecret as error:
                    raise forward.Refused(f"{error}, and start this command again") from None
                self._asked_at = time.monotonic()
        keys = self._cluster.keys_in_force(self._answer)
        if self._signs_in and keys.ray_token:
            request = _signed(request, keys.ray_token)
        if "RAYBOOTD_TLS" in self._answer.env:
            return await tunnel.connect(self._cluster.endpoints[0], [keys.signing], tunnel.DASHBOARD), request
        url = urlsplit(self._answer.env["RAY_DASHBOARD_ADDRESS"])
        async with asyncio.timeout(tunnel.CONNECT_TIMEOUT):
            stream = await asyncio.open_connection(url.hostname, url.port)
        probes.keep_alive(stream[1].get_extra_info("socket"), give_up_after=10.0)
        return stream, request


def _owner(writer: asyncio.StreamWriter) -> int | None:
    """The uid of the caller's socket."""
    ports = tuple(f":{writer.get_extra_info(end)[1]:04X}" for end in ("peername", "sockname"))
    for table in Path("/proc/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            # Inode 0 is a socket that has been closed, for which the kernel shows root.
            if fields[1].endswith(ports[0]) and fields[2].endswith(ports[1]) and fields[9] != "0":
                return int(fields[7])
    return None


def _check_origin(request: h11.Request) -> None:
    """A page from elsewhere must not reach the cluster through this user's browser."""
    host, origin = forward.header(request, "Host"), forward.header(request, "Origin")
    if not _OWN_HOST.fullmatch(host) or origin not in ("", f"http://{host}"):
        raise forward.Refused("the dashboard is served only to its own pages, at 127.0.0.1 or localhost")


def _signed(request: h11.Request, token: str) -> h11.Request:
    """Only a connection's first request passes here, so each request gets a connection of its own."""
    once = {} if forward.header(request, "Upgrade") else {"Connection": "close"}
    return forward.with_headers(request, {"Authorization": f"Bearer {token}", **once})


async def _serve_while_alive(cluster: Cluster, sock: socket.socket, pid: int) -> None:
    await Forwarder(cluster, signs_in=False).serve(sock)
    while Path(f"/proc/{pid}").exists():
        await asyncio.sleep(1.0)


if __name__ == "__main__":
    name, keys, endpoints = msgspec.json.decode(
        sys.stdin.buffer.read(), type=tuple[str, Keys, list[tuple[str, int]]]
    )
    # The command that has started this waits for it, and so is left with no child of which it knows nothing.
    if os.fork() == 0:
        listener = socket.socket(fileno=int(sys.argv[1]))
        asyncio.run(_serve_while_alive(Cluster(name, keys, endpoints, []), listener, int(sys.argv[2])))
