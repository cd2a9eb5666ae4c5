"""Reaching the agent of a given rank, through the peers or the rendezvous folder."""

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from raybootd.config.plan import Plan
from raybootd.core.hostlist import expand
from raybootd.core.protocol.messages import FORMAT, Find, Message, Order, Sighting
from raybootd.errors import RaybootdError
from raybootd.host.addresses import chosen_by_user, outward
from raybootd.host.folders import write_whole
from raybootd.launchers import slurm
from raybootd.net.client import Client
from raybootd.net.signing import Foreign, Unreachable

TIMEOUT = 5.0
ASK_SLURM_AGAIN = 20.0
T = TypeVar("T")
Endpoint = tuple[str, int]


class _Posting(msgspec.Struct, frozen=True):
    """A hint only: whoever answers there must still prove its cluster and rank, so an old file misleads no one."""

    format: int
    addresses: list[str]
    port: int


class Directory:
    def __init__(self, plan: Plan, client: Client, purpose: str) -> None:
        self._purpose = purpose
        self.client = client
        # Where each rank last answered.
        self.known: dict[int, Endpoint] = {}
        self._plan = plan
        # The name or address under which each peer has ever answered.
        self._hosts: dict[int, str] = {}
        self._node_addresses: asyncio.Task[dict[str, str]] | None = None
        self._ask_slurm_at = 0.0

    def name(self, rank: int) -> str:
        peers = self._plan.peers
        return str(peers[rank]) if rank < len(peers) else f"rank {rank}"

    async def post(self, rank: int, port: int) -> None:
        chosen = chosen_by_user(self._plan.settings)
        addresses = [chosen] if chosen else outward()

        def write() -> None:
            self._file(rank).parent.mkdir(parents=True, exist_ok=True)
            write_whole(self._file(rank), msgspec.json.encode(_Posting(FORMAT, addresses, port)), mode=0o644)

        try:
            await asyncio.to_thread(write)
        except OSError as error:
            raise RaybootdError(
                f"cannot write to --rendezvous-dir {self._plan.settings.rendezvous_dir}: {error.strerror}"
            ) from None

    async def call(self, rank: int, path: str, message: object, kind: type[T], timeout: float = TIMEOUT) -> T:
        if rank not in self.known:
            await self.discover(rank)
        try:
            return await self.client.call(*self.known[rank], path, message, kind, timeout)
        except (Unreachable, Foreign):
            self.known.pop(rank, None)
            raise

    async def call_each(
        self,
        agents: Mapping[str, Endpoint],
        path: str,
        kind: type[T],
        timeout: float,
        body: Message | None = None,
    ) -> tuple[dict[str, T], dict[str, str]]:
        """All at once. Returns the answers, and the reason for each node that gave none, both by name."""

        async def call(agent: Endpoint) -> T | RaybootdError:
            try:
                return await self.client.call(*agent, path, body or Order(), kind, timeout)
            except RaybootdError as error:
                return error

        answers: dict[str, T] = {}
        silent: dict[str, str] = {}
        for name, result in zip(agents, await asyncio.gather(*map(call, agents.values())), strict=True):
            if isinstance(result, RaybootdError):
                silent[name] = "does not answer" if isinstance(result, Unreachable) else str(result)
            else:
                answers[name] = result
        return answers, silent

    async def discover(self, rank: int) -> Sighting:
        """Under Slurm a node's name need not be in DNS, since Slurm itself goes by its NodeAddr."""
        if not self._plan.peers:
            return await self._try(rank, [await self._posted(rank)])
        name = self._plan.peers[rank].host
        try:
            return await self._try_host(rank, self._hosts.get(rank, name))
        except Unreachable as error:
            if error.refused or rank in self._hosts or "SLURM_JOB_ID" not in os.environ:
                raise
            address = (await self._ask_slurm()).get(name)
            if address and address != name:
                return await self._try_host(rank, address)
            # A container may hide all of Slurm. But a batch script's srun runs on the first node.
            if not address and rank == 0 and (guess := os.environ.get("SLURM_LAUNCH_NODE_IPADDR")):
                with contextlib.suppress(RaybootdError):
                    return await self._try_host(rank, guess)
            raise

    async def _ask_slurm(self) -> dict[str, str]:
        asked = self._node_addresses
        if not asked or (asked.done() and not asked.result() and time.monotonic() > self._ask_slurm_at):
            self._ask_slurm_at = time.monotonic() + ASK_SLURM_AGAIN
            asking = asyncio.to_thread(slurm.node_addresses, dict(os.environ))
            asked = self._node_addresses = asyncio.create_task(asking)
        return await asyncio.shield(asked)

    async def _try_host(self, rank: int, host: str) -> Sighting:
        """Where that rank listens as a rule, and then all other places where it might."""
        listed = self._plan.peers[rank].port
        usual, *others = [(host, port) for port in ((listed,) if listed else self._plan.ports)]
        sighting = await self._try(rank, [[usual], others])
        self._hosts[rank] = host
        return sighting

    async def _try(self, rank: int, waves: list[list[Endpoint]]) -> Sighting:
        async def attempt(endpoint: Endpoint) -> tuple[Endpoint, Sighting | RaybootdError]:
            try:
                sighting = await self.client.call(*endpoint, "/v1/find", Find(), Sighting, TIMEOUT)
            except RaybootdError as error:
                return endpoint, error
            # While the peers are being changed, that host may count itself under another rank.
            moved = sighting.listed_as and sighting.listed_as == self.name(rank)
            if sighting.rank != rank and not moved:
                return endpoint, Unreachable(
                    f"{self.name(rank)} does not answer as rank {rank}", refused=True
                )
            return endpoint, sighting

        tasks = []
        try:
            for places in waves:
                tasks += (wave := [asyncio.create_task(attempt(endpoint)) for endpoint in places])
                for next_done in asyncio.as_completed(wave):
                    endpoint, result = await next_done
                    if isinstance(result, Sighting):
                        self.known[rank] = endpoint
                        return result
        finally:
            for task in tasks:
                task.cancel()
        errors = [error for task in tasks if isinstance(error := task.result()[1], RaybootdError)]
        raise next((error for error in errors if isinstance(error, Foreign)), errors[0])

    async def ask_by_name(self, name: str) -> Sighting | None:
        """For a former voter, which may be among the peers no longer."""
        (peer,) = expand(name)
        for port in (peer.port,) if peer.port else self._plan.ports:
            try:
                return await self.client.call(
                    peer.host, port, "/v1/find", Find(with_decisions=True), Sighting, TIMEOUT
                )
            except RaybootdError as error:
                if isinstance(error, Unreachable) and not error.refused:
                    break
        return None

    async def _posted(self, rank: int) -> list[Endpoint]:
        file = self._file(rank)
        try:
            posting = msgspec.json.decode(await asyncio.to_thread(file.read_bytes), type=_Posting)
        except (FileNotFoundError, msgspec.DecodeError):
            raise Unreachable(f"rank {rank} has not written {file}") from None
        except OSError as error:
            raise Unreachable(f"cannot read {file}: {error.strerror}") from None
        if not posting.addresses:
            raise Unreachable(f"rank {rank} has written no address into {file}")
        return [(address, posting.port) for address in posting.addresses]

    def _file(self, rank: int) -> Path:
        return Path(
            self._plan.settings.rendezvous_dir or "", f"{self._plan.cluster}.{self._purpose}.{rank}.json"
        )
