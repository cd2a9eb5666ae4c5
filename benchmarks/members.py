"""Many members in one process: the agent's own membership code over real sockets, with no keeper and no Ray.

`python -m benchmarks.members FIRST_RANK COUNT STATE_FOLDER FLAG...` prints when a new head has let
all join, and when all have their place in its Ray.
"""

import asyncio
import gc
import os
import sys
import time
from pathlib import Path

import uvloop
from msgspec.structs import replace
from raybootd.agent.membership import Membership
from raybootd.agent.node import Life, Node
from raybootd.agent.pulse import Pulse

from raybootd.agent.directory import Directory
from raybootd.cli.parser import parse
from raybootd.config import secret
from raybootd.core.messages import Join
from raybootd.host import addresses, limits
from raybootd.launchers import make_plan
from raybootd.net.client import Client
from raybootd.net.signing import Signer


class NoKeeper:
    stop_signal = 0

    def __init__(self, folder: Path, rank: int) -> None:
        self.changed, self.folder = Pulse(), folder
        self._memory = {"life": Life(f"member-{rank}", time.monotonic()), "temp": str(folder)}

    def recall(self, key, kind, default):
        return self._memory.get(key, default)

    def remember(self, key, value) -> None:
        pass


class NoJournal:
    def record(self, *event, **more) -> None:
        pass

    say = record


class TakingTurns(Client):
    """One core plays thousands of hosts. With all their calls open at once, each would time out here."""

    turns = asyncio.Semaphore(100)

    async def call(self, host, port, path, message, *more):
        if message.seen if isinstance(message, Join) else message.hold:
            return await super().call(host, port, path, message, *more)
        async with self.turns:
            return await super().call(host, port, path, message, *more)


async def announce(word: str, nodes: list[Node], reached) -> None:
    while not all(node.in_touch and reached(node.place) for node in nodes):
        await asyncio.sleep(0.05)
    print(word, time.time(), flush=True)


async def main(first: int, count: int, folder: Path, flags: list[str]) -> None:
    limits.raise_open_files()
    # A real member has a heap to itself, and does not take the head's core.
    gc.set_threshold(1_000_000)
    os.nice(15)
    plan = make_plan("serve", parse(["serve", *flags])[1].flags, os.environ)[0]
    keys, address, nodes = (
        secret.Keys.derive(os.environ[secret.VARIABLE], plan.cluster),
        addresses.outward()[0],
        [],
    )
    # Probes of a member that holds no poll need a port that accepts.
    server = await asyncio.get_running_loop().create_server(asyncio.Protocol, address, 0, backlog=4096)
    for rank in range(first, first + count):
        node = Node(replace(plan, settings=replace(plan.settings, rank=rank)), NoKeeper(folder, rank))
        node.hostname, node.address, node.journal = f"member{rank:05}", address, NoJournal()
        node.port = server.sockets[0].getsockname()[1]
        nodes.append(node)
    print("prepared", flush=True)
    await asyncio.to_thread(sys.stdin.readline)
    async with asyncio.TaskGroup() as tasks:
        for node in nodes:
            directory = Directory(plan, TakingTurns(Signer(keys.signing, plan.cluster)), "serve")
            tasks.create_task(Membership(node, directory, None).run())
        epoch = 0
        while True:
            await announce("JOINED", nodes, lambda place: place.lead.epoch > epoch)
            await announce("PLACED", nodes, lambda place: place.session)
            epoch = nodes[0].place.lead.epoch


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:]))
