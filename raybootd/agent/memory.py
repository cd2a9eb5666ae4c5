"""Giving freed memory back to the host."""

import asyncio
import ctypes

PERIOD = 10.0


async def keep_trimming() -> None:
    """Each TLS connection has a large buffer. glibc keeps freed ones in pieces, so a head would grow for days."""
    libc = ctypes.CDLL(None)
    while True:
        await asyncio.sleep(PERIOD)
        libc.malloc_trim(0)
