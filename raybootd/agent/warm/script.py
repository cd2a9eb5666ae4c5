"""Which commands can have a twin, and what it may import: the installed libraries at the top of the script."""

import ast
import functools
import itertools
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from raybootd.agent.warm.recipes import Import

_OPTIONS = ("-u", "-B", "-O", "-OO", "-P")


def split(command: Sequence[str], env: Mapping[str, str]) -> int | None:
    """The place of SCRIPT in `python [OPTION...] SCRIPT [ARG...]`, if that is this very Python. It blocks."""
    program = shutil.which(command[0], path=env.get("PATH"))
    if not (
        program
        and Path(program).parent == Path(sys.executable).parent
        and Path(program).samefile(sys.executable)
    ):
        return None
    at = 1 + len(list(itertools.takewhile(_OPTIONS.__contains__, command[1:])))
    return at if at < len(command) and command[at].endswith(".py") and Path(command[at]).is_file() else None


@functools.lru_cache(1)
def leading_imports(script: str, version: object) -> tuple[Import, ...]:
    """Those before its first other statement, which nothing in the script can have influenced. It blocks."""
    try:
        statements = ast.parse(Path(script).read_bytes()).body
    except (SyntaxError, ValueError):
        return ()
    imports: list[Import] = []
    for statement in statements:
        match statement:
            case ast.Import(names):
                imports += [Import(alias.name) for alias in names]
            case ast.ImportFrom(str(module), names, 0):
                imports.append(Import(module, tuple(alias.name for alias in names)))
            case ast.Expr(ast.Constant()):
                pass
            case _:
                break
    return tuple(imports)
