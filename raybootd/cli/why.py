"""`why`: the first failure, from the head if there is one, else from the journals."""

import datetime
import itertools
import json
import time
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from raybootd import access
from raybootd.cli import timeline
from raybootd.cli.journal_files import Journal, ask_cluster, of_latest_cluster, of_latest_job
from raybootd.cli.parser import Arguments
from raybootd.core.hostlist import fold
from raybootd.core.protocol.messages import ALL_WENT_AT_ONCE, Answer, Fault
from raybootd.errors import UNAVAILABLE
from raybootd.host import folders, history
from raybootd.host.journals import ENDED_ABRUPTLY, LAST_SEEN, Entry

SURELY_GONE_AFTER = 180.0
# Hosts whose last signs of life lie this close may have gone at the same moment.
AT_ONCE = 90.0


def why(args: Arguments) -> int:
    if args.timeline:
        return timeline.show(_timings(args), args.json)
    fault, ending, recovered, allocations = _explain(args)
    if args.json:
        fields = msgspec.structs.asdict(fault) if fault else dict.fromkeys(Fault.__struct_fields__)
        summary = ending.message if ending and ending.code else str(fault) if fault else None
        fields |= {"allocations": allocations} if allocations else {}
        print(
            json.dumps(
                {"summary": summary, "exit_code": ending and ending.code, "recovered": recovered, **fields}
            )
        )
    else:
        print(_render(fault, ending, recovered), *[""] * bool(allocations), *allocations, sep="\n")
    return 0


def _explain(args: Arguments) -> tuple[Fault | None, Entry | None, bool, list[str]]:
    """The fault, the outcome if there is one, whether the cluster has been whole since, and a line for each allocation."""
    if answer := ask_cluster(args, "why", Answer):
        return answer.fault, None, answer.recovered, []
    clusters = of_latest_job(args)
    journals, allocations = _of_last_run(clusters[-1]), _allocations(clusters)
    fault, ending = first_failure(journals)
    if ending is None and not _any_runs(args) and (silent := _cut_short(journals, fault, bool(args.log_dir))):
        return silent, None, False, allocations
    recovered = fault is not None and not (ending and ending.code) and _healed(journals, fault)
    return fault, ending, recovered, allocations


def _allocations(clusters: list[list[Journal]]) -> list[str]:
    """Under --requeue: how each began and ended, and then where all their time went."""
    lines, everything = [], []
    for journals in clusters:
        entries = history.merge(entry for journal in journals for entry in journal)
        if began := next((entry for entry in entries if entry.event == "allocation"), None):
            ends = [entry.message for entry in entries if "outcome" in (entry.event, entry.kind)]
            lines.append(
                f"{began.message.replace(' has begun', '')}: {ends[-1] if ends else 'no outcome yet'}"
            )
            everything += entries
    if lines:
        until = max(journal[-1].time for journal in clusters[-1])
        seconds = history.totals(history.spans(sorted(everything, key=lambda entry: entry.time), until))
        lines.append(
            f"the job worked for {seconds['working'] / (sum(seconds.values()) or 1.0):.0%} of all that time"
        )
    return lines


def _any_runs(args: Arguments) -> bool:
    """Whether a node runs on this host, so that the journals may still be growing."""
    return any(map(folders.in_use, access.local_nodes(args.flags, access.settings_of(args.flags))))


def _cut_short(journals: list[Journal], fault: Fault | None, are_copies: bool) -> Fault | None:
    """No node has written an outcome. Unless an open fault explains that, it is the news."""
    if fault and not fault.minor and not _healed(journals, fault):
        return None
    last = max((journal[-1] for journal in journals), key=lambda entry: entry.time)
    # Copies in a log folder tell that their nodes have stopped only by a sign of life that has grown old.
    if not are_copies or (last.message == LAST_SEEN and time.time() - last.time > SURELY_GONE_AFTER):
        if _went_at_once(journals):
            return Fault(_names(journals), "host", ALL_WENT_AT_ONCE, last.time)
        return Fault(last.node, "host", ENDED_ABRUPTLY, last.time)
    if _went_at_once(journals):
        text = f"no journal has an outcome, so either the cluster still runs, or {ALL_WENT_AT_ONCE}"
        return Fault(_names(journals), "host", text + (f"; before that, {fault}" if fault else ""), last.time)
    text = f"its journal has no outcome, so either it still runs, or {ENDED_ABRUPTLY}"
    return Fault(last.node, "host", text + (f"; before that, {fault}" if fault else ""), last.time)


def _went_at_once(journals: list[Journal]) -> bool:
    """None has noticed the loss of another, and so none has outlived another by much."""
    seen = [journal[-1].time for journal in journals if journal[-1].message == LAST_SEEN]
    return len(journals) > 1 and max(seen, default=0.0) - min(seen, default=0.0) < AT_ONCE


def _names(journals: list[Journal]) -> str:
    return fold(sorted(journal[-1].node for journal in journals), most=8)


def _healed(journals: list[Journal], fault: Fault) -> bool:
    """Every journal that has the fault goes on to say that all is well."""
    having = [journal for journal in journals if any(_is_about(entry, fault) for entry in journal)]
    return bool(having) and not any(
        _is_about(entry, fault) for journal in having for entry in _unhealed(journal)
    )


def _is_about(entry: Entry, fault: Fault) -> bool:
    return entry.fault is not None and str(entry.fault) == str(fault)


def _timings(args: Arguments) -> dict[str, dict[str, float]]:
    if (timings := ask_cluster(args, "timeline", dict[str, dict[str, float]])) is not None:
        return timings
    return {
        journal[-1].node: {e.message: e.seconds or 0.0 for e in journal if e.kind == "phase"}
        for journal in _of_last_run(of_latest_cluster(args))
    }


def first_failure(journals: list[Journal]) -> tuple[Fault | None, Entry | None]:
    """The fault, and the outcome if a node learned one. A head's choice counts most; clocks count last."""
    events = sorted((event for journal in journals for event in journal), key=lambda event: event.time)
    outcomes = [event for event in events if event.kind == "outcome"]
    # A node that left early, or was cut off, knows less than one whose outcome names a fault.
    ending = next((e for e in reversed(outcomes) if e.fault), outcomes[-1] if outcomes else None)
    if ending and (first := _before_the_retries(events, ending)):
        return first, replace(ending, message=f"{first}; in a later attempt, {ending.message}")
    if ending and ending.fault:
        return ending.fault, ending
    faults = [event for event in events if event.fault]
    lost = [event for event in events if event.event == "lost"]
    if lost and not faults:
        return Fault(lost[-1].about or lost[-1].node, "work", lost[-1].message, lost[-1].time), ending
    verdict = next((event for event in reversed(faults) if event.kind == "verdict"), None)
    unhealed = [e for journal in journals for e in _unhealed(journal) if e.fault and not e.fault.minor]
    # Those that no head lived to hear of.
    unheard = [e.fault for e in unhealed if e.fault and e.time > (verdict.time if verdict else 0.0)]
    if unheard and verdict not in unhealed:
        return min(unheard, key=lambda fault: fault.time - fault.lag), ending
    return (verdict or faults[-1]).fault if faults else None, ending


def _before_the_retries(events: list[Entry], ending: Entry) -> Fault | None:
    """What failed the first attempt, if a later one ended in a stall or a shortage, and not in a crash of its own."""
    retry = next((event for event in events if event.event == "retry"), None)
    if retry is None or ending.code != UNAVAILABLE or (ending.fault and ending.fault.process == "command"):
        return None
    before = [event for event in events if event.fault and event.time <= retry.time and not event.fault.minor]
    named = [event for event in before if str(event.fault) in retry.message]
    first = next(reversed(named or [event for event in before if event.kind == "verdict"]), None)
    if first and first.fault:
        return None if ending.message.startswith(str(first.fault)) else first.fault
    # The head that saw it has taken its verdict with it, or --retry-on covered the command's own failure.
    node, _, text = retry.message.partition(": ")[2].partition(": ")
    if not text:
        return Fault(retry.node, "cluster", node, retry.time)
    return Fault(
        node, "command", text, retry.time, blame="command" if text.startswith("the command") else "cluster"
    )


def _unhealed(journal: Journal) -> Iterator[Entry]:
    return itertools.takewhile(lambda event: event.kind != "whole", reversed(journal))


def _of_last_run(journals: list[Journal]) -> list[Journal]:
    """Those of the latest cluster: all lives that overlap, one with another, the one that ended last."""
    latest = {journal[-1].node: journal for journal in sorted(journals, key=lambda journal: journal[-1].time)}
    newest = max(latest.values(), key=lambda journal: journal[-1].time)
    return [journal for journal in latest.values() if _lasts_until(journal) >= newest[0].time]


def _lasts_until(journal: Journal) -> float:
    """A node that learned no outcome may have lived on a while in silence."""
    return journal[-1].time + (0 if any(event.kind == "outcome" for event in journal) else 60)


def _render(fault: Fault | None, ending: Entry | None, recovered: bool) -> str:
    failed = ending is not None and bool(ending.code)
    if fault is None:
        return ending.message if ending and failed else "nothing has failed"
    lines = [ending.message if ending and failed else str(fault), ""]
    when = datetime.datetime.fromtimestamp(fault.time - fault.lag).astimezone().isoformat(" ", "seconds")
    facts = {
        "node": None if ALL_WENT_AT_ONCE in fault.text else fault.node,
        "process": fault.process,
        "signal": fault.signal,
        "code": fault.code,
        "out of memory": {"kernel": "the kernel's killer", "ray": "Ray's killer"}.get(fault.oom or ""),
        "at fault": ("no one host" if ALL_WENT_AT_ONCE in fault.text else f"the {fault.blame}")
        + ("; no running work was lost" if fault.minor else ""),
        "when": when if fault.time else None,
        "since then": "the cluster has recovered" if recovered else None,
        "log": fault.log,
    }
    lines += [f"{name:<14}{value}" for name, value in facts.items() if value is not None]
    return "\n".join([*lines, *(f"  | {line}" for line in fault.log_tail)])
