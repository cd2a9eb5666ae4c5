"""Reading a launcher's variables, with errors that name them."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from raybootd.config import service_links, values
from raybootd.config.settings import Settings
from raybootd.core import hostlist
from raybootd.core.hostlist import Peer
from raybootd.errors import UsageError

T = TypeVar("T")


class Variables:
    """Where a method takes several names, the first that is set counts."""

    def __init__(self, launcher: str, environ: Mapping[str, str], settings: Settings) -> None:
        self.settings = settings
        self._launcher = launcher
        self._environ = environ
        self._read: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return bool(self._environ.get(name, "").strip()) and not service_links.breaks_a_program(
            name, self._environ
        )

    def error(self, problem: str) -> UsageError:
        read = ", ".join(f"{name}={text[:60]!r}" for name, text in self._read.items())
        return UsageError(f"{self._launcher}: {problem}" + (f" ({read})" if read else ""))

    def text(self, *names: str, default: str | None = None) -> str:
        for name in names:
            if name in self:
                self._read[name] = self._environ[name].strip()
                return self._read[name]
        if default is None:
            raise self.error(f"{' or '.join(names)} is not set")
        return default

    def parsed(self, parse: Callable[[str], T], *names: str, default: str | None = None) -> T:
        text = self.text(*names, default=default)
        try:
            return parse(text)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self.error(f"cannot read {' or '.join(names)}: {error}") from None

    def number(self, *names: str, default: str | None = None) -> int:
        return self.parsed(values.whole(0, 2**40), *names, default=default)

    def maybe_number(self, name: str) -> int | None:
        return self.number(name) if name in self else None

    def hosts(self, *names: str) -> tuple[Peer, ...]:
        return self.parsed(lambda text: tuple(hostlist.expand(text)), *names)

    def json(self, name: str, pick: Callable[[Any], T]) -> T:
        return self.parsed(lambda text: pick(json.loads(text)), name)

    def file_words(self, name: str) -> list[str]:
        return self.parsed(lambda path: values.read_file(Path(path)).split(), name)
