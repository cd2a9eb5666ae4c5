"""The routes that read this node's stacks, and the head's calls to them on every node."""

import contextlib
import datetime
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from raybootd.agent.context import Context, Handlers
from raybootd.core.cluster.orders import AskNodes
from raybootd.core.processes.supervisor import COMMAND
from raybootd.core.protocol.effects import Endpoint, LookForMovement, SaveStacks
from raybootd.core.protocol.events import MovementSought
from raybootd.core.protocol.messages import Order
from raybootd.core.protocol.stacks import NodeStacks, Stacks, combine
from raybootd.errors import RaybootdError
from raybootd.host.threads import Lane

if TYPE_CHECKING:
    from raybootd.host.stacks.processes import JobProcess
    from raybootd.host.stacks.watch import Watch

# Above the lane's own limit on a read, so that a node can still say that it has run out of time.
CALL_LIMIT = 14.0
LOG = "stacks.log"


class StackReader:
    """What reads stacks is imported at the first call, so that an idle node does not pay for it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # /proc can block on a process that hangs in the kernel.
        self._lane = Lane()
        self._watch: Watch | None = None
        self.handlers: Handlers = {LookForMovement: self._look_for_movement, SaveStacks: self._save}

    # On every node

    async def own_stacks(self, order: Order) -> NodeStacks:
        """A driver that a user has started is shown here, but its movement is not the command's."""
        from raybootd.host.stacks import processes, watch

        logs = self._context.folders.ray_temp("ray") / "session_latest" / "logs"
        return await self._read(
            lambda name, found: watch.stacks(name, found + processes.other_drivers(os.getppid(), logs))
        )

    async def own_movement(self, order: Order) -> NodeStacks:
        from raybootd.host.stacks import watch

        self._watch = self._watch or watch.Watch()
        return await self._read(self._watch.look)

    async def _read(self, read: Callable[[str, "list[JobProcess]"], NodeStacks]) -> NodeStacks:
        from raybootd.host.stacks.processes import find

        name = self._context.snapshot.name
        children = {name: child.pid for name, child in self._context.keeper.children.items()}
        try:
            return await self._lane.run(lambda: read(name, find(os.getppid(), children, "ray", COMMAND)))
        except TimeoutError:
            raise RaybootdError("its processes cannot be read in time") from None

    # On the head

    async def gather(self, nodes: AskNodes) -> Stacks:
        answers, silent = await self._ask("/v1/own-stacks", nodes.agents)
        return combine(answers.values(), silent | nodes.silent)

    async def _look_for_movement(self, effect: LookForMovement) -> MovementSought:
        answers, silent = await self._ask("/v1/movement", effect.agents)
        return MovementSought(effect, answers, silent, str(self._context.folders.logs / LOG))

    async def _ask(
        self, path: str, agents: Mapping[str, Endpoint]
    ) -> tuple[dict[str, NodeStacks], dict[str, str]]:
        return await self._context.directory.call_each(agents, path, NodeStacks, CALL_LIMIT)

    async def _save(self, effect: SaveStacks) -> None:
        def append() -> None:
            with (self._context.folders.logs / LOG).open("a", errors="replace") as file:
                now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
                print(now, *effect.lines, "", sep="\n", file=file)

        # The journal has the most of it too.
        with contextlib.suppress(OSError):
            await self._context.disk.run(append)
