"""Whether a thread's progress would show in its local variables, which are all that py-spy can read."""

import ast
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from raybootd.core.protocol.stacks import Frame

Progress = Literal["shows", "hidden", "unknown"]


def progress(frames: Iterable[Frame]) -> Progress:
    """The innermost loop decides. Without one, Ray may be calling the same function again and again."""
    for frame in frames:
        if (module := _parsed(frame.file)) is None:
            return "hidden" if frame.function == "<module>" else "unknown"
        around = [node for node in ast.walk(module) if _holds(node, frame.line)]
        if loops := [node for node in around if isinstance(node, ast.For | ast.While)]:
            shared = {
                name for node in ast.walk(module) if isinstance(node, ast.Global) for name in node.names
            }
            stored = (
                node for node in ast.walk(loops[-1]) if isinstance(getattr(node, "ctx", None), ast.Store)
            )
            is_local = [
                isinstance(node, ast.Name) and node.id not in shared and frame.function != "<module>"
                for node in stored
            ]
            return "shows" if all(is_local) else "hidden"
    return "hidden"


def _holds(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)


@functools.lru_cache(maxsize=8)
def _parsed(file: str) -> ast.Module | None:
    try:
        return ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
