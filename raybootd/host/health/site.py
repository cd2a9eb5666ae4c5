"""A site's own check, from `--check NAME=CMD`."""

from collections.abc import Callable

from raybootd.core.protocol.findings import HealthFinding
from raybootd.core.units import show_exit
from raybootd.host import shell
from raybootd.host.health.subject import Subject

PERIOD = 10.0
LIMIT = 60.0


class Command:
    def __init__(self, name: str, line: str, subject: Subject) -> None:
        self._name, self._line, self._environ = name, line, dict(subject.environ)

    async def look(self) -> list[HealthFinding]:
        status, last_line = await shell.run(self._line, self._environ, spares_children=False)
        reason = last_line or f"it {show_exit(status)}"
        return [HealthFinding("fault", f"the check {self._name} failed: {reason}")] if status else []


def maker(name: str, line: str) -> Callable[[Subject], Command]:
    return lambda subject: Command(name, line, subject)
