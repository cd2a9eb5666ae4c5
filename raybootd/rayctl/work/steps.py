"""One job's steps, from the best source that it has."""

from raybootd.core.protocol.jobs import StepSource


class Steps:
    def __init__(self) -> None:
        # A report of Ray Train's is heard once from each worker, so it comes in fractions.
        self._count = 0.0
        self.source: StepSource | None = None
        # Wall time.
        self.last: float | None = None

    @property
    def count(self) -> int:
        return int(self._count + 1e-6)

    def takes(self, source: StepSource, trains: bool) -> bool:
        """A pattern that has matched counts alone for good, and Ray Train's reports for as long as the job `trains`."""
        outranked = self.source == "pattern" or (self.source == "train" and trains and source == "tasks")
        return source == "pattern" or not outranked

    def add(self, source: StepSource, count: float, last: float, trains: bool = False) -> None:
        if self.takes(source, trains):
            self._count += count
            self.source, self.last = source, max(last, self.last or 0.0)
