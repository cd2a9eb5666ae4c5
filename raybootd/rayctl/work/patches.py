"""Wrapping one of Ray's functions once its module is imported, in a process that may never import Ray."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# In a virtual environment, Python runs each line of a .pth file twice.
_asked: set[tuple[str, str]] = set()


def on_import(name: str, wrap: Callable[[Any], Any], without: str) -> None:
    """`name` reads `module:attribute`. If Ray lacks that, the process says what holds `without` it."""
    if (name, without) in _asked:
        return
    _asked.add((name, without))
    module, _, path = name.partition(":")
    *owners, attribute = path.split(".")

    def patch(owner: Any) -> None:
        for step in owners:
            owner = getattr(owner, step, None)
        if owner is not None and hasattr(owner, attribute):
            setattr(owner, attribute, wrap(getattr(owner, attribute)))
        else:
            print(f"raybootd: this Ray has no {module}.{path}, so {without}", file=sys.stderr)

    if module in sys.modules:
        patch(sys.modules[module])
    else:
        sys.meta_path.insert(0, _Finder(module, patch))


class _Finder:
    def __init__(self, module: str, patch: Callable[[ModuleType], None]) -> None:
        self._module, self._patch = module, patch

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._module:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._patch(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
