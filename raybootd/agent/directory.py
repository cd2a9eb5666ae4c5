"""Reaching the agent of a given rank, through the peers or the rendezvous folder."""

import asyncio
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from raybootd.config.plan import Plan
from raybootd.core.hostlist import expand
from raybootd.core.protocol.messages import FORMAT, Find, Order, Sighting
from raybootd.errors import RaybootdError
from raybootd.host.addresses import chosen_by_user, outward
from raybootd.host.folders import write_whole
from raybootd.net.client import Client
from raybootd.net.signing import Foreign, Unreachable

TIMEOUT = 5.0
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
        self, agents: Mapping[str, Endpoint], path: str, kind: type[T], timeout: float
    ) -> tuple[dict[str, T], dict[str, str]]:
        """All at once. Returns the answers, and the reason for each node that gave none, both by name."""

        async def call(agent: Endpoint) -> T | RaybootdError:
            try:
                return await self.client.call(*agent, path, Order(), kind, timeout)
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
        """Try where that rank listens as a rule, and then all other places where it might, at once."""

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
            for places in await self._endpoints(rank):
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

    async def _endpoints(self, rank: int) -> list[list[Endpoint]]:
        if self._plan.peers:
            peer = self._plan.peers[rank]
            usual, *others = [(peer.host, port) for port in ((peer.port,) if peer.port else self._plan.ports)]
            return [[usual], others]
        with contextlib.suppress(OSError, msgspec.DecodeError):
            posting = msgspec.json.decode(await asyncio.to_thread(self._file(rank).read_bytes), type=_Posting)
            if posting.addresses:
                return [[(address, posting.port) for address in posting.addresses]]
        raise Unreachable(f"rank {rank} has not written {self._file(rank)}")

    def _file(self, rank: int) -> Path:
        return Path(
            self._plan.settings.rendezvous_dir or "", f"{self._plan.cluster}.{self._purpose}.{rank}.json"
        )
