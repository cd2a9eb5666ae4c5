"""One seeded schedule: a cluster of some shape, overlapping faults, and then the wait for it to settle."""

import random

from raybootd.core.protocol.messages import Order
from tests.simulation.faults import Faults
from tests.simulation.invariants import Violation
from tests.simulation.world import Shape, World

# Once the last fault is over, a standing cluster must be whole within this time, and all nodes of a run be gone.
SETTLE_WITHIN = {"serve": 60.0, "run": 150.0}
STAYS_SETTLED = 2.0

# Half of the schedules take only faults whose cost is known exactly, so that any other loss of work is caught.
PRECISE = {
    "kill_agent": 4,
    "reload": 2,
    "freeze_agent": 5,
    "run_out_of_descriptors": 2,
    "fail_disk": 2,
    "stall_disk": 2,
    "delay_messages": 2,
    "isolate": 7,
    "reboot": 4,
    "reboot_without_disk": 2,
    "kill_raylet": 4,
    "kill_gcs": 2,
    "freeze_raylet": 0.3,
    "freeze_gcs": 0.3,
    "hang_ray_start": 0.2,
    "drain": 1,
    "hand_over": 2,
    "restart_service": 1,
}
ANY = PRECISE | {"split": 8, "cut_links": 4, "block_one_way": 3, "lose_messages": 3, "stop": 1}
# One schedule in eight has these too.
HARDWARE = {"break_gpu": 12, "raise_xid": 12}


def shape_from(dice):
    nodes = dice.choice([1, 2, 3, 3, 3, 3, 3, 3, 4, 4, 4, 5, 5, 5, dice.randint(6, 9)])
    minimum = dice.choice([nodes, max(1, nodes - 1), max(1, nodes // 2)])
    mode = dice.choice(["run", "serve"])
    return Shape(
        mode,
        nodes,
        dice.choice([voters for voters in (1, 3, 3, 3, 3, 5, 5) if voters <= nodes]),
        minimum,
        dice.choice([None, minimum]),
        store=dice.random() < (0.5 if mode == "serve" else 0.2),
        retries=dice.choice([0, 1, 1, 2]) if mode == "run" else 0,
        command_seconds=dice.choice([2.0, 10.0, 25.0]),
        command_code=dice.choice([0, 0, 3]),
        command_is_fragile=dice.random() < 0.6,
        command_on_term=dice.choice(["die", "exit 0", "ignore"]),
    )


def play(world, dice, more_kinds):
    faults, kinds = Faults(world), dice.choice([PRECISE, ANY]) | more_kinds
    for host in world.hosts:
        world.after(dice.random() * 0.5, host.power_on)
    world.pass_time(dice.choice([0.6, 1.5, 4.0, 4.0, 4.0]))
    over = world.now
    for kind in dice.choices(list(kinds), list(kinds.values()), k=dice.randint(1, 6)):
        # Half of the faults befall a head.
        host = dice.choice(dice.choice([world.heads() or world.hosts, world.hosts]))
        seconds = dice.choice([0.5, 0.5, 3.0, 3.0, 8.0, 8.0, 14.0, 22.0])
        getattr(faults, kind)(host, seconds)
        over = max(over, world.now + seconds)
        world.pass_time(dice.choice([0.0, 0.01, 0.2, 1.0, 2.5, 6.0]))
    world.pass_time(max(0.0, over - world.now))
    settle(world, faults.extra_time)


def settle(world, extra_time=0.0):
    world.tell("", "the faults are over")
    limit = SETTLE_WITHIN[world.shape.mode] + extra_time
    if world.shape.mode == "run":
        if not world.until(lambda: not any(host.keeper for host in world.hosts), limit, step=1.0):
            raise Violation(12, f"{[host.name for host in world.hosts if host.keeper]} never exit")
        return
    deadline, since = world.now + limit, world.now
    while world.now < since + STAYS_SETTLED:
        if problem := _trouble(world):
            since = world.now + 1.0
            if world.now > deadline:
                raise Violation(12, f"the cluster does not settle: {problem}")
        world.pass_time(1.0)


def _trouble(world):
    """What keeps a standing cluster from being whole. An operator's own doings are undone here."""
    for host in world.hosts:
        assignment = host.agent and host.agent.loop.snapshot.assignment
        if host.keeper is None and host.exits and host.exits[-1] and host.exits[-1].code == 0:
            host.power_on()
        elif assignment and (assignment.drain or host.agent.saved.quarantine):
            world.order(host.rank, "undrain", Order(node=host.name))
    if len(heads := world.heads()) != 1:
        return f"the heads are {[host.name for host in heads]}"
    for host in world.hosts:
        snapshot = host.agent and host.agent.backlog is None and host.agent.loop.snapshot
        if not (snapshot and snapshot.in_touch and snapshot.assignment.lead.name == heads[0].name):
            return f"{host.name} does not follow {heads[0].name}"
        if host.keeper.stop_signal or host.agent.node.life.outcome:
            return f"{host.name} is leaving"
    wanted, ready = min(world.shape.maximum or len(world.hosts), len(world.hosts)), world.ready()
    if len(ready) != wanted:
        return f"{[host.name for host in ready]} are ready, but {wanted} should be"
    if not_in_ray := [host.name for host in ready if not world.invariants.is_in_ray(host)]:
        return f"{not_in_ray} are ready, but not in Ray"
    if any(raylet.frozen or (raylet.gcs and raylet.gcs.frozen) for raylet in world.ray.raylets):
        return "a part of Ray is still frozen"
    if len(world.ray.raylets_of(heads[0])) != wanted:
        return f"Ray has {len(world.ray.raylets_of(heads[0]))} nodes, but {wanted} should be in it"
    return ""


def run_seed(seed):
    """The world that the seed has played out in, and what went wrong there, if anything did."""
    dice = random.Random(seed)
    world = World(shape_from(dice), seed)
    try:
        play(world, dice, HARDWARE if seed % 8 == 7 else {})
    except Exception as error:  # noqa: BLE001  a crash of the core is a finding like any other
        return world, error
    return world, None
