"""One import that a twin has done ahead of time, and whether it would come out the same if it were done now."""

import contextlib
import mmap
import os
import random
import stat
import sys
from collections.abc import Collection, Iterable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from raybootd.warm import variables

_INSTALLATIONS = ("/site-packages/", "/dist-packages/")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_MOST_TURNS = 200
Stamp = tuple[int, ...] | None


def is_installed(path: str) -> bool:
    """All else is the user's code, and that includes what was installed with `pip install --editable`."""
    return path.startswith(_STANDARD_LIBRARY) or any(folder in f"{path}/" for folder in _INSTALLATIONS)


def is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def places(spec: ModuleSpec) -> list[str]:
    """A module's file, or the folders of a namespace package. One that is built in has none."""
    return [spec.origin] if spec.has_location and spec.origin else list(spec.submodule_search_locations or ())


def found_after(first: Any, name: str, path: Any, target: Any) -> ModuleSpec | None:
    """What the finders that come after `first` make of that module."""
    later = sys.meta_path[sys.meta_path.index(first) + 1 :]
    return next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)


def stamp(path: str) -> Stamp:
    """It changes whenever the file does. Of a folder, only its being there counts."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return () if stat.S_ISDIR(found.st_mode) else (found.st_ino, found.st_size, found.st_ctime_ns)


def surroundings() -> dict[str, str]:
    """The variables, and the working folder."""
    with contextlib.suppress(OSError):
        return {**os.environ, variables.FOLDER: os.readlink("/proc/self/cwd")}
    return dict(os.environ)


def was_seeded_since(state: Any) -> bool:
    """Draws from `random` only move its generator on, 624 words to a turn."""
    generator, words = random.Random(), random.getstate()[1][:624]
    generator.setstate(state)
    for _ in range(_MOST_TURNS):
        if generator.getstate()[1][:624] == words:
            return False
        generator.getrandbits(32 * 624)
    return True


class Library:
    def __init__(self, name: str) -> None:
        self.name = name
        self.env = surroundings()
        # All that the import has added to `sys.modules`.
        self.modules: dict[str, ModuleType] = {}
        # What it has read: variables, files, and where it found each top-level module that it looked for.
        self.read: set[str] = set()
        self.copied_variables = False
        # A library that goes through all variables looks for a prefix, such as TQDM_, that stands in its code.
        self.searched_with: set[str] = set()
        self.files: dict[str, Stamp] = {}
        self.found: dict[str, list[str]] = {}
        # The state of `random` before the import, if it has drawn from that.
        self.drew_from: Any = None
        # The shared objects that it has loaded.
        self.compiled: set[str] = set()
        # What it has done: the variables that it set or unset, and what it printed, by descriptor.
        self.written: dict[str, str | None] = {}
        self.output: dict[int, bytes] = {}
        self._not_in_compiled: set[str] = set()

    @property
    def can_be_imported_again(self) -> bool:
        """Compiled libraries, such as NumPy and torch, can be loaded only once in a process."""
        return not any(folder in path for path in self.compiled for folder in _INSTALLATIONS)

    def difference_now(self) -> str:
        """Why importing it at this moment might give another result. Empty if it would not."""
        taken = next((name for name in self.modules if name in sys.modules and not is_standard(name)), "")
        if taken and sys.modules[taken] is not self.modules[taken]:
            return f"the program has put its own {taken} into sys.modules"
        if self.drew_from and was_seeded_since(self.drew_from):
            return f"{self.name} draws from `random`, which the program has seeded"
        changed = variables.differing(self.env, surroundings())
        return self.reads_any(changed) or self.finds_other_modules(sys.path) or self.changed_file()

    def reads_any(self, names: Collection[str]) -> str:
        for name in sorted(names):
            listed = name != variables.FOLDER and (
                self.copied_variables or name.partition("_")[0].upper() in self.searched_with
            )
            if name in self.read or (
                not variables.OF_ONE_START.fullmatch(name) and (listed or self._compiled_code_knows(name))
            ):
                return f"{self.name} reads {variables.named(name)} as it is imported"
        return ""

    def _compiled_code_knows(self, name: str) -> bool:
        """Calls of `getenv` cannot be seen, but the name that they ask for stands in the library's file."""
        if (
            name == variables.FOLDER
            or name in self._not_in_compiled
            or variables.VISIBLE_GPUS.fullmatch(name)
        ):
            return False
        if any(_contains(path, os.fsencode(name) + b"\0") for path in self.compiled):
            return True
        self._not_in_compiled.add(name)
        return False

    def finds_other_modules(self, folders: Iterable[str]) -> str:
        path = list(folders)
        for name, before in self.found.items():
            spec = PathFinder.find_spec(name, path)
            if spec and spec.has_location and places(spec) != before:
                return f"{self.name} would now import {spec.origin}"
        return ""

    def changed_file(self) -> str:
        return next(
            (f"{path} has changed" for path, before in self.files.items() if stamp(path) != before), ""
        )


def _contains(path: str, words: bytes) -> bool:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return content.find(words) >= 0
    except OSError:
        return True  # what cannot be read is not known to be harmless
