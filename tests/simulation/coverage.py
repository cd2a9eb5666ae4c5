"""For each promise, the share of host-seconds in which no excuse stood in the way of its check."""

from collections import Counter

# The host-seconds that count: those in which there was something to break.
AT_STAKE = {
    1: "a voter runs",
    2: "a host is head",
    3: "a host is head",
    4: "a host is head",
    5: "a host is head of a run",
    6: "a node runs",
    7: "a node says that it is ready",
    12: "a node runs",
    13: "a node runs",
    14: "a host has work",
    15: "a host has a driver",
    16: "a host is quarantined",
    17: "a host has the driver of a run",
    18: "a host has a user's driver that a head has seen",
    19: "a host has the driver of a run",
}


class Coverage:
    def __init__(self):
        self.at_stake, self.excused = Counter(), Counter()

    def add(self, other):
        self.at_stake.update(other.at_stake)
        self.excused.update(other.excused)

    def share(self, promise):
        excused = sum(seconds for (number, _), seconds in self.excused.items() if number == promise)
        return 1 - excused / self.at_stake[promise]

    def __str__(self):
        lines = []
        for promise, what in AT_STAKE.items():
            if seconds := self.at_stake[promise]:
                lines.append(
                    f"promise {promise:>2}: checked in {self.share(promise):6.1%}"
                    f" of the {seconds:,.0f} host-seconds in which {what}"
                )
                lines += [
                    f"{excused / seconds:29.1%} {why}"
                    for (number, why), excused in self.excused.most_common()
                    if number == promise and excused / seconds >= 0.001
                ]
        return "\n".join(lines)
