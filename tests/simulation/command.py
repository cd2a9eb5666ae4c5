"""The command of a `run`."""

from signal import SIGKILL


class Command:
    def __init__(self, keeper, spawn):
        self.keeper, self.world = keeper, keeper.world
        self.run, self.attempt = keeper.memory["head"]["run"]["id"], int(spawn.env["RAYBOOTD_ATTEMPT"])
        self.status = None
        # It has done all of its work; or it has failed because that host's raylet went.
        self.finished, self.failed_for = False, None
        self.began = self.world.now
        # It has had a signal, and an operator had asked for that.
        self.signalled = self.asked_to_stop = False
        self.raylets = self.world.ray.raylets_of(keeper.host)
        self.world.tell(keeper.host.name, f"COMMAND attempt {self.attempt} of {self.run} starts")
        self.world.invariants.command_started(self)
        self.world.after(self.world.shape.command_seconds, self._finish)

    def _finish(self):
        if self.status is None:
            self.finished = True
            self._exit(self.world.shape.command_code)

    def raylet_gone(self, raylet):
        if raylet in self.raylets and self.world.shape.command_is_fragile:
            self.world.after(0.05 + self.world.dice.random(), self._fail, raylet.host)

    def _fail(self, host):
        if self.status is None:
            self.failed_for = host
            self._exit(1)

    def write_off(self):
        self.signalled = True

    def signal(self, number):
        if self.status is None and not self.signalled:
            self.signalled = True
            self.world.invariants.command_signalled(self)
        reaction = self.world.shape.command_on_term
        if number == SIGKILL:
            self._exit(-number)
        elif reaction != "ignore":
            self.world.after(0.3, self._exit, 0 if reaction == "exit 0" else -number)

    def _exit(self, status):
        if self.status is None:
            self.kill("it ends", status)
            self.keeper.child_ended("command", status)

    def kill(self, why, status=-SIGKILL):
        if self.status is None:
            self.status = status
            self.world.tell(
                self.keeper.host.name, f"COMMAND attempt {self.attempt} is over ({status}): {why}"
            )
