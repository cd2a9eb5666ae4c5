"""A TCP relay at a fixed address, which can be pointed at a new target."""

import asyncio
import contextlib
import socket
import ssl
from typing import Any, cast

from raybootd.net.keepalive import Keepalive

CONNECT_TIMEOUT = 2.0
# A caller that finds no target is kept waiting, since gRPC backs off for longer after each refusal.
HOLD = 15.0


class _Half(asyncio.Protocol):
    """One of a relayed connection's two sockets."""

    transport: asyncio.Transport

    def __init__(self, other: "_Half | None" = None) -> None:
        self.other = other

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        assert self.other
        if not self.other.transport.is_closing():
            self.other.transport.write(data)

    def pause_writing(self) -> None:
        assert self.other
        self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        assert self.other
        self.other.transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.other:
            self.other.transport.close()


class Relay:
    def __init__(self, hold: float = HOLD, is_http: bool = False) -> None:
        self._hold, self._is_http = hold, is_http
        # To end TLS here and begin it again: the contexts toward the callers, and toward the target.
        self.tls: tuple[ssl.SSLContext, ssl.SSLContext] | None = None
        self._target: tuple[str, int] | None = None
        self._pointed = asyncio.Event()
        self._callers: set[_Caller] = set()

    async def serve(self, sock: socket.socket) -> None:
        server = await asyncio.get_running_loop().create_server(
            lambda: _Caller(self), sock=sock, backlog=1024, ssl=self.tls[0] if self.tls else None
        )
        try:
            await asyncio.Future()
        finally:
            server.close()

    def point(self, target: tuple[str, int] | None) -> None:
        """Drops the connections to the old target, which may be silent, so that Ray reconnects at once."""
        if target != self._target:
            self._target = target
            self._pointed.set()
            self._pointed = asyncio.Event()
            for caller in list(self._callers):
                if caller.other:
                    caller.other.transport.abort()
                    caller.transport.abort()

    async def _connect(self, caller: "_Caller") -> None:
        loop = asyncio.get_running_loop()
        deadline, keepalive = loop.time() + self._hold, Keepalive()
        while loop.time() < deadline:
            if self._is_http and caller.has_sent(b" HTTP/1.1\r\n"):
                keepalive.send_if_due(caller.transport)
            target, pointed = self._target, self._pointed
            if target and (sock := await _dial(target, pointed)):
                tls: dict[str, Any] = {"ssl": self.tls[1], "server_hostname": target[0]} if self.tls else {}
                with contextlib.suppress(OSError):
                    _, caller.other = await loop.create_connection(lambda: _Half(caller), sock=sock, **tls)
                    caller.start()
                    return
            await asyncio.sleep(0.05)
        caller.transport.abort()


async def _dial(target: tuple[str, int], overtaken: asyncio.Event) -> socket.socket | None:
    loop = asyncio.get_running_loop()
    sock = socket.socket(socket.AF_INET6 if ":" in target[0] else socket.AF_INET)
    sock.setblocking(False)
    connect, changed = (
        asyncio.ensure_future(loop.sock_connect(sock, target)),
        asyncio.ensure_future(overtaken.wait()),
    )
    connected = False
    try:
        await asyncio.wait([connect, changed], timeout=CONNECT_TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
        connected = connect.done() and not connect.exception() and not overtaken.is_set()
        return sock if connected else None
    finally:
        connect.cancel()
        changed.cancel()
        if not connected:
            sock.close()


class _Caller(_Half):
    """The accepted socket. What it sends before the target is connected is kept for it."""

    def __init__(self, relay: Relay) -> None:
        super().__init__()
        self._relay = relay
        self._early: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._relay._callers.add(self)
        self._connecting = asyncio.create_task(self._relay._connect(self))

    def data_received(self, data: bytes) -> None:
        if self.other:
            super().data_received(data)
        else:
            self._early.append(data)
            self.transport.pause_reading()

    def has_sent(self, text: bytes) -> bool:
        return any(text in data for data in self._early)

    def start(self) -> None:
        assert self.other
        if self._early:
            self.other.transport.writelines(self._early)
            self._early = []
            self.transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._relay._callers.discard(self)
        self._connecting.cancel()
        super().connection_lost(exc)
