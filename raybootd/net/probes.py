"""Probes at the level of TCP, which the other host's kernel answers however busy it is."""

import asyncio
import contextlib
import socket

from raybootd.core.silence import PROBE_PERIOD, Probe

HELD = 30.0


def keep_alive(sock: socket.socket) -> None:
    """Have the kernel break a connection one to two seconds after the other host goes silent.

    That makes a held poll a heartbeat which costs the agents nothing.
    """
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1900)


async def connect(host: str, port: int, timeout: float = PROBE_PERIOD * 0.9) -> Probe:
    """MUTE if the handshake completes. SILENT for port 0, which stands for a process that is not running."""
    if not port:
        return Probe.SILENT
    try:
        async with asyncio.timeout(timeout):
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, host, port)
    except ConnectionRefusedError:
        return Probe.REFUSED
    except OSError:
        return Probe.SILENT
    transport.abort()
    return Probe.ACCEPTS_BUT_NO_REPLY


async def until_closed(host: str, port: int) -> None:
    """Returns once a port that was open refuses. A held connection makes that prompt, and free in between."""
    was_open = False
    while True:
        try:
            reader, writer = await asyncio.open_connection(host, port)
        except ConnectionRefusedError:
            if was_open:
                return
        except OSError:
            pass
        else:
            was_open = True
            with contextlib.closing(writer), contextlib.suppress(OSError):
                await asyncio.wait_for(reader.read(), HELD)
        await asyncio.sleep(0.05)
