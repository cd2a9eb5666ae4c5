"""Fixed local addresses for whichever host is head: with a store for all of Ray, and else for an early command."""

from raybootd.agent.context import Context, Handlers
from raybootd.agent.identity import Listeners
from raybootd.core.effects import PointRelay
from raybootd.net.relay import Relay

DASHBOARD_START = 120.0


class Relays:
    def __init__(self, context: Context, listeners: Listeners) -> None:
        self._context = context
        self._gcs, self._dashboard = Relay(), Relay(hold=DASHBOARD_START)
        for relay, port in zip((self._gcs, self._dashboard), listeners.relay_ports or (), strict=False):
            context.start(self._serve(relay, listeners, port))
        if listeners.early_port:
            context.start(self._serve(self._dashboard, listeners, listeners.early_port))
        self.handlers: Handlers = {PointRelay: self._point}

    async def _serve(self, relay: Relay, listeners: Listeners, port: int) -> None:
        await relay.serve(
            await listeners.socket_on(port, lambda text: self._context.journal.say(text, "warning"))
        )

    def _point(self, effect: PointRelay) -> None:
        session = effect.session
        self._gcs.point((session.address, session.gcs_port))
        self._dashboard.point((session.address, session.dashboard_port))
