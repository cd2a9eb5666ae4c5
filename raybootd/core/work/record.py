"""The head's one record of the work: the jobs, what they hold, and when they last moved.

All of it comes from GCS, so it is whole again with the first look after a reload or a failover.
"""

from raybootd.core.protocol.asks import LookAtWork
from raybootd.core.protocol.effects import Depth, ReadWork
from raybootd.core.protocol.events import WorkRead
from raybootd.core.protocol.jobs import Job, ObservedJob
from raybootd.core.protocol.messages import Session
from raybootd.core.protocol.views import WorkView
from raybootd.core.turn import Turn

PERIOD = 2.0
RETRY = 0.5
# Looks fail while GCS restarts. After this long, what the record holds no longer counts as known.
KNOWN_FOR = 10.0
_SOURCES = (None, "tasks", "train", "pattern")


class Record:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._session: Session | None = None
        self._jobs: dict[str, Job] = {}
        # By Ray's id, the name of each node that lives, has just had a fault, or was used by a job.
        self._names: dict[str, str] = {}
        self._reading: ReadWork | None = None
        self._wanted: Depth | None = None
        self._read_at = 0.0
        # When the last look that worked was begun: of any depth, at least `fresh`, and `thorough`.
        self._looked = self._fresh = self._thorough = -1.0
        self._failing_since: float | None = None
        self._error = ""
        self._fed: float | None = None
        self._fed_at: float | None = None
        self._view = WorkView()

    def view(self) -> WorkView:
        return self._view

    def look(self, ask: LookAtWork) -> bool:
        """The view says when a look of that depth has been made that began no earlier than `since`."""
        made, reading = self._thorough if ask.depth == "thorough" else self._fresh, self._reading
        under_way = reading and reading.at >= ask.since and reading.depth in (ask.depth, "thorough")
        if made >= ask.since or under_way or self._wanted in (ask.depth, "thorough"):
            return False
        self._wanted = ask.depth
        self.decide()
        return False

    def decide(self) -> None:
        turn, session = self._turn, self._turn.seen.ray.session
        if session != self._session:
            if not turn.config.store:
                self._jobs, self._names = {}, {}
            self._session, self._reading, self._read_at, self._looked = session, None, 0.0, -1.0
            self._failing_since = None
            self._show()
        hurried = self._wanted and self._failing_since is None
        if session and not self._reading and (hurried or turn.waited_until(self._read_at)):
            self._reading, self._wanted = ReadWork(session, self._wanted or "usual", turn.now), None
            turn.do(self._reading)

    def read(self, read: WorkRead) -> bool:
        """False if nothing has changed."""
        if read.asked is not self._reading:
            return False
        turn, asked, before, self._reading = self._turn, read.asked, self._view, None
        self._error, self._read_at = read.error, turn.now + (RETRY if read.error else PERIOD)
        turn.wake_at(self._read_at)
        if read.error:
            self._failing_since = self._failing_since or turn.now
        else:
            living = {node.node_id: name for name, node in turn.seen.cluster.in_ray.items()}
            self._names |= living
            self._jobs = {job.id: self._entry(job) for job in read.jobs}
            wanted = {name for job in self._jobs.values() for name in job.has_used}
            wanted |= {one.fault.node for one in turn.seen.blame.recent}
            self._names = {id: name for id, name in self._names.items() if name in wanted} | living
            if read.fed != self._fed:
                self._fed, self._fed_at = read.fed, read.fed and self._by_own_clock(read.fed)
            self._looked, self._failing_since = asked.at, None
            self._fresh = self._fresh if asked.depth == "usual" else asked.at
            self._thorough = asked.at if asked.depth == "thorough" else self._thorough
        self._show()
        return self._view != before or self._wanted is not None or asked.depth != "usual"

    def _entry(self, seen: ObservedJob) -> Job:
        before = self._jobs.get(seen.id) or Job(
            seen, "", {}, frozenset(), unseen=(self._by_own_clock(seen.started), self._turn.now)
        )
        driver = self._names.get(seen.node_id, "")
        holds = {self._names[id]: holding for id, holding in seen.holds.items() if id in self._names}
        failed_on = [self._names.get(one.node_id) for one in (seen.failure, seen.last_failure) if one]
        has_used = before.has_used.union(holds, filter(None, (driver, *failed_on)))
        moved_at, source = before.moved_at, before.source
        has_stepped = seen.stepped != before.seen.stepped or moved_at is None
        if seen.stepped and has_stepped and _SOURCES.index(seen.step_source) >= _SOURCES.index(source):
            moved_at, source = self._by_own_clock(seen.stepped, since=moved_at), seen.step_source
        return Job(seen, driver, holds, has_used, moved_at, source, before.unseen)

    def _by_own_clock(self, wall: float, since: float | None = None) -> float:
        """Another host's clock has given that time. However wrong it is, the step lies between the last and now."""
        turn = self._turn
        return max(turn.now - max(0.0, turn.wall - wall), since + 1e-3 if since else -1e9)

    def _show(self) -> None:
        failing = self._failing_since is not None and self._turn.now >= self._failing_since + KNOWN_FOR
        self._view = WorkView(
            jobs=tuple(self._jobs.values()),
            known=self._session is not None and self._looked >= 0 and not failing,
            error=self._error * failing,
            fresh_at=self._fresh,
            thorough_at=self._thorough,
            names=self._names,
            output_moved_at=self._fed_at,
        )
