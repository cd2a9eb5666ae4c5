"""What the next agent inherits. The keeper holds it, a field at a time, for as long as the node lives.

An agent of any release may read what one of any other wrote. So fields may be added, with a default,
and none may change its type or its stored name.
"""

from typing import NamedTuple

from msgspec import Struct, field

from raybootd.core.incidents.verdict import Verdict
from raybootd.core.processes.backoff import Backoff
from raybootd.core.protocol.findings import Quarantine
from raybootd.core.protocol.messages import FORMAT, Assignment, Fault, Leader, Outcome, VoterRecord
from raybootd.core.protocol.ray_names import Kind
from raybootd.core.work.attempts import Run


class RayLaunch(Struct):
    """One `ray start`, from the decision to start it until nothing of it is left."""

    # What it was started for. When something else is wanted, it is stopped.
    key: str
    kind: Kind
    session: str
    # Empty until `ray start` has its arguments.
    ports: dict[str, int]
    port_claims: list[str] = field(name="claims")
    # The kernel's count when it started.
    oom_kills: int
    exits_seen: int = 0
    draining: bool = False
    # The raylet has drained and gone.
    drained: bool = False
    # GCS has opened the store, and this head has not been superseded.
    opened: bool = False
    # Set once the raylet is in Ray's table.
    node_id: str = ""
    # The dashboard and its agent have started, or failed to.
    serves: bool = False
    stopping: bool = False


class Leadership(Struct, frozen=True):
    """One unbroken time as head, which may span epochs."""

    lead: Leader
    first_epoch: int
    # The rank of the head before, if its host went silent.
    silent_rank: int | None = None
    # The lease of the head before began no later than this.
    former_lease_began_by: float | None = None


class Starting(NamedTuple):
    """A member that has been told to start Ray, and is not in Ray's table yet."""

    hostname: str
    address: str
    port: int
    rank: int


class HeadMemory(Struct):
    """What the head's next agent needs. The roster is not in it: the members and Ray's table give that back."""

    first_epoch: int
    verdict: Verdict
    # The version of the Ray that runs, which an upgrade on disk does not change.
    ray: str
    formed: bool = False
    stop_signal: int = 0
    run: Run | None = None
    outcome: Outcome | None = None
    members: int = 0
    command_ran_out_of_memory: bool = False
    # For each host, the attempts that it was the first to fail.
    strikes: dict[str, int] = {}
    # Submitted jobs that were still running when the command ended.
    awaited_jobs: list[str] = []
    # Seconds after the stop signal at which the launcher kills a node.
    killed_after: float | None = None
    # The history last said that the cluster is working.
    working: bool = False
    # Kept only while there are spares, which would otherwise get these seats.
    starting: list[Starting] = []


class Saved(Struct, kw_only=True):
    format: int = FORMAT
    address: str = ""
    assignment: Assignment | None = field(default=None, name="place")
    # Which of "all", "head" and "worker" have had their set-up.
    set_up: list[str] = []
    # Why this node will run no Ray again.
    failure: str = ""
    # With a failure: the node exits with this, and does not stay to learn the outcome.
    exit_after_failure: Outcome | None = field(default=None, name="last_word")
    # `raybootd stop` came while there was no head.
    stop_ordered: bool = False
    outcome: Outcome | None = None
    # A hardware fault on which the head has yet to decide; and the one for which this node is out.
    suspicion: Quarantine | None = None
    quarantine: Quarantine | None = None
    # This node's NVLink domain and its switch; None until they have been looked up.
    topology: tuple[str, str] | None = None
    # Faults that the head has not heard of yet, with when each was noticed.
    unreported: list[tuple[Fault, float]] = []
    # Counts, under `node|PROCESS|CAUSE` where all of Ray restarted, and `part|PROCESS|CAUSE` otherwise.
    restarts: dict[str, int] = {}
    # Seconds spent in each phase of the first bring-up.
    bring_up: dict[str, float] = {}
    # A copy of the vote file, for when a temp cleaner has taken that.
    vote: VoterRecord | None = None
    # The voters under which the last agent ran.
    voters: tuple[str, ...] = ()
    leadership: Leadership | None = field(default=None, name="term")
    head: HeadMemory | None = None
    # The node's own Ray, and the bare head that runs beside it where there is a store.
    ray: RayLaunch | None = None
    head_ray: RayLaunch | None = field(default=None, name="ray-head")
    ray_backoff: Backoff = field(default_factory=Backoff, name="ray backoff")
    head_ray_backoff: Backoff = field(default_factory=Backoff, name="ray-head backoff")
