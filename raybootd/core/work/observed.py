"""The jobs as one look at Ray has found them. `rayctl` fills these in, and the record of the work is made of them."""

from typing import Literal

from msgspec import Struct

JobState = Literal["pending", "running", "succeeded", "failed", "stopped", "ended"]
StepSource = Literal["pattern", "train", "tasks"]
FailureKind = Literal["exception", "crash", "oom", "node"]


class Holding(Struct, frozen=True, omit_defaults=True):
    """What one job has on one of Ray's nodes."""

    gpus: float = 0.0
    actors: int = 0
    tasks: int = 0
    bundles: int = 0
    # Those of the actors that outlive their driver, by name or else by class.
    detached: tuple[str, ...] = ()


class Failure(Struct, frozen=True, omit_defaults=True):
    """Why a task or actor of a job has failed."""

    # Such as "ValueError: the loss is NaN", or Ray's words for a worker that has died.
    text: str
    node_id: str
    # `exception`: its own code raised it. `crash`: its process died. `node`: its node or the way there was lost.
    kind: FailureKind
    # Wall time.
    time: float


class ObservedJob(Struct, frozen=True, omit_defaults=True):
    """One driver with all that it has started, or a submitted job that has no driver yet."""

    # The submission's id if it came through the Jobs API, and else Ray's id of the job. It never changes.
    id: str
    # `ended` is for a driver that was not submitted, whose exit code Ray does not know.
    state: JobState
    command: str = ""
    submitted: bool = False
    exit_code: int | None = None
    # Who started it, where that is known; and whether that was with `raybootd exec` or `env`.
    user: str = ""
    by_exec: bool = False
    # A Ray Client session, whose driver is a child of the head's client server.
    client: bool = False
    # The driver, and for a submitted job without one, its supervisor. The node's id is empty while there is none.
    node_id: str = ""
    address: str = ""
    pid: int = 0
    # The actor that runs a submitted job's command, on the same node.
    supervisor_pid: int = 0
    # Ray's ids of its drivers. A submitted job may have run several, or none.
    ray_ids: tuple[str, ...] = ()
    # Wall time.
    started: float = 0.0
    ended: float | None = None
    # By the id of the node. An ended job holds only its detached actors and placement groups.
    holds: dict[str, Holding] = {}
    # A number that rises with each step, the best source that the job has, and the wall time of the last step.
    # Each reader counts from 0, and misses some of a flood.
    steps: int = 0
    step_source: StepSource | None = None
    stepped: float | None = None
    # The wall time up to which its steps are known. On a busy cluster that may be minutes ago.
    known_until: float | None = None
    # The first failure since its last step, and the last of all.
    failure: Failure | None = None
    last_failure: Failure | None = None
    # Why a submitted job has failed: the exception that ends its log, or else Ray's words.
    error: str = ""
