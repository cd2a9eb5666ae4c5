"""Under --tls, the HTTP calls between the dashboard and the other nodes go through this node's agent.

`raybootd.pth` imports this into the dashboard's processes and each node's dashboard agent, which alone have the variable.
"""

import functools
import os
from typing import Any

# This node's address and the port on loopback that carries the calls, with a comma between them.
VARIABLE = "RAYBOOTD_DASHBOARD_CALLS"
# The starter gets the value under this name, and passes it to those processes alone.
FOR_THE_DASHBOARD = f"{VARIABLE}_VALUE"
_TO_OTHER_NODES = ("/api/job_agent/", "/get_runtime_envs_info")
_TO_THE_DASHBOARD = "/report_events"


def install() -> None:
    import aiohttp

    from raybootd.net.tunnel import FORWARD_TO

    own, port = os.environ[VARIABLE].split(",")

    async def reroute(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        url = request.url
        if url.path.startswith(_TO_OTHER_NODES) and url.host != own:
            request.headers[FORWARD_TO] = f"{url.host} {url.port}"
            # The next request may be for another node.
            request.headers.setdefault("Connection", "close")
            request.url = url.with_host("127.0.0.1").with_port(int(port))
        elif url.path == _TO_THE_DASHBOARD:
            # Ray gives the dashboard's own address for this, which is on the head's loopback.
            request.url = url.with_host("127.0.0.1").with_port(int(port))
        return await send(request)

    session: Any = aiohttp.ClientSession
    session.__init__ = functools.partialmethod(session.__init__, middlewares=(reroute,))
