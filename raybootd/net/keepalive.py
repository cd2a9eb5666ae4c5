"""Keeping an HTTP caller from timing out while the dashboard that it wants is still starting."""

import asyncio
import time

# Ray's state API gives up after 24 s of silence. A caller that allows less than this would rather have no answer.
PERIOD = 15.0
# An HTTP/1.1 client passes over any number of these, whether or not it has asked for one.
_CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


class Keepalive:
    def __init__(self) -> None:
        self._due = time.monotonic() + PERIOD

    def send_if_due(self, caller: asyncio.WriteTransport) -> None:
        if time.monotonic() >= self._due and not caller.is_closing():
            self._due = time.monotonic() + PERIOD
            caller.write(_CONTINUE)
