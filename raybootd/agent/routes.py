"""The agent's HTTP routes. An order that only the head can take is passed on to it."""

import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from raybootd.agent.leadership import Leadership
from raybootd.agent.membership import HOLD, Membership
from raybootd.agent.node import Node
from raybootd.agent.voter import Voter
from raybootd.core.messages import (
    Answer,
    Find,
    Join,
    JoinReply,
    Leader,
    NodeStatus,
    Order,
    Sighting,
    Status,
    Target,
    VoterReply,
    VoterRequest,
)
from raybootd.errors import RaybootdError
from raybootd.net.client import Client
from raybootd.net.server import Server
from raybootd.net.signing import Unreachable
from raybootd.sidecars.log_job import LogJob

ORDER_TIMEOUT = 20.0
STATUS_TIMEOUT = 5.0
# For the head's agent to come back from a reload.
HEAD_PATIENCE = 3.0
# Anyone may ask for the targets, so that must not cost the head a request each time.
TARGETS_KEPT = 2.0
_TEXT = "text/plain; charset=utf-8"


class Parts(Protocol):
    """They come to exist as the agent finds out who it is."""

    voter: Voter | None
    leadership: Leadership | None
    membership: Membership | None
    client: Client | None


class Routes:
    def __init__(self, node: Node, parts: Parts, server: Server) -> None:
        self._node, self._parts, self._server = node, parts, server
        self._targets = (float("-inf"), b"")
        server.open("/healthz", self._healthz)
        server.open("/readyz", self._readyz)
        server.open("/metrics", self._metrics)
        server.open("/targets", self._service_discovery)
        server.signed("POST", "/v1/find", Find, self._find)
        server.hangs_up.add("/v1/find")
        server.signed("POST", "/v1/vote", VoterRequest, self._vote)
        server.signed("POST", "/v1/join", Join, self.join)
        server.signed("GET", "/v1/status", Order, self._status)
        server.signed("POST", "/v1/status", Order, self._status)
        server.signed("POST", "/v1/env", Order, self._env)
        server.signed("POST", "/v1/targets", Order, self._for_head("targets", list[Target]))
        server.signed("POST", "/v1/timeline", Order, self._for_head("timeline", dict[str, dict[str, float]]))
        server.signed("POST", "/v1/wait", Order, self._wait)
        for name in ("stop", "why", "drain", "undrain", "handover"):
            server.signed("POST", f"/v1/{name}", Order, self._for_head(name, Answer))

    async def _healthz(self) -> tuple[int, str, bytes]:
        return 200, _TEXT, b"ok\n"

    async def _readyz(self) -> tuple[int, str, bytes]:
        reason = self._node.not_ready()
        return 503 if reason else 200, _TEXT, f"{reason or 'ready'}\n".encode(errors="replace")

    async def _metrics(self) -> tuple[int, str, bytes]:
        from raybootd.agent.metrics import Metrics  # megabytes, which an agent that no one scrapes is spared

        return 200, *Metrics(
            self._node, self._parts.leadership, self._server.rejected, LogJob(self._node.folder)
        ).render()

    async def _service_discovery(self) -> tuple[int, str, bytes]:
        if time.monotonic() - self._targets[0] > TARGETS_KEPT:
            try:
                found = await self._for_head("targets", list[Target])(Order())
            except RaybootdError as error:
                return (
                    503,
                    _TEXT,
                    f"{error}\n".encode(errors="replace"),
                )  # Prometheus then keeps its last list
            self._targets = time.monotonic(), msgspec.json.encode(found)
        return 200, "application/json", self._targets[1]

    def _head(self) -> Leader | None:
        if self._parts.voter:
            return self._parts.voter.election.head
        return self._node.place.lead if self._node.place and self._node.in_touch else None

    async def _find(self, find: Find) -> Sighting:
        node = self._node
        if find.hold:
            await node.changed.until(lambda: (head := self._head()) and head.epoch != find.unless, HOLD)
        return Sighting(node.name, node.incarnation, node.rank, self._head())

    async def _vote(self, ask: VoterRequest) -> VoterReply:
        node = self._node
        # A voter that knows how a run ended must not help the next one elect a head with what it remembers.
        if self._parts.voter is None or ask.rank >= node.plan.voters or (node.outcome and ask.kind != "lead"):
            raise RaybootdError(f"{node.name} does not vote")
        return await self._parts.voter.receive(ask)

    async def join(self, join: Join) -> JoinReply:
        parts = self._parts
        await self._node.changed.until(
            lambda: parts.leadership or (parts.membership and not (parts.voter and parts.voter.term))
        )
        return await parts.leadership.head.join(join) if parts.leadership else JoinReply()

    def _for_head(
        self, name: str, kind: Any, timeout: float = ORDER_TIMEOUT
    ) -> Callable[[Order], Awaitable[Any]]:
        async def handle(order: Order) -> Any:
            node, parts = self._node, self._parts
            if node.place and name in ("stop", "drain", "undrain", "handover"):
                await node.changed.until(lambda: node.in_touch, HEAD_PATIENCE)
            if parts.leadership:
                return await getattr(parts.leadership, name)(order)
            if (
                not (node.place and node.in_touch and parts.client)
                or node.place.lead.incarnation == node.incarnation
            ):
                return self._headless(name)
            lead = node.place.lead
            return await parts.client.call(lead.address, lead.port, f"/v1/{name}", order, kind, timeout)

        return handle

    def _headless(self, name: str) -> Answer:
        node = self._node
        if name != "stop":
            raise Unreachable(f"there is no head: {node.progress}")
        node.leaving = True
        node.changed()
        return Answer(False, f"there is no head to tell the others, so only {node.name} stops")

    async def _wait(self, order: Order) -> Answer:
        node = self._node
        await node.changed.until(lambda: node.in_touch, min(1.0, order.seconds))
        answer: Answer = await self._for_head("wait", Answer)(order)
        if answer.done:  # the caller's next step is to connect through this node
            await node.changed.until(lambda: node.ray_endpoints(), 1.0)
        return answer

    async def _status(self, order: Order) -> Status:
        node, place = self._node, self._node.place
        try:
            status: Status = await self._for_head("status", Status, STATUS_TIMEOUT)(order)
        except RaybootdError:
            rank, role = (place.rank, place.role) if place else (node.rank or 0, "worker")
            report = node.report()
            state = "ready" if not node.not_ready() else report.phase
            me = NodeStatus(
                node.name, rank, node.address, "worker" if role == "head" else role, state, report.restarts
            )
            missing = self._parts.membership.unanswering() if self._parts.membership else []
            formed = place is not None and place.state != "forming"
            epoch = place.lead.epoch if place else 0
            status = Status(
                node.plan.cluster,
                "degraded" if formed else "forming",
                epoch,
                None,
                None,
                None,
                missing,
                [me],
                False,
                node.progress,
            )
        if node.relay_ports and not order.remote and (endpoints := node.ray_endpoints()):
            return replace(status, ray_address=endpoints[0], dashboard_url=endpoints[1])
        return status

    async def _env(self, order: Order) -> Answer:
        node = self._node
        if node.ray_endpoints(order.remote) is None:
            raise RaybootdError(f"Ray is not up yet ({node.progress}); `raybootd wait` waits for it")
        env = node.cluster_env(order.remote)
        env.pop("RAY_AUTH_TOKEN", None)  # it must not cross the network; the caller can derive it
        return Answer(True, env=env)
