"""Keeping a twin's libraries out of sight until the program imports them, and checking each at that moment.

So a program that sets a variable and then imports a library gets what it would get in a cold start.
"""

import contextlib
import copy
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from raybootd.warm.library import Library, is_standard


class Hidden:
    """A finder of modules. `complain` hears of each library that had to be used though something had changed."""

    def __init__(self, libraries: list[Library], complain: Callable[[Library, str], None] | None) -> None:
        self._libraries, self._complain = libraries, complain
        self._lock = threading.RLock()
        for library in reversed(libraries):
            for name in library.modules:
                sys.modules.pop(name, None)
            for parent, child, module in _children_of_visible(library):
                if vars(parent).get(child) is module:
                    del vars(parent)[child]
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """This alone reveals nothing, since programs also ask it whether a library is installed."""
        module = next((one.modules[name] for one in self._libraries if name in one.modules), None)
        if module is None:
            return None
        own = vars(module).get("__spec__") if hasattr(module, "__dict__") else None
        spec = copy.copy(own) if own and own.name == name else ModuleSpec(name, None)
        spec.loader = _Loader(self, own)
        return spec

    def reveal(self, name: str) -> ModuleType | None:
        """That module, with all that was imported before it. None if it must be imported anew."""
        with self._lock:
            while holder := next((one for one in self._libraries if name in one.modules), None):
                if is_standard(name):
                    for library in self._libraries[: self._libraries.index(holder) + 1]:
                        _show(library, [module for module in library.modules if is_standard(module)])
                else:
                    self._reveal_first()
            return sys.modules.get(name)

    def _reveal_first(self) -> None:
        library = self._libraries[0]
        if self._complain and (difference := library.difference_now()):
            if library.can_be_imported_again:
                # Those after it may hold on to its modules.
                self._libraries = [one for one in self._libraries if not one.can_be_imported_again]
                return
            self._complain(library, difference)
        self._libraries = self._libraries[1:]
        _show(library, list(library.modules))
        for name, value in library.written.items():
            set_variable(name, value)
        for fd, text in library.output.items():
            with contextlib.suppress(OSError):
                os.write(fd, text)


def set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _children_of_visible(library: Library) -> list[tuple[ModuleType, str, ModuleType]]:
    """An import also makes a module an attribute of its package."""
    parts = ((*name.rpartition("."), module) for name, module in library.modules.items())
    return [
        (sys.modules[parent], child, module)
        for parent, _, child, module in parts
        if hasattr(sys.modules.get(parent), "__dict__")
    ]


def _show(library: Library, names: list[str]) -> None:
    for parent, child, module in _children_of_visible(library):
        if f"{parent.__name__}.{child}" in names:
            vars(parent).setdefault(child, module)
    for name in names:
        sys.modules.setdefault(name, library.modules.pop(name))


class _Loader:
    def __init__(self, hidden: Hidden, own: ModuleSpec | None) -> None:
        self._hidden, self._own = hidden, own
        self._anew = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own and self._own.loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        if (module := self._hidden.reveal(spec.name)) is not None:
            return module
        self._own, self._anew = importlib.util.find_spec(spec.name), True
        if self._own is None:
            raise ModuleNotFoundError(f"No module named {spec.name!r}", name=spec.name)
        return importlib.util.module_from_spec(self._own)

    def exec_module(self, module: ModuleType) -> None:
        with contextlib.suppress(AttributeError):
            module.__spec__ = self._own
        if self._anew and self._own and self._own.loader:
            self._own.loader.exec_module(module)
