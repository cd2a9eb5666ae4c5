"""The routes behind `raybootd events`: each node reads its own journals, and the head gathers them."""

import asyncio

from raybootd.agent.context import Context
from raybootd.core.head.orders import AskNodes
from raybootd.core.messages import Order
from raybootd.errors import RaybootdError
from raybootd.host import history

CALL_LIMIT = 12.0


async def own(context: Context, order: Order) -> history.Gathered:
    await context.journal.flush()
    try:
        return history.Gathered(await context.disk.run(history.of_node, context.folders.state))
    except OSError as error:
        raise RaybootdError(f"cannot read its journal: {error.strerror}") from None


async def gather(context: Context, nodes: AskNodes) -> history.Gathered:
    async def ask(agent: tuple[str, int]) -> history.Gathered | None:
        try:
            return await context.directory.client.call(
                *agent, "/v1/own-events", Order(), history.Gathered, CALL_LIMIT
            )
        except RaybootdError:
            return None

    answers = dict(zip(nodes.agents, await asyncio.gather(*map(ask, nodes.agents.values())), strict=True))
    entries = [entry for answer in answers.values() if answer for entry in answer.entries]
    silent = [*nodes.silent, *(name for name, answer in answers.items() if answer is None)]
    return history.Gathered(await asyncio.to_thread(history.merge, entries), silent)
