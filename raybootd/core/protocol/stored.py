"""Parts of the saved record that effects and views carry. No field may change its type or its stored name."""

from typing import NamedTuple

from msgspec import Struct, field

from raybootd.core.protocol.messages import Leader
from raybootd.core.protocol.ray_names import Kind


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


class RestartOrder(Struct, frozen=True):
    id: str
    # The time as head in which it was given.
    first_epoch: int
    force: bool
    # The head's new agent has looked at the work, and goes ahead.
    confirmed: bool = False
    # The cluster has yet to come back from it.
    pending: bool = False


class Restarts(Struct, frozen=True):
    """How far this node is with starting Ray anew. Restarts are known by their ids."""

    order: RestartOrder | None = None
    # The last for which its agent was replaced.
    renewed: str = ""
    # The last that it has finished, or that came before it joined; None until it has joined.
    done: str | None = None


class Starting(NamedTuple):
    """A member that has been told to start Ray, and is not in Ray's table yet."""

    hostname: str
    address: str
    port: int
    rank: int
