"""What kind of loop a thread is in, by its source. Counters alone cannot tell a wait that spins from a computation."""

import ast
import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from raybootd.core.protocol.stacks import Frame

_CLOCK = re.compile(r"time|monotonic|perf_counter|process_time|thread_time|now|\w+_ns")
_PAUSE = re.compile(r"sleep|sched_yield|wait")
# Calls that tell or ask something, and do no work.
_IDLE = re.compile(
    r"print|debug|info|warning|error|log|flush|len|int|float|str|bool|min|max|any|all|round|get|remote|locked|acquire"
    r"|exists|isfile|listdir|glob|poll|empty|full|qsize|get_nowait|(\w+_)?(ready|done|fence)|_?(is|has)_\w+|\w*Error"
)


class Loop(NamedTuple):
    # `counted`: it has an end of its own, as a `for` has, or a `while` that counts or watches the clock.
    # `open`: it goes on until something else happens, or for ever.
    kind: Literal["none", "counted", "open"] = "none"
    # It has nothing in it but pauses, questions, counting and logging.
    only_waits: bool = False
    pauses: bool = False
    # It calls nothing at all, or asks Ray for results, so that it has no life of its own.
    is_passive: bool = False


def around(frames: Iterable[Frame]) -> Loop:
    """The innermost loop of these frames, which have their whole paths."""
    for frame in frames:
        if loop := _at(frame.file, frame.line):
            return loop
    return Loop()


@functools.lru_cache(maxsize=1024)
def _at(file: str, line: int) -> Loop | None:
    found = None
    for node in ast.walk(_parsed(file)):  # the outer come first
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            if isinstance(node, ast.For | ast.AsyncFor | ast.While):
                found = node
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                found = None
    return _describe(found) if found else None


def _describe(loop: ast.For | ast.AsyncFor | ast.While) -> Loop:
    nodes = list(ast.walk(loop))
    called = _called(loop)
    names = [name.rpartition(".")[2] for name in called]
    pauses = any(map(_PAUSE.fullmatch, names))
    if not isinstance(loop, ast.While):
        return Loop("open" if "itertools.count" in _called(loop.iter) else "counted", pauses=pauses)
    changed = {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
    tested = {ast.unparse(node) for node in ast.walk(loop.test) if isinstance(node, ast.Name | ast.Attribute)}
    timed = any(_CLOCK.fullmatch(name.rpartition(".")[2]) for name in _called(loop.test))
    if timed or changed & tested:
        return Loop("counted", pauses=pauses)
    computes = any(
        isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Add | ast.Sub) for node in nodes
    )
    idle = all(_PAUSE.fullmatch(name) or _CLOCK.fullmatch(name) or _IDLE.fullmatch(name) for name in names)
    stores = any(isinstance(getattr(node, "ctx", None), ast.Store) for node in nodes)
    only_waits = idle and (pauses or not computes)
    return Loop("open", only_waits, pauses, only_waits and ("ray.wait" in called or not (called or stores)))


def _called(tree: ast.AST) -> list[str]:
    return [ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)]


@functools.lru_cache(maxsize=8)
def _parsed(file: str) -> ast.Module:
    try:
        return ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])
