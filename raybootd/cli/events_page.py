"""The history as one HTML page. It has no script, and loads nothing."""

import re
from html import escape

from raybootd.host import history
from raybootd.host.history import Event, Span
from raybootd.host.journals import Entry

_TROUBLE = ("fault", "quarantine", "stall", "degraded", "retry", "refusal", "unplaceable")
_TICKS = 4
# The page shows no more than the latest of these. The totals count all.
MOST_EVENTS = 20_000
_STYLE = """
body { font: 14px system-ui, sans-serif; margin: 2em; color: #222 }
.lane { display: flex; align-items: center; height: 20px }
.lane:hover { background: #f0f0f0 }
.name { flex: 0 0 14em; overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
.track { flex: 1; position: relative; height: 14px; border-bottom: 1px solid #ddd; margin-right: 1em }
.track > * { position: absolute; height: 14px; min-width: 1px }
.track a { width: 6px; margin-left: -3px; border-radius: 2px; background: #0072b2 }
.track a.trouble { background: #d55e00; z-index: 1 }
.track a.command { background: #000 }
.tick { font-size: 12px; white-space: nowrap; border-left: 1px solid #999; padding-left: 3px }
header { position: sticky; top: 0; background: #fff; z-index: 2; padding: .5em 0 }
.forming { background: #bbb } .working { background: #009e73 }
.recovering { background: #e69f00 } .stalled { background: #cc79a7 }
.key span { display: inline-block; width: 1em; height: 1em; margin: 0 .3em 0 1em; vertical-align: middle }
td { padding: 1px 1em 1px 0; vertical-align: top; white-space: nowrap }
td:last-child { white-space: pre-wrap; overflow-wrap: anywhere }
tr.trouble { color: #a33f00 } tr:target { background: #ffe9a8 }
"""


def render(entries: list[Entry], spans: list[Span], summary: Event) -> str:
    entries = entries[-MOST_EVENTS:]
    times = [entry.time for entry in entries] + [span.end for span in spans[-1:]]
    start, length = min(times, default=0.0), max(times, default=0.0) - min(times, default=0.0) or 1.0

    def at(time: float) -> float:
        return round(100 * max(0.0, time - start) / length, 3)

    events = [history.as_event(entry) for entry in entries]
    marks: dict[str | None, list[str]] = {None: []}
    for number, (entry, event) in enumerate(zip(entries, events, strict=True)):
        title = escape(f"{event.time} {event.message}")
        mark = f'<a href="#e{number}" class="{_class(event)}" style="left:{at(entry.time)}%" title="{title}"></a>'
        marks.setdefault(event.node, []).append(mark)
    bars = (
        f'<div class="{s.activity}" style="left:{at(s.start)}%;width:{at(s.end) - at(s.start):.3f}%" '
        f'title="{s.activity} for {s.end - s.start:.0f} s"></div>'
        for s in spans
    )
    ticks = (
        f'<div class="tick" style="left:{100 * n / _TICKS}%">'
        f"{history.event(start + length * n / _TICKS, '', None, '').time[:19].replace('T', ' ')}</div>"
        for n in range(_TICKS)
    )
    troubled = {event.node for event in events if event.kind in _TROUBLE}
    nodes = sorted(filter(None, marks), key=_in_natural_order)
    lanes = {
        wanted: [_lane(n, marks[n]) for n in nodes if (n in troubled) == wanted] for wanted in (True, False)
    }
    rows = (
        f'<tr id="e{number}" class="{_class(event)}">'
        + "".join(
            f"<td>{escape(text)}</td>" for text in (event.time, event.kind, event.node or "", event.message)
        )
        + "</tr>"
        for number, event in enumerate(events)
    )
    key = "".join(f'<span class="{activity}"></span>{activity}' for activity in history.ACTIVITIES)
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8"><title>raybootd events</title>',
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
            f"<style>{_STYLE}</style><h1>The history of the cluster</h1><p>{escape(summary.message)}</p>",
            f'<p class="key">{key}</p><section><header>',
            _lane("time (UTC)", list(ticks)),
            _lane("the cluster", list(bars)),
            _lane("", marks[None]),
            f"</header><h2>Nodes with trouble ({len(lanes[True])})</h2>",
            *lanes[True],
            f"<details{' open' * (len(lanes[False]) <= 64)}><summary>Other nodes ({len(lanes[False])})</summary>",
            *lanes[False],
            "</details></section><h2>Events</h2><table>",
            *rows,
            "</table></html>\n",
        ]
    )


def _lane(name: str, marks: list[str]) -> str:
    return f'<div class="lane"><div class="name">{escape(name)}</div><div class="track">{"".join(marks)}</div></div>'


def _class(event: Event) -> str:
    return "trouble" if event.kind in _TROUBLE else "command" if event.kind == "command" else "usual"


def _in_natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
