"""Under --tls, the agent's one port serves three things: plain HTTP for probes, HTTP in TLS, and tunnels."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from typing import cast

from raybootd.net import probes, tunnel

HANDSHAKE_LIMIT = 15.0
_TLS_HANDSHAKE = b"\x16"
Factory = Callable[[], asyncio.BaseProtocol]


class Gate:
    def __init__(self, places: Callable[[int], list[tuple[str, int]]]) -> None:
        self._places = places
        # None until the secret is known.
        self._context: ssl.SSLContext | None = None
        self._admitting: set[asyncio.Task[None]] = set()

    def use_keys(self, keys: list[str]) -> None:
        from raybootd.net import tls

        self._context = tls.answering(keys)

    async def serve(
        self, listener: socket.socket, http: Factory, refused: Callable[[str, str], None]
    ) -> None:
        """Never returns."""
        listener.setblocking(False)
        while True:
            try:
                sock, caller = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # as when descriptors have run out
                await asyncio.sleep(0.1)
                continue
            self._admitting.add(task := asyncio.create_task(self._admit(sock, caller[0], http, refused)))
            task.add_done_callback(self._admitting.discard)

    async def _admit(
        self, sock: socket.socket, caller: str, http: Factory, refused: Callable[[str, str], None]
    ) -> None:
        loop, first = asyncio.get_running_loop(), b""
        try:
            async with asyncio.timeout(HANDSHAKE_LIMIT):
                first = await _first_byte(sock)
                if first == _TLS_HANDSHAKE and self._context:
                    await loop.connect_accepted_socket(
                        lambda: _Choice(http, self._tunnel), sock, ssl=self._context
                    )
                elif first and first != _TLS_HANDSHAKE:
                    await loop.connect_accepted_socket(http, sock)
                else:
                    sock.close()
        except OSError as error:
            # A caller with another secret does not trust this agent's certificate, and hangs up.
            if first == _TLS_HANDSHAKE and not isinstance(error, TimeoutError):
                refused(caller, "secret")
            with contextlib.suppress(OSError):
                sock.close()

    def _tunnel(self) -> asyncio.BaseProtocol:
        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            # A poll must break within two seconds of silence. A download need not.
            probes.keep_alive(writer.get_extra_info("socket"), give_up_after=30.0)
            await tunnel.accept((reader, writer), self._places)

        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), accept)


async def _first_byte(sock: socket.socket) -> bytes:
    """It stays in the socket."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(sock.fileno())
    return sock.recv(1, socket.MSG_PEEK)


class _Choice(asyncio.Protocol):
    """Hands a connection on, by the protocol that its caller has named in the handshake."""

    def __init__(self, http: Factory, tunnels: Factory) -> None:
        self._http, self._tunnels = http, tunnels

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        from raybootd.net import tls

        named = cast(ssl.SSLObject, transport.get_extra_info("ssl_object")).selected_alpn_protocol()
        protocol = self._tunnels() if named == tls.TUNNEL else self._http()
        transport.set_protocol(protocol)
        protocol.connection_made(transport)
