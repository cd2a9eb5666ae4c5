"""The whole record that an agent inherits: the core's `Saved`, and what start-up found out or was given."""

import os
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from raybootd.config.plan import Plan
from raybootd.config.secret import Keys
from raybootd.config.settings import OPTIONS, Settings
from raybootd.core.effects import Say
from raybootd.core.messages import FORMAT
from raybootd.core.saved import Saved
from raybootd.errors import RaybootdError, UsageError
from raybootd.launchers import make_plan

_RELOADS = {key for key in Settings.__struct_fields__ if key not in OPTIONS or OPTIONS[key].reloads}


class KeeperLife(Struct, frozen=True):
    incarnation: str
    started: float


class Inheritance(Saved, kw_only=True):
    # From the command line, through the keeper.
    plan: Plan
    life: KeeperLife
    # The settings as they were written at the start, before `--local` changed them for each node.
    settings: Settings
    flags: dict[str, str | list[str]] = msgspec.field(default_factory=dict)
    terminal: bool = False
    # From the keeper: how the last agent ended. None if it was replaced on purpose.
    agent_fault: int | str | None = None
    # From an earlier agent's start-up.
    rank: int | None = None
    port: int = 0
    relay_ports: tuple[int, int] | None = None
    early_port: int = 0
    temp: str = ""
    keys: Keys | None = None
    # The last agent asked to be replaced because it had learned its rank. That is no reload.
    starts_over: bool = False


def read(memory: dict[str, Any]) -> Inheritance:
    if memory.get("format", FORMAT) > FORMAT:
        raise RaybootdError(f"the running node's state is in format {memory['format']}; upgrade raybootd")
    return msgspec.convert(memory, Inheritance)


def for_the_core(inherited: Inheritance) -> Saved:
    return Saved(**{name: getattr(inherited, name) for name in Saved.__struct_fields__})


def reloaded(inherited: Inheritance) -> tuple[Plan, Say]:
    """The plan from now on, and a line on what happened."""
    running = inherited.plan
    try:
        fresh = make_plan(running.mode, inherited.flags, os.environ)[0].settings
    except UsageError as error:
        return running, Say(f"reloaded the code, but kept the running settings: {error}", "warning")
    settings = replace(running.settings, **{key: getattr(fresh, key) for key in _RELOADS})
    first = inherited.settings
    stuck = [key for key in OPTIONS if key not in _RELOADS and getattr(fresh, key) != getattr(first, key)]
    text = "reloaded" + (f"; these take effect only at a restart: {', '.join(stuck)}" if stuck else "")
    return replace(running, settings=settings), Say(text, "warning" if stuck else "info")
