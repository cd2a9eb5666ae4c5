"""Signed requests from the command line, which cannot afford to import aiohttp."""

import contextlib
import http.client
import ssl
from typing import TypeVar

import msgspec

from raybootd.core.hostlist import join_port
from raybootd.net.signing import RECIPIENT, NeedsTls, Signer, Stale, Unreachable, handshake_failed

CONNECT_TIMEOUT = 3.0
T = TypeVar("T")


def call(
    signer: Signer,
    agent: tuple[str, int],
    path: str,
    message: object,
    kind: type[T],
    timeout: float,
    insists_on_tls: bool = False,
) -> T:
    """An agent with --tls says so in answer to the first request, which holds no message."""
    if not insists_on_tls:
        with contextlib.suppress(NeedsTls):
            return _call(signer, *agent, path, message, kind, timeout, encrypts=False)
    return _call(signer, *agent, path, message, kind, timeout, encrypts=True)


def _call(
    signer: Signer,
    host: str,
    port: int,
    path: str,
    message: object,
    kind: type[T],
    timeout: float,
    encrypts: bool,
) -> T:
    method, body = ("GET", b"") if message is None else ("POST", msgspec.json.encode(message))
    who, recipient = join_port(host, port), ""
    try:
        with contextlib.closing(
            http.client.HTTPConnection(host, port, timeout=CONNECT_TIMEOUT)
        ) as connection:
            connection.connect()
            connection.sock.settimeout(timeout)
            if encrypts:
                from raybootd.net import tls

                name = tls.name_of(signer.key)
                connection.sock = tls.calling(signer.key).wrap_socket(connection.sock, server_hostname=name)
            for _ in range(3):
                # A signed request without a recipient is always refused, and only asks for that value.
                part = body if recipient or not signer.key else b""
                sent = signer.headers(method, path, recipient, part)
                connection.request(method, path, part or None, sent)
                response = connection.getresponse()
                reply = response.read()
                recipient = response.getheader(RECIPIENT, "")
                with contextlib.suppress(Stale):
                    signer.check(who, sent, response.status, dict(response.getheaders()), reply)
                    return msgspec.json.decode(reply, type=kind)
    except ssl.SSLError as error:
        raise handshake_failed(who, error) from None
    except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
        raise Unreachable(f"{who} does not answer ({getattr(error, 'strerror', None) or error})") from None
    raise Unreachable(f"{who} keeps asking for a new signature")
