"""Leading a burn-in. All hosts take each step at once, so their number does not add to its time."""

import asyncio
import sys
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec.structs import replace

from raybootd.core.hostlist import fold
from raybootd.doctor.burn_in import pairing, verdict
from raybootd.doctor.burn_in.pairing import Meeting
from raybootd.doctor.burn_in.steps import LIMITS, Host, Measure, Outcome, Step
from raybootd.host.checks import Finding

# For an answer to come, beyond the limit that its host keeps itself.
MARGIN = 10.0


def show_progress(text: str) -> None:
    print(f"raybootd: burn-in: {text}", file=sys.stderr, flush=True)


def not_tested(
    names: Iterable[str], why: str, level: Literal["warning", "fault"] = "warning"
) -> list[Finding]:
    folded = fold(names, most=8)
    return [Finding("burn-in", level, f"was not tested: {why}", node=folded)] if folded else []


class Trial:
    def __init__(self, hosts: Sequence[Host]) -> None:
        # Those that are still in it. One that has failed would only spoil a partner's result.
        self._hosts = {host.name: host for host in hosts}
        self._devices: dict[str, tuple[Measure, ...]] = {}
        self._findings: list[Finding] = []

    async def run(self) -> list[Finding]:
        self._devices = await self._all_do(Step("start", text="loading torch"), list(self._hosts))
        products = await self._all_do(Step("product", text="matrix products"), list(self._hosts))
        self._findings += verdict.of_products(
            {
                name: [
                    replace(device, speed=m.speed, digest=m.digest)
                    for device, m in zip(self._devices[name], measures, strict=True)
                ]
                for name, measures in products.items()
            }
        )
        for finding in self._findings:
            if finding.level == "fault":
                self._hosts.pop(finding.node, None)
        with_gpus = [name for name in self._hosts if self._gpus(name)]
        without = [name for name in self._hosts if not self._gpus(name)]
        await asyncio.gather(self._collectives(with_gpus, "NCCL"), self._collectives(without, "Gloo"))
        return _merged(self._findings)

    def _gpus(self, name: str) -> list[Measure]:
        return [device for device in self._devices[name] if device.device != "CPU"]

    async def _all_do(self, step: Step, names: list[str]) -> dict[str, tuple[Measure, ...]]:
        if names:
            show_progress(f"{step.text} on {fold(names, most=8)}")
        outcomes = await asyncio.gather(*(_do(self._hosts[name], step) for name in names))
        for name, outcome in zip(names, outcomes, strict=True):
            self._findings += [Finding("burn-in", "warning", text, node=name) for text in outcome.untested]
            if outcome.trouble:
                self._findings.append(Finding("burn-in", "fault", outcome.trouble, node=name))
            if outcome.trouble or not outcome.measures:
                del self._hosts[name]
        return {
            name: done.measures for name, done in zip(names, outcomes, strict=True) if name in self._hosts
        }

    async def _collectives(self, names: list[str], library: str) -> None:
        kinds = {
            name: str([device.model for device in self._gpus(name) or self._devices[name]]) for name in names
        }
        meetings: list[Meeting] = []
        if len(names) == 1:
            text = f"its network was not tested: no other host runs {library}"
            self._findings.append(Finding("burn-in", "warning", text, node=names[0]))
            if self._gpus(names[0]):
                show_progress(f"{library} among the GPUs of {names[0]}")
                meetings.append(await self._meet(names, "a collective"))
        failed: set[str] = set()
        for number in range(1, pairing.ROUNDS + 1):
            if len(names) > 2:
                await self._all_do(Step("start", text="loading torch again"), sorted(failed))
            left = sorted((name for name in names if name in self._hosts), key=kinds.__getitem__)
            if not (pairs := pairing.pairs(left, meetings, number)):
                break
            show_progress(
                f"round {number} of {library} collectives, in {len(pairs)} {'pairs' if pairs[1:] else 'pair'}"
            )
            held = await asyncio.gather(
                *(self._meet(pair, f"round {number}: {' with '.join(pair)}") for pair in pairs)
            )
            meetings += held
            failed = {name for meeting in held if meeting.trouble for name in meeting.hosts}
        paired = {name for meeting in meetings for name in meeting.hosts}
        if len(names) > 1:
            self._findings += not_tested(
                (n for n in names if n in self._hosts and n not in paired), "no partner was left"
            )
        self._findings += verdict.of_collectives(meetings, kinds, library)

    async def _meet(self, names: Sequence[str], text: str) -> Meeting:
        hosts, sizes = [self._hosts[name] for name in names], [len(self._gpus(name)) or 1 for name in names]
        outcomes = [await _do(hosts[0], Step("listen", hosts[0].address))]
        if not outcomes[0].trouble:
            step = Step("collective", hosts[0].address, outcomes[0].measures[0].port, sum(sizes), text=text)
            outcomes = await asyncio.gather(
                *(_do(host, replace(step, first_rank=sum(sizes[:n]))) for n, host in enumerate(hosts))
            )
        troubles = [
            f"on {name}, {done.trouble}" for name, done in zip(names, outcomes, strict=False) if done.trouble
        ]
        if troubles:
            return Meeting(tuple(names), trouble=min(troubles, key=lambda text: "wrong" not in text))
        return Meeting(tuple(names), min(m.speed for outcome in outcomes for m in outcome.measures))


async def _do(host: Host, step: Step) -> Outcome:
    try:
        async with asyncio.timeout(LIMITS[step.kind] + MARGIN):
            return await host.do(step)
    except TimeoutError:
        return Outcome(error="it does not answer")


def _merged(findings: list[Finding]) -> list[Finding]:
    """One row for the same finding on many hosts, the faults first."""
    nodes: dict[Finding, list[str]] = {}
    for finding in findings:
        nodes.setdefault(replace(finding, node=""), []).append(finding.node)
    rows = [replace(row, node=fold(names, most=8) if names[1:] else names[0]) for row, names in nodes.items()]
    return sorted(rows, key=lambda row: ("fault", "warning", "ok").index(row.level))
