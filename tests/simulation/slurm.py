"""The Slurm job in which the cluster runs."""

from raybootd.core.protocol.allocation import Allocation
from raybootd.core.protocol.events import Requeued


class Slurm:
    def __init__(self, world):
        self.world, self.began = world, world.now
        self.state, self.limit, self.preempted, self.lost, self.obstacle = "running", None, False, (), ""
        # Whether the allocation before saw no progress, and whether this one has left such word.
        self.was_idle = self.idle = False
        self.drains, self.requeues = [], []

    def look(self, idle):
        self.idle |= idle
        elapsed = self.world.now - self.began
        return Allocation(
            state=self.state,
            left=self.limit - elapsed if self.limit and self.state in ("running", "unknown") else None,
            elapsed=elapsed,
            preempted=self.preempted,
            lost=self.lost,
            obstacle=self.obstacle,
            futile="it has made no progress" * (idle and self.was_idle),
        )

    def requeue(self, host, effect):
        if self.state == "cancelled" and not effect.preempted:
            return Requeued(cancelled=True)
        if self.state != "requeued":
            self.state = "requeued"
            self.requeues.append((host.rank, effect.avoid))
            self.requeued_after = self.world.now - self.began
        return Requeued()

    def signal(self, number):
        for host in self.world.hosts:
            if host.keeper and not host.keeper.stop_signal:
                host.keeper.stop_signal = number
                host.keeper.publish()
