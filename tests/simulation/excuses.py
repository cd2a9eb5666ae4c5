"""What a promise is not held to, where, and for how long."""

from collections.abc import Callable
from dataclasses import dataclass

# For news of a cause to reach whoever acts on it.
AFTERMATH = 2.0


@dataclass(slots=True)
class Excuse:
    """One promise, on one host, while its cause lasts and for a moment after."""

    promise: int
    host: object
    why: str
    began: float
    until: float
    lasts: Callable[[], object] | None
    aftermath: float
    # Under promise 13, the parts of the host that a verdict may name.
    parts: tuple[str, ...]


class Excuses:
    def __init__(self, world):
        self._world = world
        self.standing, self._ended = [], []

    def grant(self, promise, hosts, why, lasts=None, aftermath=AFTERMATH, parts=()):
        """It ends `aftermath` seconds after `lasts()` was last true, and never comes back."""
        now = self._world.now
        granted = [
            Excuse(promise, host, why, now, now + aftermath, lasts, aftermath, parts) for host in hosts
        ]
        self.standing += granted
        return granted

    def withdraw(self, excuses):
        for excuse in excuses:
            excuse.until, excuse.lasts = min(excuse.until, self._world.now), None

    def review(self):
        now, standing = self._world.now, []
        for excuse in self.standing:
            if excuse.lasts and excuse.lasts():
                excuse.until = now + excuse.aftermath
            (standing if now < excuse.until else self._ended).append(excuse)
        self.standing = standing

    def cover(self, promise, host):
        now = self._world.now
        return any(one.host is host and one.promise == promise and now < one.until for one in self.standing)

    def between(self, promise, began, ended):
        """Those that stood at some moment of that time."""
        return [
            one
            for one in self.standing + self._ended
            if one.promise == promise and one.began <= ended and began <= one.until
        ]
