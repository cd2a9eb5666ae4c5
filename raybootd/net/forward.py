"""A local HTTP port, whose callers are each put through to the place that their first request calls for."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from http import HTTPStatus

import h11

from raybootd.errors import RaybootdError
from raybootd.net.keepalive import Keepalive
from raybootd.net.tunnel import Stream, splice

# Given a caller's first request, it returns the connection to use, and the request to send on that.
Dial = Callable[[h11.Request], Awaitable[tuple[Stream, h11.Request]]]

REQUEST_TIMEOUT = 120.0
LARGEST_HEAD = 1 << 16
RETRY = 0.1


class Refused(Exception):
    """Raised by a `Dial` to turn the caller away at once."""

    def __init__(self, text: str, status: HTTPStatus = HTTPStatus.FORBIDDEN) -> None:
        super().__init__(text)
        self.status = status


async def serve(caller: Stream, dial: Dial, patience: float) -> None:
    """Serve one connection. It is kept waiting while there is no dashboard, as during a failover."""
    reader, writer = caller
    http = h11.Connection(h11.SERVER, LARGEST_HEAD)
    with contextlib.closing(writer), contextlib.suppress(OSError, h11.LocalProtocolError):
        try:
            request, received = await _first_request(reader, http)
            target, changed = await _dial_patiently(caller, dial, request, patience)
        except Refused as error:
            _refuse(writer, http, error)
            return
        if changed is not request:
            received = (h11.Connection(h11.CLIENT).send(changed) or b"") + http.trailing_data[0]
        target[1].write(received)
        await splice(caller, target)


def header(request: h11.Request, name: str) -> str:
    wanted = name.lower().encode()
    return next((value.decode("latin-1") for key, value in request.headers if key == wanted), "")


def with_headers(request: h11.Request, headers: dict[str, str]) -> h11.Request:
    replaced = {name.lower().encode() for name in headers}
    kept = [pair for pair in request.headers.raw_items() if pair[0].lower() not in replaced]
    added = [(name.encode(), value.encode()) for name, value in headers.items()]
    if request.http_version < b"1.1" and not header(request, "Host"):
        added.append((b"Host", b""))  # it is sent on as HTTP/1.1, which must have one
    return h11.Request(method=request.method, target=request.target, headers=kept + added)


async def _first_request(reader: asyncio.StreamReader, http: h11.Connection) -> tuple[h11.Request, bytes]:
    """With all that has been read, which may be more."""
    received = b""
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT):
            while (event := http.next_event()) is h11.NEED_DATA:
                http.receive_data(data := await reader.read(LARGEST_HEAD))
                received += data
    except h11.RemoteProtocolError as error:
        raise Refused("this is no HTTP request", HTTPStatus(error.error_status_hint)) from None
    if not isinstance(event, h11.Request):
        raise ConnectionResetError
    return event, received


async def _dial_patiently(
    caller: Stream, dial: Dial, request: h11.Request, patience: float
) -> tuple[Stream, h11.Request]:
    clock = asyncio.get_running_loop()
    (reader, writer), deadline, keepalive = caller, clock.time() + patience, Keepalive()
    while True:
        try:
            return await dial(request)
        except (OSError, RaybootdError) as error:
            if clock.time() > deadline or reader.at_eof():
                raise Refused(f"Ray's dashboard cannot be reached: {error}", HTTPStatus.BAD_GATEWAY) from None
        if request.http_version == b"1.1":
            keepalive.send_if_due(writer.transport)
        await asyncio.sleep(RETRY)


def _refuse(writer: asyncio.StreamWriter, http: h11.Connection, error: Refused) -> None:
    text = f"raybootd: {error}\n".encode(errors="replace")
    headers = [
        ("Content-Type", "text/plain; charset=utf-8"),
        ("Content-Length", str(len(text))),
        ("Connection", "close"),
    ]
    response = h11.Response(status_code=error.status, reason=error.status.phrase, headers=headers)
    for event in (response, h11.Data(text)):
        writer.write(http.send(event) or b"")
