"""flood.py HOST PORT COUNT KIND: keeps that many connections without the secret open, until it is ended."""

import contextlib
import resource
import socket
import ssl
import sys
import time

host, port, count, kind = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
hello = ssl.MemoryBIO()
with contextlib.suppress(ssl.SSLWantReadError):
    ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), hello, server_hostname="a").do_handshake()
first = {
    "idle": b"",
    "handshake": hello.read(),
    "body": b"POST /v1/join HTTP/1.1\r\nHost: a\r\nContent-Length: 65000\r\n\r\n" + b" " * 60000,
    "scrape": b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n",
}[kind]
held = []
for _ in range(count):
    held.append(socket.create_connection((host, port), 60))
    with contextlib.suppress(ConnectionError):
        held[-1].sendall(first)
print("all open", flush=True)
time.sleep(999)
