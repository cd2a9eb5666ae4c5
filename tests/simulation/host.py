"""A host with its disk, and a stand-in for the keeper that follows the real one's rules."""

import signal

from msgspec.structs import replace

from raybootd import __version__
from raybootd.core.protocol.events import Child, ChildrenChanged
from raybootd.core.work.attempts import LEASE_GRACE
from raybootd.keeper.keeper import FROZEN_AFTER, FROZEN_UNDER_LEASE, STOP_MARGIN
from tests.simulation.agent import Agent
from tests.simulation.command import Command
from tests.simulation.ray import Starter

AGENT_START = 0.4
# As the systemd unit has it.
SERVICE_RESTART = 5.0


class Host:
    def __init__(self, world, rank):
        self.world, self.rank, self.name = world, rank, f"node{rank}"
        self.up = False
        self.keeper = self.agent = None
        self.lives = 0
        # The vote file, as (incarnation, record); and "well", "failing" or "stalled".
        self.vote, self.disk = None, "well"
        self.stalled_writes = []
        self.out_of_descriptors = False
        self.ray_never_starts = False
        # What its health check finds, and the quarantine file.
        self.findings, self.quarantine, self.quarantined_at = (), None, ()
        self.topology = "", ""
        self.rdma_ports = ""
        # The outcome with which each of its lives has ended.
        self.exits = []
        self.libraries = {"ray": "2.61.0", "numpy": "2.1.0"}
        # None until the secret has been changed.
        self.has_old_token = None
        self.store_problem = ""
        # The ranks of the hosts that its config file lists, once that differs from the cluster's first.
        self.peers = ()
        # By their incarnations, the heads that its vote file has named, each with its last epoch there.
        self.followed = {}
        self.was_found_faulty = False
        self._configs = {}

    @property
    def is_head(self):
        return bool(self.keeper and self.keeper.memory.get("term"))

    def holds(self, term):
        return self.is_head and self.keeper.memory["term"]["first_epoch"] == term["first_epoch"]

    @property
    def agent_runs(self):
        return self.agent is not None and self.agent.backlog is None

    @property
    def can_act(self):
        return self.agent_runs and not self.out_of_descriptors

    @property
    def is_in_touch(self):
        return self.agent_runs and self.agent.loop.snapshot.in_touch

    @property
    def is_ready(self):
        snapshot = self.agent_runs and self.agent.loop.snapshot
        return bool(
            snapshot and not (snapshot.not_ready or snapshot.assignment.drain or snapshot.assignment.retire)
        )

    def voters(self):
        ranks = self.peers or range(len(self.world.hosts))
        return [self.world.hosts[rank] for rank in ranks[: self.config().voters]]

    def config(self):
        if self.peers not in self._configs:
            self._configs[self.peers] = self._read_config()
        return self._configs[self.peers]

    def _read_config(self):
        config = replace(self.world.config, profile={"version": __version__})
        if config.mode == "run":
            return config
        if self.peers:
            names = tuple(f"node{rank}" for rank in self.peers)
            voters = 3 if len(names) >= 3 else 1
            config = replace(config, expected=names, peers=len(names), voters=voters, minimum=len(names))
        return replace(
            config,
            voter_names=config.expected[: config.voters],
            listed_as=self.name if self.name in config.expected else "",
            profile=config.profile | {"peers": " ".join(config.expected)},
        )

    def power_on(self):
        self.up = True
        if self.keeper is None:
            self.lives += 1
            self.keeper = Keeper(self)

    def power_off(self, wipe=False):
        self.up = False
        self.stalled_writes = []
        if self.keeper:
            for process in self.keeper.processes.values():
                process.write_off()
            self.keeper.end()
        if wipe:
            self.vote, self.quarantine, self.followed = None, None, {}

    def failed(self, part, why, lasts=None):
        """A fault has shown itself. A verdict may name that part, and a head may make way for it."""
        self.world.excuses.grant(13, [self], why, lasts, aftermath=0.5, parts=(part,))
        if part == "ray start":
            self.world.excuses.grant(2, [self], why, lambda: self.is_head and not self.serves_gcs)

    @property
    def serves_gcs(self):
        gcs = self.world.ray.gcs.get(self.rank)
        return bool(gcs and gcs.up)

    def store_quarantine(self, quarantine):
        self.quarantine = quarantine
        self.quarantined_at = quarantine.times if quarantine else self.quarantined_at

    def mend_disk(self):
        self.disk = "well"
        writes, self.stalled_writes = self.stalled_writes, []
        for write in writes:
            write()

    def exited(self, outcome):
        self.exits.append(outcome)
        self.world.tell(self.name, f"EXIT {outcome and (outcome.code, outcome.reason)}")
        self.world.invariants.exited(self, outcome)
        self.keeper.end()
        if self.world.shape.mode == "serve" and (outcome is None or outcome.code):
            self.world.after(SERVICE_RESTART, lambda: self.up and self.power_on())


class Repair:
    """`--repair`: the line "reset" cures the host, "reboot" does so by a reboot, and any other fails."""

    def __init__(self, keeper, spawn):
        self.keeper, host, line = keeper, keeper.host, spawn.argv[-1]
        keeper.world.invariants.repair_began(host)
        if line in ("reset", "reboot"):
            host.findings = ()
        keeper.world.after(2.0, self._reboot if line == "reboot" else self._end, int(line != "reset"))

    def _end(self, code):
        if self.keeper.alive and "repair" in self.keeper.children:
            self.keeper.child_ended("repair", code)
            if self.keeper.host.agent:
                self.keeper.host.agent.look()

    def _reboot(self, code):
        host = self.keeper.host
        if self.keeper.alive:
            parts = "host", "agent", "raylet"
            host.world.excuses.grant(13, [host], "it has rebooted", lambda: not host.is_in_touch, parts=parts)
            host.power_off()
            host.world.after(20.0, host.power_on)

    def write_off(self):
        pass

    def kill(self, why):
        pass


_PROCESSES = {"ray": lambda keeper, spawn: Starter(keeper, spawn.name), "command": Command, "helper": Repair}


class Keeper:
    def __init__(self, host):
        self.host, self.world = host, host.world
        self.incarnation, self.started = f"{host.name}.{host.lives}", host.world.now
        self.memory, self.processes, self.children = {}, {}, {}
        self.stop_signal = self.agents = 0
        self._lease = None
        self.world.after(AGENT_START, self._start_agent, None)

    @property
    def alive(self):
        return self.host.keeper is self

    @property
    def is_stopping(self):
        memory = self.memory
        ordered = memory.get("stop_ordered") or (memory.get("head") or {}).get("stop_signal")
        return bool(self.stop_signal or ordered or memory.get("outcome"))

    def _start_agent(self, fault):
        if self.alive:
            if fault:
                self.host.failed("agent", "its agent has failed")
            self.agents += 1
            self.host.agent = Agent(self, first=self.agents == 1)
            self.host.agent.start(fault)

    def replace_agent(self, fault):
        """`fault` is None for a reload."""
        if self.alive and self.host.agent:
            self._end_agent()
            self.world.after(AGENT_START, self._start_agent, fault)

    def _end_agent(self):
        agent, self.host.agent = self.host.agent, None
        if agent:
            agent.alive = False
            self.world.network.agent_gone(agent)

    def freeze_agent(self, seconds):
        if (agent := self.host.agent) and agent.backlog is None:
            agent.backlog, agent.frozen_since = [], self.world.now
            patience = FROZEN_AFTER
            if self._lease and "command" in self.children:
                patience = min(patience, max(FROZEN_UNDER_LEASE, (self._lease - self.world.now) / 2))
            if seconds < patience:
                self.world.after(seconds, agent.thaw)
            else:
                self.world.after(patience, lambda: agent.alive and self.replace_agent("froze"))

    def stop(self):
        if not self.stop_signal:
            self.stop_signal = signal.SIGTERM
            self.publish()
            self.world.after(
                self.world.config.grace + STOP_MARGIN, lambda: self.alive and self.host.exited(None)
            )

    def end(self):
        self._end_agent()
        if term := self.memory.get("term"):
            self.world.invariants.head_ended(self.host, term["lead"]["epoch"])
        for process in self.processes.values():
            process.kill("its node has ended")
        self.host.keeper = None
        self.world.evidence.out_of_touch.pop(self.host, None)
        if self.world.shape.mode == "run":
            self.host.followed = {}

    def publish(self):
        if self.alive and self.host.agent:
            self.host.agent.later(0.001, ChildrenChanged(dict(self.children), self.stop_signal))

    def spawn(self, spawn):
        if spawn.lease:
            self.lease(spawn.lease.until)
        if spawn.name not in self.children:
            self.children[spawn.name] = Child()
            self.processes[spawn.name] = _PROCESSES[spawn.kind](self, spawn)
            self.publish()

    def child_ended(self, name, status):
        self.children[name] = Child(status, lease_expired=self.children[name].lease_expired)
        self.publish()

    def sweep(self, name):
        if name in self.children:
            self.processes.pop(name).kill("its agent swept it")
            del self.children[name]
            self.publish()
        if name == "command":
            self._lease = None

    def renew_lease(self, until):
        assert "command" in self.children, "a lease that comes after the sweep would end the next attempt"
        self.lease(until)

    def lease(self, until):
        if not ((child := self.children.get("command")) and child.lease_expired):
            self._lease = until
            self.world.after(max(0.0, until - self.world.now), self._lease_due, until)

    def _lease_due(self, until):
        child, command = self.children.get("command"), self.processes.get("command")
        if self.alive and self._lease == until and child and child.status is None:
            self.world.tell(self.host.name, "the keeper ends the command, whose lease has run out")
            self.children["command"] = Child(lease_expired=True)
            command.signal(signal.SIGTERM)
            self.world.after(LEASE_GRACE, command.signal, signal.SIGKILL)
            self.publish()
