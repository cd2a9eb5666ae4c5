"""Carrying Ray's plain HTTP over an encrypted connection to an agent, which passes it to a port on its own host."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from raybootd.core.protocol.silence import RAY_SILENCE_LIMIT

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]

# In place of a port: the dashboard, wherever the head is.
DASHBOARD = 0
CONNECT_TIMEOUT = 3.0
_CONNECTED = b"connected\n"


async def connect(agent: tuple[str, int], signing_keys: Iterable[str], port: int) -> Stream:
    """Raises OSError unless that agent has reached the port."""
    from raybootd.net import probes, tls

    error: OSError = ConnectionRefusedError(f"nothing listens on port {port} of {agent[0]}")
    for key in signing_keys:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                reader, writer = await asyncio.open_connection(
                    *agent, ssl=tls.calling(key, tls.TUNNEL), server_hostname=tls.name_of(key)
                )
                probes.keep_alive(writer.get_extra_info("socket"), give_up_after=RAY_SILENCE_LIMIT)
                writer.write(b"%d\n" % port)
                if await reader.readline() == _CONNECTED:
                    return reader, writer
                writer.close()
        except OSError as failure:
            error = failure
    raise error


async def accept(caller: Stream, places: Callable[[int], list[tuple[str, int]]]) -> None:
    """The agent's end. `places` says where on this host a port may listen."""
    reader, writer = caller
    with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, OverflowError):
        async with asyncio.timeout(CONNECT_TIMEOUT):
            wanted = int(await reader.readline())
        for place in places(wanted):
            try:
                local = await asyncio.open_connection(*place)
            except ConnectionRefusedError:
                continue
            writer.write(_CONNECTED)
            await splice(caller, local)
            return


async def splice(one: Stream, other: Stream) -> None:
    """Until either side closes."""

    async def pour(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while (data := await reader.read(1 << 16)) and not writer.is_closing():
                writer.write(data)
                await writer.drain()

    await asyncio.gather(pour(one[0], other[1]), pour(other[0], one[1]))
