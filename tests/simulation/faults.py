"""The faults that a schedule can do to a cluster. Each also tells the invariants what it may cost."""

from raybootd.core.protocol.findings import HealthFinding
from raybootd.core.protocol.messages import Order
from raybootd.core.protocol.ray_names import RAYLET
from tests.simulation.world import SILENCE

LOST_GPU = HealthFinding("fault", "GPU 1 is lost", check="nvidia")
XID_79 = HealthFinding("fault", "GPU 1 fell off the bus (Xid 79)", 79, True, "nvidia")


class Faults:
    def __init__(self, world):
        self.world, self.network, self.promises = world, world.network, world.invariants
        # Seconds by which these faults may put off the settling: the product's limits on a frozen Ray and a slow one.
        self.extra_time = 0.0
        self._network_faults = 0

    def _did(self, host, text, costs_work=False, costs_the_head=False):
        """Without a store, whatever costs the head costs all work."""
        world = self.world
        world.tell("FAULT", f"{host.name}: {text}")
        self.promises.faulted.add(host)
        if costs_work:
            self.promises.may_lose_work.add(host)
        may_lead = host in world.heads() or (host.rank < world.shape.voters and len(world.heads()) != 1)
        if costs_the_head and may_lead and not world.shape.store:
            self.promises.excuse_all()

    def _disturb(self, seconds):
        self._network_faults += 1
        self.promises.disturbed_until = max(self.promises.disturbed_until, self.world.now + seconds)
        self.network.changed()

    def _to_all(self, text, seconds):
        self.world.tell("FAULT", text)
        self.promises.faulted.update(self.world.hosts)
        self.promises.excuse_all()
        self._disturb(seconds)

    def _hold(self, pairs, where, seconds):
        added = set(pairs) - where
        where |= added
        self.world.after(seconds, where.difference_update, added)

    # Agents

    def kill_agent(self, host, seconds=0):
        if host.keeper:
            self._did(host, "its agent is killed")
            host.keeper.replace_agent("was killed by SIGKILL")

    def reload(self, host, seconds=0):
        if host.keeper and self.world.shape.mode == "serve":
            self.world.tell("FAULT", f"{host.name}: reload")
            host.keeper.replace_agent(None)

    def freeze_agent(self, host, seconds):
        if host.keeper:
            self._did(host, f"its agent freezes for {seconds}s")
            host.keeper.freeze_agent(seconds)

    def run_out_of_descriptors(self, host, seconds):
        self._did(host, f"it has no descriptors for {seconds}s")
        host.out_of_descriptors = True
        self.world.after(seconds, setattr, host, "out_of_descriptors", False)

    # Disks

    def fail_disk(self, host, seconds, how="failing"):
        self._did(host, f"its disk is {how} for {seconds}s")
        host.disk = how
        self.world.after(seconds, host.mend_disk)

    def stall_disk(self, host, seconds):
        self.fail_disk(host, seconds, "stalled")

    # Hosts

    def reboot(self, host, seconds, wipe=False):
        if host.up:
            self._did(host, f"it is off for {seconds}s" + ", and loses its disk" * wipe, True, True)
            if wipe or self.world.shape.mode == "run":
                self._disturb(seconds + 1)
            self.promises.ray_was_hit.add(host)
            host.power_off(wipe)
            self.world.after(seconds, host.power_on)

    def reboot_without_disk(self, host, seconds):
        self.reboot(host, seconds, wipe=True)

    # The network

    def isolate(self, host, seconds):
        # Faults of the network add up, and a host that some voters have lost may be lost to the next head.
        blip = seconds < SILENCE / 2 and not self._network_faults
        self._did(host, f"it is cut off for {seconds}s", not blip, not blip)
        if not blip and host.rank == 0 and self.world.shape.voters == 1:
            self.promises.excuse_all()  # with no other voter, nothing tells the head that it is the one cut off
        # A host that is cut off finds all the others silent.
        self.promises.faulted.update(self.world.hosts if host.rank < self.world.shape.voters else ())
        self._disturb(seconds)
        self._hold(((host.rank, other.rank) for other in self.world.hosts), self.network.cuts, seconds)

    def split(self, host, seconds, side=None):
        dice, ranks = self.world.dice, range(len(self.world.hosts))
        side = side or {host.rank, *(rank for rank in ranks if dice.random() < 0.4)}
        self._to_all(f"{sorted(side)} are cut off from the rest for {seconds}s", seconds)
        self._hold(((a, b) for a in side for b in ranks if b not in side), self.network.cuts, seconds)

    def cut_links(self, host, seconds):
        others = [
            other.rank for other in self.world.hosts if other is not host and self.world.dice.random() < 0.5
        ]
        self._to_all(f"{host.name} is cut off from {others} for {seconds}s", seconds)
        self._hold(((host.rank, other) for other in others), self.network.cuts, seconds)

    def block_one_way(self, host, seconds):
        inward = self.world.dice.random() < 0.5
        self._to_all(f"no connection opens {'to' if inward else 'from'} {host.name} for {seconds}s", seconds)
        pairs = ((other.rank, host.rank) if inward else (host.rank, other.rank) for other in self.world.hosts)
        self._hold(pairs, self.network.firewalls, seconds)

    def delay_messages(self, host, seconds):
        self.world.tell("FAULT", f"messages are late and repeated for {seconds}s")
        self._noise(seconds, delay=0.3, repeats=0.3)

    def lose_messages(self, host, seconds):
        loss, delay = self.world.dice.choice([0.1, 0.5]), self.world.dice.choice([0.0, 2.0])
        self._to_all(
            f"{loss:.0%} of messages are lost, and the rest up to {delay}s late, for {seconds}s", seconds + 6
        )
        self._noise(seconds, loss=loss, delay=delay, repeats=0.2)

    def _noise(self, seconds, **levels):
        self._network_faults += 1
        vars(self.network).update(levels)
        self.world.after(seconds, vars(self.network).update, dict.fromkeys(levels, 0.0))

    # Ray

    def _starter(self, host, name="ray"):
        starter = host.keeper and host.keeper.processes.get(name)
        return starter if starter and starter.raylet_runs else None

    def kill_raylet(self, host, seconds=0):
        if starter := self._starter(host):
            self._did(host, "its raylet is killed", True, True)
            self.promises.ray_was_hit.add(host)
            starter.end(RAYLET, "SIGKILL", "it was killed")

    def freeze_raylet(self, host, seconds=0):
        if starter := self._starter(host):
            self._did(host, "its raylet freezes", True, True)
            starter.frozen = True
            self.extra_time = max(self.extra_time, 65.0)

    def _head_starter(self, host):
        starter = self._starter(host, "ray-head" if self.world.shape.store else "ray")
        return starter if starter and starter.gcs else None

    def kill_gcs(self, host, seconds=0):
        if starter := self._head_starter(host):
            self._did(host, "its GCS is killed", costs_the_head=True)
            starter.kill_gcs()

    def freeze_gcs(self, host, seconds=0):
        if starter := self._head_starter(host):
            self._did(host, "its GCS freezes", costs_the_head=True)
            starter.gcs.frozen = True
            self.extra_time = max(self.extra_time, 65.0)

    def hang_ray_start(self, host, seconds):
        self._did(host, f"a Ray that starts in the next {seconds}s never becomes ready")
        host.ray_never_starts = True
        self.world.after(seconds, setattr, host, "ray_never_starts", False)
        self.extra_time = 130.0
        self.kill_raylet(host)

    # Hardware

    def break_gpu(self, host, seconds, finding=LOST_GPU):
        """A command that uses the host fails of it, perhaps before the check has noticed."""
        self._did(host, f"{finding.text}, for {seconds}s", True, True)
        if host.rank < self.world.shape.voters:
            self.promises.excuse_all()  # it may be head by the time that it is quarantined
        self.promises.ray_was_hit.add(host)
        host.findings = (finding,)
        self.world.after(0.05 if finding.once else 2.0, lambda: host.agent and host.agent.look())
        self.world.after(max(seconds, 2.5), self._mend_gpu, host)
        for command in self.promises.commands:
            command.raylet_gone(self._starter(host))

    def _mend_gpu(self, host):
        """A fault that comes and goes while no agent runs cannot be known, so it lasts until one does."""
        if host.keeper and (host.agent is None or host.agent.backlog is not None):
            self.world.after(1.0, self._mend_gpu, host)
            return
        host.findings = ()
        if host.agent:
            host.agent.look()

    def raise_xid(self, host, seconds):
        self.break_gpu(host, seconds, XID_79)

    # Operators

    def drain(self, host, seconds=0):
        self.world.tell("FAULT", f"drain {host.name}")
        self.promises.may_lose_work.add(host)
        self.world.order(self.world.dice.randrange(len(self.world.hosts)), "drain", Order(node=host.name))

    def hand_over(self, host, seconds=0):
        self.world.tell("FAULT", f"handover, asked on {host.name}")
        if not self.world.shape.store:
            self.promises.excuse_all()
        self.world.order(host.rank, "handover", Order())

    def restart_service(self, host, seconds):
        """Under `run`, SIGTERM on any node stops the whole run."""
        if host.keeper:
            self.world.tell("FAULT", f"{host.name}: SIGTERM")
            self.promises.stop_asked = True
            self.promises.faulted.add(host)
            self.promises.may_lose_work.add(host)
            if self.world.shape.mode == "run" or not self.world.shape.store:
                self.promises.excuse_all()
            host.keeper.stop()

    def stop(self, host, seconds=0):
        self.world.tell("FAULT", f"stop, asked on {host.name}")
        self.promises.stop_asked = True
        self.promises.excuse_all()
        self.world.order(host.rank, "stop", Order())
