"""One `doctor`: this host's checks, then the group's if there is one."""

import asyncio
import contextlib
import os
import socket
import time

from msgspec.structs import replace

from raybootd.agent import identity
from raybootd.agent.directory import Directory
from raybootd.config.plan import Plan
from raybootd.core.hostlist import Peer
from raybootd.core.protocol.messages import Find, Order, Sighting, Status
from raybootd.doctor import group, host, running
from raybootd.errors import RaybootdError
from raybootd.host import addresses, checks, gpus, ports
from raybootd.host.checks import Finding
from raybootd.net.client import Client
from raybootd.net.server import Server
from raybootd.net.signing import Foreign, Signer, Verifier

RETRY = 0.1
ASK_LIMIT = 2.0


class Examination:
    def __init__(self, plan: Plan, patience: float) -> None:
        self._plan, self._patience = plan, patience
        self._deadline = time.monotonic() + patience
        self._name = socket.gethostname()
        self._findings: list[Finding] = []
        self._rank: int | None = None

    async def run(self) -> list[Finding]:
        plan = self._plan
        self._gpus = await gpus.survey()
        on_this_machine = plan.alone or bool(plan.settings.local)
        try:
            self._rank = 0 if on_this_machine else await identity.find_rank(plan)
        except RaybootdError as error:
            self._note(host.as_finding("rank", error))
        self._note(*host.examine(plan, self._gpus, self._rank))
        self._note(*await host.hardware(plan, self._rank))
        self._claims = ports.Claims()
        self._sockets, finding = host.open_ray_ports(
            plan, self._rank is not None and self._rank < plan.voters, self._claims
        )
        self._note(finding)
        if on_this_machine or self._rank != 0:  # rank 0 serves there
            try:
                self._sockets.append(ports.listen(identity.own_ports(plan, self._rank)))
            except RaybootdError as error:
                self._note(host.as_finding("ports", error))
        try:
            if on_this_machine:
                chosen = addresses.chosen_by_user(plan.settings)
                self._note_address(
                    (chosen, "as given") if chosen else (addresses.LOOPBACK, "no peers are given")
                )
                return self._findings
            shared = await self._with_group()
        except RaybootdError as error:
            self._note(
                host.as_finding(
                    "reach", error, "run the same line there, and open the agent's port to this host"
                )
            )
            return self._findings
        return shared + [finding for finding in self._findings if finding.level == "ok"]

    def _note(self, *findings: Finding) -> None:
        self._findings += [replace(finding, node=self._name) for finding in findings]

    def _note_address(self, found: tuple[str, str]) -> None:
        self._note(
            Finding("address", "ok", f"{found[0]} on {addresses.own().get(found[0], 'lo')}: {found[1]}"),
            *checks.vllm_address(found[0]),
        )

    async def _with_group(self) -> list[Finding]:
        plan, rank = self._plan, self._rank
        waiting = [""]
        try:
            async with asyncio.timeout(self._patience):
                keys = await identity.load_keys(plan, rank, waiting.append)
        except TimeoutError:
            raise RaybootdError(waiting[-1]) from None
        if status := await self._ask_running_cluster(keys.signing):
            self._note(Finding("node", "warning", "raybootd does not run on this host", "start it to join"))
            return running.of_status(status, plan.voters) + self._troubles()
        # A cluster of its own, so that agents which run on these hosts take no notice.
        cluster = f"{plan.cluster}/doctor"
        verifier, client = Verifier(cluster), Client(Signer(keys.signing, cluster))
        verifier.key = keys.signing
        server, directory = Server(verifier), Directory(plan, client, "doctor")
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(client.close)
            stack.push_async_callback(server.stop)
            if rank != 0:
                await self._find_hub(directory)
                return await group.visit(
                    plan, directory, await self._facts(directory, server), self._troubles(), self._patience
                )
            hub = group.Hub(plan, server, self._patience)
            server.signed("POST", "/v1/find", Find, self._sighting)
            sock = ports.listen(identity.own_ports(plan, rank))
            await server.start(sock)
            if not plan.peers:
                await directory.post(0, sock.getsockname()[1])
            return await hub.run(await self._facts(directory, server), self._troubles())

    async def _ask_running_cluster(self, key: str) -> Status | None:
        """Where agents run on the other hosts, no doctors will come."""
        plan = self._plan

        async def ask_voters(encrypts: bool) -> list[Status | RaybootdError]:
            client = Client(Signer(key, plan.cluster), encrypts)
            try:
                return await asyncio.gather(
                    *(ask(client, peer) for peer in plan.settings.peers[: plan.voters])
                )
            finally:
                await client.close()

        async def ask(client: Client, peer: Peer) -> Status | RaybootdError:
            port = peer.port or plan.ports[0]
            try:
                return await client.call(peer.host, port, "/v1/status", Order(remote=True), Status, ASK_LIMIT)
            except RaybootdError as error:
                return error

        answers = await ask_voters(plan.settings.tls)
        if plan.settings.tls and not plan.tls_chosen and any(type(answer) is Foreign for answer in answers):
            answers += await ask_voters(encrypts=False)  # a cluster keeps the mode that it was started in
        found = (answer for answer in answers if isinstance(answer, Status))
        return max(found, key=lambda status: status.head is not None, default=None)

    async def _sighting(self, find: Find) -> Sighting:
        return Sighting(self._name, str(os.getpid()), 0)

    def _troubles(self) -> list[Finding]:
        return [finding for finding in self._findings if finding.level != "ok"]

    async def _find_hub(self, directory: Directory) -> None:
        while True:
            try:
                await directory.discover(0)
            except RaybootdError as error:
                if time.monotonic() >= self._deadline:
                    other_secret = isinstance(error, Foreign) and "secret" in str(error)
                    raise RaybootdError(
                        error if other_secret else f"no doctor on {directory.name(0)} answers: {error}"
                    ) from None
                await asyncio.sleep(RETRY)
            else:
                return

    async def _facts(self, directory: Directory, server: Server) -> host.Facts:
        answered = [address for address, _ in directory.known.values()]
        while not (
            found := await identity.choose_address(self._plan, self._rank, answered, server.reached_at)
        ):
            if time.monotonic() >= self._deadline:
                raise RaybootdError(f"{self._name} has no address that routes to a peer; give --interface")
            await asyncio.sleep(RETRY)
        self._note_address(found)
        listening = [sock.getsockname()[1] for sock in self._sockets]
        return host.Facts(
            self._name, self._rank, found[0], listening, host.traits(self._plan, found[0], self._gpus)
        )
