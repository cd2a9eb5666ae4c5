"""The odd ones out among hosts that should be alike."""

from collections import defaultdict
from typing import Literal

from raybootd.core.hostlist import fold
from raybootd.doctor.host import Facts
from raybootd.host.checks import Finding

_SAME_VERSION = "install the same version on every host"
# By a trait's words: its check, how bad a difference is, and the remedy.
_RULES: dict[str, tuple[str, Literal["warning", "fault"], str]] = {
    "Ray {}": ("versions", "fault", _SAME_VERSION),
    "Python {}": ("versions", "fault", _SAME_VERSION),
    "raybootd {}": ("versions", "warning", _SAME_VERSION),
    "MTU {}": ("MTU", "fault", "set the same MTU on every host and on the switch"),
    "{} GPUs": ("GPUs", "fault", "check nvidia-smi and dmesg there, or leave the host out"),
    "GPU model {}": ("GPUs", "warning", "make sure that the job can use both"),
    "driver {}": ("GPUs", "warning", "install the same driver on every host"),
    "active RDMA ports: {}": ("rdma", "warning", "check the cables and `ibstat` there"),
}


def odd_ones_out(hosts: list[Facts], dedicated_head: bool) -> list[Finding]:
    findings = []
    for words, (check, level, remedy) in _RULES.items():
        groups: dict[str, list[str]] = defaultdict(list)
        for host in hosts:
            # A host whose RDMA driver has not loaded shows no ports at all.
            value = host.traits.get(words, "0" if check == "rdma" else None)
            if value is not None and not (check in ("GPUs", "rdma") and dedicated_head and host.rank == 0):
                groups[value].append(host.name)
        usual = max(groups, key=lambda value: len(groups[value]), default="")
        for value, names in groups.items():
            if value != usual:
                others = (
                    f"the other {len(groups[usual])} have"
                    if len(groups[usual]) > 1
                    else f"{groups[usual][0]} has"
                )
                text = f"{fold(names, most=8)} {'has' if len(names) == 1 else 'have'} {words.format(value)}; {others} {usual}"
                findings.append(Finding(check, level, text, remedy, fold(names, most=8)))
    return findings
