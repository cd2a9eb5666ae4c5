"""A burn-in before a cluster runs. Rank 0's doctor leads, and the others ask it for their next step."""

import asyncio
import contextlib
import os
import socket
import time

from msgspec import Struct
from msgspec.structs import replace

from raybootd.agent import identity
from raybootd.agent.directory import Directory
from raybootd.config.plan import Plan
from raybootd.core.protocol.messages import Find, Sighting
from raybootd.doctor.burn_in.bench import Bench
from raybootd.doctor.burn_in.steps import Outcome, Step
from raybootd.doctor.burn_in.trial import Trial, not_tested, show_progress
from raybootd.errors import RaybootdError
from raybootd.host import addresses, ports
from raybootd.host.checks import Finding
from raybootd.net.client import Client
from raybootd.net.server import Server
from raybootd.net.signing import Foreign, Signer, Unreachable, Verifier

ROUTE = "/v1/burn-in"
# How long rank 0 holds a request for which it has no step, and how much longer that may take to return.
HOLD = 10.0
MARGIN = 20.0
RETRY = 0.2
LAST_WORDS = 3.0
MOST_FINDINGS = 200


class Asking(Struct, frozen=True):
    name: str
    rank: int | None
    address: str
    # The last step that it has done, so that a request may be repeated.
    number: int = 0
    outcome: Outcome = Outcome()


class Told(Struct, frozen=True):
    """With neither a step nor findings, it is to ask again."""

    number: int = 0
    step: Step | None = None
    findings: list[Finding] | None = None


class _Member:
    """Another doctor, as rank 0 sees it."""

    def __init__(self, asking: Asking) -> None:
        self.name, self.address, self.rank = asking.name, asking.address, asking.rank
        self.has_left = asyncio.Event()
        self._told, self._has_news = Told(), asyncio.Event()
        self._outcome: asyncio.Future[Outcome] | None = None

    async def do(self, step: Step) -> Outcome:
        if self._outcome and self._outcome.cancelled():  # it has been silent before
            return Outcome(error="it does not answer")
        self._outcome = asyncio.get_running_loop().create_future()
        self.tell(step=step)
        return await self._outcome

    def tell(self, step: Step | None = None, findings: list[Finding] | None = None) -> None:
        self._told = Told(self._told.number + 1, step, findings)
        self._has_news.set()

    async def answer(self, asking: Asking) -> Told:
        if asking.number == self._told.number:
            self._has_news.clear()
            if self._outcome and not self._outcome.done():
                self._outcome.set_result(asking.outcome)
            try:
                async with asyncio.timeout(HOLD):
                    await self._has_news.wait()
            except TimeoutError:
                return Told()
        if self._told.findings is not None:
            self.has_left.set()
        return self._told


class _Leader:
    def __init__(self, plan: Plan, server: Server) -> None:
        self._plan, self._expected = plan, max(plan.size, plan.minimum + plan.settings.dedicated_head)
        self._members: dict[tuple[str, int | None], _Member] = {}
        self._has_begun = False
        self._all_came = asyncio.Event()
        server.signed("POST", "/v1/find", Find, self._sighting)
        server.signed("POST", ROUTE, Asking, self._answer)

    async def _sighting(self, find: Find) -> Sighting:
        return Sighting(socket.gethostname(), str(os.getpid()), 0)

    async def _answer(self, asking: Asking) -> Told:
        if (key := (asking.name, asking.rank)) not in self._members:
            if self._has_begun:
                raise RaybootdError("rank 0 had stopped waiting; start the doctors closer together")
            self._members[key] = _Member(asking)
            if len(self._members) + 1 >= self._expected:
                self._all_came.set()
        return await self._members[key].answer(asking)

    async def gather(self, patience: float) -> list[_Member]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._all_came.wait()
        self._has_begun = True
        return sorted(self._members.values(), key=lambda member: (member.rank is None, member.rank or 0))

    async def lead(self, bench: Bench, members: list[_Member]) -> list[Finding]:
        names = [bench.name, *(member.name for member in members)]
        if len(set(names)) < len(names):  # as several nodes on one host have
            for number, member in enumerate(members, 1):
                member.name += f"-{number}"
        findings = await Trial([bench, *members]).run()
        if (short := self._expected - len(names)) > 0:
            ranks = {0, *(member.rank for member in members)}
            absent = [str(peer) for rank, peer in enumerate(self._plan.peers) if rank not in ranks]
            why = "no doctor with --burn-in came from there"
            findings[:0] = not_tested(absent or [f"{short} more"], why, "fault")
        for member in members:
            member.tell(findings=findings[:MOST_FINDINGS])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_WORDS):
                for member in members:
                    await member.has_left.wait()
        await asyncio.sleep(0.1)  # for the last replies to leave
        return findings


async def alone() -> list[Finding]:
    async with contextlib.aclosing(Bench(socket.gethostname(), addresses.LOOPBACK)) as bench:
        return await Trial([bench]).run()


async def together(plan: Plan, patience: float) -> list[Finding]:
    """Every doctor returns what rank 0 has made of the whole group."""
    try:
        rank = await identity.find_rank(plan)
        async with asyncio.timeout(patience):
            keys = await identity.load_keys(plan, rank, lambda _: None)
        # A cluster of its own, so that neither agents nor doctors that are still examining take notice.
        cluster = f"{plan.cluster}/burn-in"
        async with contextlib.AsyncExitStack() as stack:
            client = Client(Signer(keys.signing, cluster))
            stack.push_async_callback(client.close)
            directory = Directory(plan, client, "burn-in")
            if rank != 0:
                return await _follow(plan, rank, directory, patience)
            verifier = Verifier(cluster)
            verifier.key = keys.signing
            server = Server(verifier)
            stack.push_async_callback(server.stop)
            return await _lead(plan, server, directory, patience)
    except (RaybootdError, TimeoutError) as error:
        return not_tested([socket.gethostname()], str(error) or "it lacks the secret", "fault")


async def _lead(plan: Plan, server: Server, directory: Directory, patience: float) -> list[Finding]:
    leader, sock = _Leader(plan, server), ports.listen(identity.own_ports(plan, 0))
    await server.start(sock)
    if not plan.peers:
        await directory.post(0, sock.getsockname()[1])
    members = await leader.gather(patience)
    address = await _own_address(plan, 0, [member.address for member in members[:8]], server.reached_at)
    async with contextlib.aclosing(Bench(socket.gethostname(), address)) as bench:
        return await leader.lead(bench, members)


async def _follow(plan: Plan, rank: int | None, directory: Directory, patience: float) -> list[Finding]:
    deadline = time.monotonic() + patience
    while 0 not in directory.known:
        try:
            await directory.discover(0)
        except RaybootdError:
            if time.monotonic() > deadline:
                raise RaybootdError(f"no doctor with --burn-in answers on {directory.name(0)}") from None
            await asyncio.sleep(RETRY)
    address = await _own_address(plan, rank, [directory.known[0][0]], None)
    asking = Asking(socket.gethostname(), rank, address)
    async with contextlib.aclosing(Bench(asking.name, address)) as bench:
        while (told := await _ask(directory, asking, patience)).findings is None:
            # A launcher gathers every host's output, and rank 0's says it all.
            if told.step and told.step.text and not plan.launch.job:
                show_progress(told.step.text)
            if told.step:
                asking = replace(asking, number=told.number, outcome=await bench.do(told.step))
    return told.findings


async def _ask(directory: Directory, asking: Asking, patience: float) -> Told:
    """A link that the burn-in has just filled may lose a request."""
    deadline = time.monotonic() + patience
    while True:
        try:
            return await directory.call(0, ROUTE, asking, Told, HOLD + MARGIN)
        except (Unreachable, Foreign):
            if time.monotonic() > deadline:
                raise RaybootdError(f"no doctor with --burn-in answers on {directory.name(0)}") from None
            await asyncio.sleep(RETRY)


async def _own_address(plan: Plan, rank: int | None, others: list[str], reached_at: str | None) -> str:
    if found := await identity.choose_address(plan, rank, others, reached_at):
        return found[0]
    raise RaybootdError("it has no address that routes to a peer; give --interface")
