"""The promises of docs/how-it-works.md, as assertions on what the simulated world really does."""

import math

from raybootd.core.units import shell_code
from raybootd.errors import UNAVAILABLE

# A head that has been reachable for this long has had the time to show every voter that it lives.
SHOWN_ALIVE_AFTER = 4.0
# Until then a new raylet has had no time to start a worker.
FIRST_WORK_AFTER = 0.3


class Violation(AssertionError):
    def __init__(self, promise, text):
        super().__init__(f"promise {promise}: {text}")
        self.promise = promise


class Invariants:
    def __init__(self, world):
        self.world = world
        self.commands = []
        # Hosts on which something has gone wrong; those whose Ray may be lost for it; and those whose Ray was hit.
        self.faulted, self.may_lose_work, self.ray_was_hit = set(), set(), set()
        # Until when the network may have kept voters from their head, or a voter has had no memory of it.
        self.disturbed_until = -math.inf
        self.stop_asked = False
        self.heads_by_epoch, self._told, self._deposed = {}, {}, {}

    def excuse_all(self):
        self.may_lose_work.update(self.world.hosts)

    # The election

    def leadership_changed(self, host, before, after):
        if after is None:
            self._deposed[host] = before["lead"]["epoch"]
            return
        epoch, last_epoch = after["lead"]["epoch"], max(self.heads_by_epoch, default=0)
        if self.heads_by_epoch.setdefault(epoch, host) is not host:
            raise Violation(
                1, f"{host.name} and {self.heads_by_epoch[epoch].name} are both head of epoch {epoch}"
            )
        if before is None and self.world.now > self.disturbed_until + SHOWN_ALIVE_AFTER:
            for other in self.world.heads():
                gcs = self.world.ray.gcs.get(other.rank)
                # One that was replaced while it was cut off has no majority to lose.
                is_current = other is self.heads_by_epoch.get(last_epoch)
                if other is not host and is_current and gcs and gcs.up and not gcs.frozen:
                    raise Violation(3, f"{host.name} replaces {other.name}, whose GCS answers")

    def voter_answered(self, host, reply):
        promised, stored = reply.record, host.vote and host.vote[1]
        if promised.epoch > (stored.epoch if stored else 0) or (
            promised.claim and not (stored and stored.claim)
        ):
            raise Violation(1, f"{host.name} answers with {promised}, but its disk has {stored}")

    def said(self, host, said):
        if "is head too" in said.message:
            self._yielded(host, self.world.hosts[int(said.message.partition(": node")[2].split()[0])])
        if said.kind == "verdict" and said.fault.node not in {host.name for host in self.faulted}:
            raise Violation(13, f"the verdict is {said.fault}, but nothing has happened there")
        if said.kind == "phase" and said.message == "ready" and not self.is_in_ray(host, or_was=True):
            raise Violation(7, f"{host.name} is ready, but Ray has never had it")
        if said.kind == "outcome" and self.world.shape.mode == "run":
            self.excuse_all()

    def _yielded(self, host, rival):
        theirs, epoch = rival.keeper and rival.keeper.memory.get("term"), self._deposed[host]
        claimed = any(command.keeper is host.keeper and command.status is None for command in self.commands)
        if theirs and theirs["lead"]["epoch"] < epoch and (claimed or self.world.shape.store):
            raise Violation(4, f"{host.name}, of epoch {epoch}, gives way to {rival.name}, of an earlier one")

    # Ray

    def gcs_started(self, gcs):
        for other in self.world.ray.gcs.values():
            if other is not gcs and other.up and gcs.folder and other.folder == gcs.folder:
                raise Violation(4, f"{gcs.host.name} and {other.host.name} both have {gcs.folder} open")

    def work_lost(self, raylet, why):
        # A run's only work is its command.
        works = self.world.shape.mode == "serve" or any(
            command.status is None and raylet in command.raylets for command in self.commands
        )
        # A former head may have told it to start, just before a new one made its node a spare.
        assignment = raylet.host.agent and raylet.host.agent.saved.assignment
        is_new = self.world.now < raylet.registered + FIRST_WORK_AFTER
        called_off = is_new and assignment and assignment.role == "spare"
        if works and not (called_off or raylet.joined_former_head) and raylet.host not in self.may_lose_work:
            raise Violation(14, f"{raylet.host.name} has lost its Ray with no cause: {why}")

    def is_in_ray(self, host, or_was=False):
        starter = host.keeper and host.keeper.processes.get("ray")
        if not (starter and starter.node_id):
            return False
        gcs = starter.reachable_gcs()
        return or_was or bool(starter.raylet_runs and gcs and starter.node_id in gcs.table)

    # The command

    def command_started(self, new):
        for other in self.commands:
            if other.run == new.run and other.attempt == new.attempt:
                raise Violation(5, f"attempt {new.attempt} runs twice")
            if other.run == new.run and other.status is None:
                raise Violation(5, f"attempts {other.attempt} and {new.attempt} run at once")
        if new.attempt > self.world.shape.retries or new.run in self._told:
            raise Violation(
                5, f"attempt {new.attempt} is past --retries, or comes after the outcome was told"
            )
        self.commands.append(new)

    def exited(self, host, outcome):
        if outcome is None:
            if host not in self.faulted:
                raise Violation(12, f"the keeper of {host.name} has had to give its agent up")
            return
        run = (host.keeper.memory.get("place") or {}).get("run")
        if self.world.shape.mode == "serve":
            if outcome.code == 0 and not self.stop_asked:
                raise Violation(6, f"{host.name} exits 0 unasked")
            return
        if outcome.code == UNAVAILABLE or (outcome.code > 128 and self.stop_asked):
            return
        last = next((command for command in reversed(self.commands) if command.run == run), None)
        if last is None or last.status is None or shell_code(last.status) != outcome.code:
            raise Violation(6, f"{host.name} exits {outcome.code}, which is not how the command ended")
        if outcome.code == 0 and not (last.finished or self.stop_asked):
            raise Violation(6, f"{host.name} exits 0, though the command was cut short")
        if self._told.setdefault(run, outcome.code) != outcome.code:
            raise Violation(6, f"the run has two outcomes, {self._told[run]} and {outcome.code}")
        if self.stop_asked:
            return
        named = outcome.fault and outcome.fault.process != "command" and outcome.fault.node
        if (
            last.failed_for
            and self.faulted == self.ray_was_hit == {last.failed_for}
            and named != last.failed_for.name
        ):
            raise Violation(
                13, f"the command failed because of {last.failed_for.name}, yet: {outcome.reason}"
            )
