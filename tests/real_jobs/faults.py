"""The table of faults. Each is given the head, and another host on which the job is working."""

FAULTS = {
    "killed_raylet": lambda head, worker: worker.kill("raylet"),
    "lost_worker": lambda head, worker: worker.power_off(),
    "lost_head": lambda head, worker: head.power_off(),
}
