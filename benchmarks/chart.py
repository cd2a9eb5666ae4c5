"""Draws docs/goodput.svg and docs/outage.svg from the saved result: `python -m benchmarks.chart`."""

import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.report import RESULTS, medians

COLOURS = {"raybootd": "#0072b2", "Ray, tuned": "#808080", "Ray, defaults": "#c8c8c8"}


def label(found: dict) -> str:
    people, rounds = found["needed a person"], found["rounds"]
    if people == rounds:
        return "needs a person"
    return f"{found['median']:.0f} s" + (f"; a person in {people} of {rounds}" if people else "")


def time_lost(seconds: dict, person_after: float) -> Figure:
    unhealed = {"median": person_after, "needed a person": 1, "rounds": 1}
    faults = sorted(seconds["raybootd"], key=lambda fault: seconds["raybootd"][fault]["median"])
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for offset, (name, colour) in enumerate(COLOURS.items()):
        found = [seconds[name].get(fault, unhealed) for fault in faults]
        places = [row + (offset - 1) * 0.28 for row in range(len(faults))]
        bars = axes.barh(places, [one["median"] for one in found], 0.26, color=colour, label=name)
        axes.bar_label(bars, [label(one) for one in found], padding=3, fontsize=8)
    axes.set_yticks(range(len(faults)), faults)
    axes.set_title("Training time lost to one fault (less is better)", loc="left", fontweight="bold")
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.xaxis.set_visible(False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def outages(rounds: dict[str, list[dict]]) -> Figure:
    rows = {
        f"{fault}: {name}": medians(found)
        for fault in rounds["raybootd"][0]["parts"]
        for name in ("raybootd", "Ray, tuned", "the last release")
        if (found := [one["parts"][fault] for one in rounds[name] if fault in one["parts"]])
    }
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes, ends = figure.subplots(), [0.0] * len(rows)
    for part in next(iter(rows.values())):
        widths = [parts[part] for parts in rows.values()]
        axes.barh(list(rows), widths, left=ends, label=part)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.set_title("Where an outage's time goes, in seconds", loc="left", fontweight="bold")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def draw(name: str, figure: Figure) -> None:
    figure.savefig(
        Path(__file__).parent.parent / "docs" / f"{name}.svg", metadata={"Date": None, "Creator": None}
    )


def main() -> None:
    result = json.loads((RESULTS / "goodput.json").read_text())
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "raybootd"})
    draw("goodput", time_lost(result["seconds lost"], result["a person comes after"]))
    draw("outage", outages(result["rounds"]))


if __name__ == "__main__":
    main()
