"""A Slurm job's allocation: as one look at Slurm has found it, and what a node remembers of it."""

from typing import Literal

from msgspec import Struct

# `requeued`: Slurm, a person or another node has put the job back in the queue already.
AllocationState = Literal["running", "timed out", "cancelled", "requeued", "unknown"]


class Allocation(Struct, frozen=True, kw_only=True):
    """Times are seconds from the look."""

    state: AllocationState = "unknown"
    # None without a limit. A preemption with a grace time brings the end forward.
    left: float | None = None
    elapsed: float = 0.0
    queued: float | None = None
    preempted: bool = False
    # The ranks whose hosts Slurm has taken out of the job.
    lost: tuple[int, ...] = ()
    # Why raybootd cannot requeue this job.
    obstacle: str = ""
    # After a look that was told of no progress: why the job should get no further allocation for that.
    futile: str = ""


class Notice(Struct, frozen=True):
    """The allocation is about to end. Times are by the monotonic clock, except for `wall`."""

    cause: str
    given: float
    wall: float
    grace: float
    # Ray Train has been told by a drain, and its driver is not signalled until it has saved.
    drained: bool = False


class AllocationMemory(Struct):
    announced: bool = False
    notice: Notice | None = None
    # When this head first saw the command run, its last step in any attempt, and whether it has surely got on.
    began: float | None = None
    moved_at: float | None = None
    progressed: bool = False
