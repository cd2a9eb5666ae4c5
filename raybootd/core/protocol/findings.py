"""What a health check can find, and which findings the user has asked only to record."""

from typing import Literal

from msgspec import Struct

# `fault`: the host must go. `contained`: the hardware has failed a job, and is sound again.
# `program`: the job has done it to itself. `warning`: worth recording.
Severity = Literal["fault", "contained", "program", "warning"]


class HealthFinding(Struct, frozen=True, omit_defaults=True):
    severity: Severity
    text: str
    xid: int = 0
    # It tells of an event, and so is missing from the next look though nothing has been mended.
    once: bool = False
    # The check's name, which whoever runs the check fills in.
    check: str = ""
    # Of a `fault`: the work on this node is surely lost already, as after a fatal Xid or with a GPU that is gone.
    fatal: bool = False
    # The check could not look, or not at everything. So what it does not name may still be wrong.
    unknown: bool = False

    @property
    def kind(self) -> str:
        """No more than half of the nodes are taken out for findings of one kind."""
        return f"Xid {self.xid}" if self.xid else self.check

    def is_ignored(self, ignore: tuple[str, ...]) -> bool:
        return "all" in ignore or self.check.lower() in ignore or (bool(self.xid) and str(self.xid) in ignore)


class Quarantine(Struct, frozen=True, omit_defaults=True):
    """Why a node is, or may come to be, kept out of Ray."""

    kind: str
    reason: str
    fatal: bool = False
    # The wall times of this quarantine and of those in the day before it; and how often --repair has run in this one.
    times: tuple[float, ...] = ()
    repairs: int = 0
