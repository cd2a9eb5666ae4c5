"""Fixed local addresses for whichever host is head.

With a store they carry all of Ray's calls to GCS and the dashboard. Without one, there is only the
dashboard's, for a command that starts before the dashboard does, and for everyone under --tls.
"""

import asyncio
import os

from raybootd.agent.context import Context, Handlers
from raybootd.agent.identity import Listeners
from raybootd.core.cluster.orders import AskNodes
from raybootd.core.protocol.effects import HoldRelay, PointRelay
from raybootd.core.protocol.messages import Order
from raybootd.errors import RaybootdError
from raybootd.host.addresses import LOOPBACK
from raybootd.net import tunnel
from raybootd.net.relay import Relay
from raybootd.rayctl import tls_files

DASHBOARD_START = 120.0


class Relays:
    def __init__(self, context: Context, listeners: Listeners) -> None:
        self._context, self._listeners = context, listeners
        self._gcs, self._dashboard = Relay(), Relay(hold=DASHBOARD_START)
        self._head: PointRelay | None = None
        gcs_port, dashboard_port = listeners.relay_ports or (0, 0)
        if gcs_port:
            context.start(self._serve_gcs(gcs_port, tls_files.of_site(os.environ)))
        for port in filter(None, (dashboard_port, listeners.early_port)):
            context.start(self._serve_dashboard(port))
        self.handlers: Handlers = {PointRelay: self._point, HoldRelay: lambda _: self._gcs.point(None)}

    def _warn(self, text: str) -> None:
        self._context.journal.say(text, "warning")

    async def _serve_gcs(self, port: int, site_tls: dict[str, str]) -> None:
        if site_tls:
            from raybootd.net import tls

            site = await asyncio.to_thread(tls_files.read, site_tls)
            self._gcs.tls = (
                tls.context(tls_files.for_relay(site), True, ["h2"]),
                tls.context(site, False, ["h2"]),
            )
        await self._gcs.serve(await self._listeners.socket_on(port, self._warn))

    async def _serve_dashboard(self, port: int) -> None:
        sock = await self._listeners.socket_on(port, self._warn)
        if not self._context.plan.settings.tls:
            await self._dashboard.serve(sock)
        await asyncio.start_server(
            lambda *caller: tunnel.forward(caller, self._dial, DASHBOARD_START), sock=sock
        )
        await asyncio.Future()

    def _point(self, effect: PointRelay) -> None:
        session, self._head = effect.session, effect
        self._gcs.point((session.address, session.gcs_port))
        self._dashboard.point((session.address, session.dashboard_port))

    async def _dial(self, request: bytes) -> tuple[tunnel.Stream, bytes]:
        context, head = self._context, self._head
        if head is None:
            raise RaybootdError("there is no head yet")
        agent, port = (head.session.address, head.agent_port), head.session.dashboard_port
        if wanted := tunnel.header(request, tunnel.FORWARD_TO):
            address, _, text = wanted.partition(" ")
            nodes = await context.ask("agents", Order())
            agents = dict(nodes.agents.values()) if isinstance(nodes, AskNodes) else {}
            if address not in agents or not text.isdecimal():
                raise RaybootdError(f"no node has the address {address}")
            agent, port = (address, agents[address]), int(text)
        elif context.snapshot.is_head:
            return await asyncio.open_connection(LOOPBACK, port), request
        return await tunnel.connect(agent, context.keys.accepted, port), request
