"""TCP between hosts, as the agents see it: calls that are lost, late, repeated, held, refused or broken."""

from raybootd.core.cluster.orders import AskNode
from raybootd.core.node import AskHead
from raybootd.core.protocol.events import CallFailed, RequestOver
from raybootd.core.protocol.silence import Probe

AGENT_PORT = 1280
CONNECT_TIMEOUT = 0.9
RETRANSMISSION = 0.3
NO_ANSWER = CallFailed("it does not answer")
REFUSED = CallFailed("no agent listens", refused=True)


class Call:
    __slots__ = ("caller", "done", "message", "number", "open", "route", "server", "target")

    def __init__(self, caller, target, route, message, done):
        self.caller, self.target, self.route, self.message, self.done = caller, target, route, message, done
        # The caller still waits for it.
        self.open = True
        self.server = self.number = None


class Network:
    def __init__(self, world):
        self.world = world
        # Pairs of ranks (from, to): between which no packet passes, and between which no connection can be opened.
        self.cuts, self.firewalls = set(), set()
        self.loss = self.repeats = self.delay = 0.0

    def linked(self, one, other):
        if one is other:
            return True
        cuts = self.cuts
        return (
            one.up
            and other.up
            and not (cuts and ((one.rank, other.rank) in cuts or (other.rank, one.rank) in cuts))
        )

    def opens(self, source, target):
        if source is target:
            return True
        if (self.loss and self.world.dice.random() < self.loss) or (
            source.rank,
            target.rank,
        ) in self.firewalls:
            return False
        return self.linked(source, target)

    def latency(self):
        return 0.001 + self.world.dice.random() * self.delay if self.delay else 0.001

    def probe(self, source, target, port):
        if not port:
            return Probe.SILENT
        if source.out_of_descriptors:
            return Probe.NOT_SENT
        if not self.opens(source, target):
            return Probe.SILENT
        listens = target.agent is not None if port == AGENT_PORT else self.world.ray.listens(target, port)
        return Probe.ACCEPTS_BUT_NO_REPLY if listens else Probe.REFUSED

    def call(self, caller, target, route, message, done):
        call, world = Call(caller, target, route, message, done), self.world
        if target is caller.host:
            world.after(0.0001, self._arrive, call)
        elif caller.host.out_of_descriptors or not self.opens(caller.host, target):
            world.after(CONNECT_TIMEOUT, self._finish, call, NO_ANSWER)
        else:
            world.after(self.latency(), self._arrive, call)
            if self.repeats and route in ("vote", "join") and world.dice.random() < self.repeats:
                twin = Call(caller, target, route, message, done)
                twin.open = route == "vote"
                world.after(3 * self.latency(), self._arrive, twin)
        return call

    def cancel(self, call):
        """A request that is on its way still arrives."""
        call.open = False
        if call.server:
            self._hang_up(call)

    def _hang_up(self, call):
        if call.server.serving.pop(call.number, None):
            self.world.after(0.001, call.server.run, call.server.hung_up, call)

    def _arrive(self, call):
        server = call.target.agent
        if server is None:
            self._finish(call, REFUSED if call.target.up else NO_ANSWER)
            return
        call.server, call.number = server, next(server.numbers)
        server.serving[call.number] = call
        server.run(server.requested, call)
        if call.number in server.serving:
            if call.open and call.caller.alive:
                self.world.after(30.0, self._held_long_enough, call)
                if not self.linked(call.caller.host, call.target):
                    self.changed()
            else:
                self._hang_up(call)

    def _held_long_enough(self, call):
        if call.number in call.server.serving and call.route in ("join", "find"):
            call.server.post(RequestOver(call.number, caller_gone=False))

    def reply(self, call, reply):
        if isinstance(reply.answer, AskHead) and reply.answer.head:
            head = self.world.hosts[int(reply.answer.head.address[4:])]
            self.call(call.server, head, call.route, call.message, lambda answer: self._finish(call, answer))
        elif isinstance(reply.answer, AskNode):
            node = self.world.hosts[int(reply.answer.address[4:])]
            self.call(call.server, node, "recheck", call.message, lambda answer: self._finish(call, answer))
        else:
            self._send_back(call, CallFailed(reply.error) if reply.error else reply.answer, tries=6)

    def _send_back(self, call, answer, tries):
        if call.caller.host is call.target:
            self.world.after(0.0001, self._finish, call, answer)
        elif self.linked(call.caller.host, call.target) and not (
            self.loss and self.world.dice.random() < self.loss
        ):
            self.world.after(self.latency(), self._finish, call, answer)
        elif tries:
            self.world.after(RETRANSMISSION, self._send_back, call, answer, tries - 1)
        else:
            self._finish(call, NO_ANSWER)

    def _finish(self, call, result):
        if call.open:
            call.caller.run(self._deliver, call, result)

    @staticmethod
    def _deliver(call, result):
        if call.open:
            call.open = False
            call.done(result)

    def changed(self):
        """TCP's keepalive breaks a held call one to two seconds after the other host has gone silent."""
        self.world.after(1 + self.world.dice.random(), self._break_silent_calls)

    def _break_silent_calls(self):
        for host in self.world.hosts:
            for call in list(host.agent.serving.values()) if host.agent else ():
                if not (call.caller.alive and self.linked(call.caller.host, host)):
                    self._hang_up(call)
                    self._finish(call, NO_ANSWER)

    def agent_gone(self, agent):
        """Its kernel resets its connections, if the host is still there to do it."""
        for call in agent.serving.values():
            heard = agent.host.up and self.linked(call.caller.host, agent.host)
            self.world.after(0.001 if heard else 1 + self.world.dice.random(), self._finish, call, NO_ANSWER)
        agent.serving = {}
        if not agent.host.up:
            self.changed()
            return
        for call in agent.calls.values():
            self.cancel(call)
