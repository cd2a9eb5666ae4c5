"""Keeping submitted jobs off a bare head, whose raylet ends in a handover. This runs in its dashboard agent."""

import asyncio
import functools
import pkgutil
from collections.abc import Awaitable, Callable
from typing import Any

import ray

from raybootd.core.protocol.ray_names import BARE_LABEL
from raybootd.rayctl.work import names, patches

Place = Callable[..., Awaitable[dict[str, str]]]


def install(bare_head: str) -> None:
    """`bare_head` is its node's id."""

    def beside_the_head(original: Place) -> Place:
        @functools.wraps(original)
        async def place(*arguments: Any, **options: Any) -> dict[str, str]:
            selector = await original(*arguments, **options)
            if selector.pop(names.NODE_ID_LABEL, None) and (
                worker := await asyncio.to_thread(_worker_beside, bare_head)
            ):
                selector[names.NODE_ID_LABEL] = worker
            return selector | {BARE_LABEL: "!true"}

        return place

    patches.on_import(names.PLACE_SUPERVISOR, beside_the_head, "a handover ends the submitted jobs")


def _worker_beside(bare_head: str) -> str | None:
    """Users expect a job on the head's host. If that takes no work, Ray chooses another."""
    hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    unfit = {bare_head, *pkgutil.resolve_name(names.DRAINING_NODES)()}
    return next((id for id, host in hosts.items() if host == hosts.get(bare_head) and id not in unfit), None)
