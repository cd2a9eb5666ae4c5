"""`why`: the first failure, from the head if there is one, else from the journals."""

import datetime
import itertools
import json
import time
from collections.abc import Iterator

import msgspec

from raybootd import access
from raybootd.cli import timeline
from raybootd.cli.journal_files import Journal, ask_cluster, of_latest_cluster
from raybootd.cli.parser import Arguments
from raybootd.core.protocol.messages import Answer, Fault
from raybootd.host import folders
from raybootd.host.journals import ENDED_ABRUPTLY, LAST_SEEN, Entry

SURELY_GONE_AFTER = 180.0


def why(args: Arguments) -> int:
    if args.timeline:
        return timeline.show(_timings(args), args.json)
    fault, ending, recovered = _explain(args)
    if args.json:
        fields = msgspec.structs.asdict(fault) if fault else dict.fromkeys(Fault.__struct_fields__)
        summary = ending.message if ending and ending.code else str(fault) if fault else None
        print(
            json.dumps(
                {"summary": summary, "exit_code": ending and ending.code, "recovered": recovered, **fields}
            )
        )
    else:
        print(_render(fault, ending, recovered))
    return 0


def _explain(args: Arguments) -> tuple[Fault | None, Entry | None, bool]:
    """The fault, the outcome if there is one, and whether the cluster has been whole again since the fault."""
    if answer := ask_cluster(args, "why", Answer):
        return answer.fault, None, answer.recovered
    journals = _journals(args)
    fault, ending = first_failure(journals)
    if ending is None and not _any_runs(args) and (silent := _cut_short(journals, fault, bool(args.log_dir))):
        return silent, None, False
    return fault, ending, fault is not None and not (ending and ending.code) and _healed(journals, fault)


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
        return Fault(last.node, "host", ENDED_ABRUPTLY, last.time)
    text = f"its journal has no outcome, so either it still runs, or {ENDED_ABRUPTLY}"
    return Fault(last.node, "host", text + (f"; before that, {fault}" if fault else ""), last.time)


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
        for journal in _journals(args)
    }


def first_failure(journals: list[Journal]) -> tuple[Fault | None, Entry | None]:
    """The fault, and the outcome if a node learned one. A head's choice counts most; clocks count last."""
    events = sorted((event for journal in journals for event in journal), key=lambda event: event.time)
    outcomes = [event for event in events if event.kind == "outcome"]
    # A node that left early, or was cut off, knows less than one whose outcome names a fault.
    ending = next((e for e in reversed(outcomes) if e.fault), outcomes[-1] if outcomes else None)
    if ending and ending.fault:
        return ending.fault, ending
    faults = [event for event in events if event.fault]
    verdict = next((event for event in reversed(faults) if event.kind == "verdict"), None)
    unhealed = [e for journal in journals for e in _unhealed(journal) if e.fault and not e.fault.minor]
    # Those that no head lived to hear of.
    unheard = [e.fault for e in unhealed if e.fault and e.time > (verdict.time if verdict else 0.0)]
    if unheard and verdict not in unhealed:
        return min(unheard, key=lambda fault: fault.time - fault.lag), ending
    return (verdict or faults[-1]).fault if faults else None, ending


def _unhealed(journal: Journal) -> Iterator[Entry]:
    return itertools.takewhile(lambda event: event.kind != "whole", reversed(journal))


def _journals(args: Arguments) -> list[Journal]:
    """Those of the latest cluster: all lives that overlap, one with another, the one that ended last."""
    journals = of_latest_cluster(args)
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
        "node": fault.node,
        "process": fault.process,
        "signal": fault.signal,
        "code": fault.code,
        "out of memory": {"kernel": "the kernel's killer", "ray": "Ray's killer"}.get(fault.oom or ""),
        "at fault": f"the {fault.blame}" + ("; no running work was lost" if fault.minor else ""),
        "when": when if fault.time else None,
        "since then": "the cluster has recovered" if recovered else None,
        "log": fault.log,
    }
    lines += [f"{name:<14}{value}" for name, value in facts.items() if value is not None]
    return "\n".join([*lines, *(f"  | {line}" for line in fault.log_tail)])
