"""Carrying Ray's plain HTTP over an encrypted connection to an agent, which passes it to a port on its own host."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable

from raybootd.errors import RaybootdError

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]
# Given the head of a caller's first request, it returns the connection to use and what to send first on that.
Dial = Callable[[bytes], Awaitable[tuple[Stream, bytes]]]

# In place of a port: the dashboard, wherever the head is.
DASHBOARD = 0
# In a request from the dashboard that is meant for another node's dashboard agent.
FORWARD_TO = "Raybootd-Forward-To"
CONNECT_TIMEOUT = 3.0
REQUEST_TIMEOUT = 120.0
RETRY = 0.1
_CONNECTED = b"connected\n"


class Forbidden(Exception):
    """Raised by a `Dial` to turn the caller away at once."""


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
                probes.keep_alive(writer.get_extra_info("socket"), give_up_after=30.0)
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


async def forward(caller: Stream, dial: Dial, patience: float) -> None:
    """Serve one local HTTP connection. It is kept waiting while there is no dashboard, as during a failover."""
    reader, writer = caller
    with (
        contextlib.closing(writer),
        contextlib.suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError),
    ):
        async with asyncio.timeout(REQUEST_TIMEOUT):
            request = await reader.readuntil(b"\r\n\r\n")
        deadline = asyncio.get_running_loop().time() + patience
        while True:
            try:
                target, first = await dial(request)
                break
            except Forbidden as error:
                refuse(writer, "403 Forbidden", str(error))
                return
            except (OSError, RaybootdError) as error:
                if asyncio.get_running_loop().time() > deadline or reader.at_eof():
                    refuse(writer, "502 Bad Gateway", f"Ray's dashboard cannot be reached: {error}")
                    return
                await asyncio.sleep(RETRY)
        target[1].write(first)
        await splice(caller, target)


def refuse(writer: asyncio.StreamWriter, status: str, text: str) -> None:
    head = f"HTTP/1.1 {status}\r\nContent-Type: text/plain; charset=utf-8\r\nConnection: close\r\n\r\n"
    writer.write(f"{head}raybootd: {text}\n".encode(errors="replace"))


def header(request: bytes, name: str) -> str:
    lines = (line.partition(":") for line in request.decode("latin-1").split("\r\n")[1:])
    return next((value.strip() for key, _, value in lines if key.lower() == name.lower()), "")
