"""The keys in force on this node, which a reload or another agent's reply may change."""

from collections.abc import Callable

from msgspec.structs import replace

from raybootd.config.secret import Keys


class Keyring:
    def __init__(self) -> None:
        self.keys = Keys()
        self.on_change: Callable[[], None] = lambda: None
        self._sealed: tuple[str, ...] | None = None

    def set(self, keys: Keys) -> None:
        if keys != self.keys:
            self.keys, self._sealed = keys, None
            self.on_change()

    @property
    def sealed(self) -> tuple[str, ...]:
        """For a caller that has only the new secret. Empty as a rule."""
        if self._sealed is None:
            self._sealed = self.keys.sealed()
        return self._sealed

    def adopt(self, sealed: tuple[str, ...]) -> None:
        self.set(self.keys.adopting(sealed))

    def forget_former(self) -> None:
        self.set(replace(self.keys, former_signing=""))
