"""Python stacks from many processes: merging those that are alike, finding the odd one, and putting them in words."""

from collections.abc import Iterable
from typing import Literal

from raybootd.core.hostlist import fold
from raybootd.core.protocol.messages import Message

# These keep a reply small at any size of cluster.
MOST_EXAMPLES = 4
MOST_GROUPS = 40
MOST_FRAMES = 30

ProcessKind = Literal["driver", "worker", "subprocess"]


class Frame(Message, frozen=True):
    function: str
    file: str
    line: int


class Stack(Message, frozen=True):
    """What a process is doing. It holds no value of any variable."""

    kind: ProcessKind
    state: Literal["busy", "idle", "stopped", "unreadable"]
    # Such as "all_reduce (train.py:88)"; or why the process cannot be read.
    where: str = ""
    # The worker's actor class or task.
    name: str = ""
    in_collective: bool = False
    # The innermost comes first.
    frames: tuple[Frame, ...] = ()


class Group(Message, frozen=True):
    """The processes that have one stack."""

    stack: Stack
    count: int
    # A few of them, each as its node and pid.
    examples: tuple[tuple[str, int], ...]
    # As a host list, such as gpu[01-06,08].
    nodes: str


class NodeStacks(Message, frozen=True):
    """One node's answer. When it is asked whether its processes have moved and they have, it sends no stacks."""

    groups: tuple[Group, ...] = ()
    moved: bool = False
    # Some process could not be read, or this is the first look in a while, so stillness is not proven.
    unsure: bool = False


class Stacks(Message, frozen=True):
    """The cluster's answer, with the smallest group first."""

    groups: tuple[Group, ...]
    # The group on one host that the others seem to wait for.
    odd: Group | None
    # The nodes that did not answer, as a host list for each reason.
    silent: dict[str, str]
    # How many more groups there are.
    left_out: int = 0


def merge(groups: Iterable[Group]) -> list[Group]:
    """Each of these must be from one node."""
    alike: dict[Stack, list[Group]] = {}
    for group in groups:
        alike.setdefault(group.stack, []).append(group)
    merged = (
        Group(
            stack,
            sum(group.count for group in members),
            tuple(example for group in members for example in group.examples)[:MOST_EXAMPLES],
            fold(dict.fromkeys(group.nodes for group in members), most=20),
        )
        for stack, members in alike.items()
    )
    return sorted(merged, key=lambda group: (group.count, group.stack.kind == "driver"))


def combine(answers: Iterable[NodeStacks], silent: dict[str, str]) -> Stacks:
    """`silent` has the reason for each node that did not answer."""
    groups = merge(group for answer in answers for group in answer.groups)
    odd = _odd(groups)
    shown = [group for group in groups if group.stack.state != "idle" or group is odd]
    # Both ends tell something: the few that differ, and what the many wait in.
    kept = shown if len(shown) <= MOST_GROUPS else shown[: MOST_GROUPS - 5] + shown[-5:]
    by_reason: dict[str, list[str]] = {}
    for node, reason in silent.items():
        by_reason.setdefault(reason, []).append(node)
    reasons = {reason: fold(nodes, most=20) for reason, nodes in by_reason.items()}
    return Stacks(tuple(kept), odd, reasons, len(shown) - len(kept))


def _odd(groups: list[Group]) -> Group | None:
    workers = [group for group in groups if group.stack.kind != "driver"]
    busy = [group for group in workers if group.stack.state == "busy"]
    waiting = {group.stack.name for group in busy if group.stack.in_collective}
    likeliest_first = (
        [group for group in groups if group.stack.state == "stopped"],
        [group for group in busy if group.stack.name in waiting and not group.stack.in_collective],
        # It has skipped the collective in which its peers wait.
        [group for group in workers if group.stack.name in waiting and group.stack.state == "idle"],
        # One that only waits for Ray's results directs the others, as a driver does.
        [group for group in busy if not group.stack.where.startswith(("ray.get ", "ray.wait "))] or busy,
    )
    for suspects in likeliest_first:
        on_one_host = [group for group in suspects if group.nodes == group.examples[0][0]]
        if len({group.nodes for group in on_one_host}) == 1:
            return on_one_host[0]
    return None


def describe(group: Group, with_nodes: bool = True) -> str:
    stack, (node, pid) = group.stack, group.examples[0]
    if group.count == 1:
        who = f"{'the' if stack.kind == 'driver' else '1'} {stack.kind} on {node}, pid {pid},"
    else:
        plural = "subprocesses" if stack.kind == "subprocess" else f"{stack.kind}s"
        who = f"{group.count} {plural}" + (f" on {group.nodes}" if with_nodes else "")
    match stack.state:
        case "idle":
            return f"{who} idle, outside the collective"
        case "unreadable":
            return f"{who} cannot be read: {stack.where}"
        case "stopped":
            return f"{who} stopped by a signal" + (f" in {stack.where}" if stack.where else "")
    return f"{who} in {stack.where}"


def summary(stacks: Stacks) -> str:
    """The largest group and the odd one, for one line."""
    others = [group for group in stacks.groups if group != stacks.odd]
    largest = sorted(others, key=lambda group: (group.stack.kind == "worker", group.count))[-1:]
    odd = [describe(stacks.odd)] if stacks.odd else []
    return "; ".join([*(describe(group, with_nodes=False) for group in largest), *odd])


def render(stacks: Stacks) -> list[str]:
    lines = []
    for group in stacks.groups:
        lines.append(describe(group))
        lines += (f"    {frame.function} ({frame.file}:{frame.line})" for frame in group.stack.frames)
    if stacks.left_out:
        lines.append(f"{stacks.left_out} more groups are left out; name some nodes to see theirs")
    lines += (f"{nodes}: {reason}" for reason, nodes in stacks.silent.items())
    return lines or ["no driver or worker is busy"]
