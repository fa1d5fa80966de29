"""The plots, drawn from the tables of the performance page. What a table lacks is shown as absent."""

import dataclasses
import textwrap
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from harness import page
from harness.tables import ABSENT

_COLOURS = {"Roundel": "#0072b2", "Gloo": "#e69f00", "Horovod": "#cc79a7", "Open MPI": "#009e73"}
_COLOURS |= {"MPICH": "#56b4e9", "DeepSpeed": "#d55e00"}
_OTHER_COLOUR = "#7f7f7f"
# Text stays text, and nothing is random, so the files are small and change only with the figures.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "roundel", "font.size": 10}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False}


@dataclasses.dataclass(frozen=True)
class _Bar:
    work: str
    peer: str
    region: str
    row: str  # how its first cell starts
    heading: str


_HEADLINE = [
    *(
        _Bar(f"Allreduce of {size}", peer, "allreduce", size, f"Speed-up over {peer}")
        for size in ("4 B", "1 MiB", "64 MiB")
        for peer in ("Gloo", "Horovod", "Open MPI", "DeepSpeed")
    ),
    _Bar("A small network's step", "DDP on Gloo", "step", "taxi", "`DistributedOptimizer`'s speed-up"),
    _Bar("Fine-tuning MiniLM", "Trainer", "fine_tuning", "", "Speed-up"),
    _Bar("Spark fit", "Horovod", "fit", "Horovod", "Ratio"),
    _Bar("Spark transform", "predict_batch_udf", "transform", "", "Speed-up"),
    _Bar("Ray fit", "Ray Train", "ray_data", "`fit`", "Ratio"),
]


def draw(text: str, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with mpl.rc_context(_STYLE):
        for name, figure in {"headline": _headline(text), "allreduce": _allreduce(text)}.items():
            figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


def _cell(text: str, bar: _Bar) -> str:
    rows = (row for table in page.tables(page.region(text, bar.region)) for row in table)
    found = (row for row in rows if bar.heading in row and next(iter(row.values())).startswith(bar.row))
    return next(found, {}).get(bar.heading, ABSENT)


def _note_absences(figure: Figure, text: str, regions: list[str]) -> None:
    notes = sorted({note for name in regions for note in page.absences(page.region(text, name))})
    if notes:
        figure.supxlabel(textwrap.fill(" ".join(notes).replace("`", ""), 120), fontsize=8)


def _headline(text: str) -> Figure:
    figure = Figure(figsize=(8, 5.4), layout="constrained")
    axes = figure.subplots()
    cells = [_cell(text, bar) for bar in _HEADLINE]
    values = [page.number(cell) or 1 for cell in cells]
    colours = [_COLOURS.get(bar.peer.removeprefix("DDP on "), _OTHER_COLOUR) for bar in _HEADLINE]
    names = [f"{bar.work}, beside {bar.peer}" for bar in _HEADLINE]
    axes.barh(names, [value - 1 for value in values], left=1, color=colours, height=0.7)
    for i, (cell, value) in enumerate(zip(cells, values, strict=True)):
        axes.annotate(cell, (max(value, 1), i), (4, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.8 * min(1, *values), 2.5 * max(1, *values)))
    axes.set_xlabel("Roundel's speed as a multiple of the peer's, on two ranks")
    axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}x"), minor_locator=NullLocator())
    axes.invert_yaxis()
    _note_absences(figure, text, [bar.region for bar in _HEADLINE])
    return figure


def _allreduce(text: str) -> Figure:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    tables = page.tables(page.region(text, "allreduce"))
    for name, colour in _COLOURS.items():
        heading = f"{name}, µs"
        rows = next((table for table in tables if heading in table[0]), [])
        points = {row["Size"]: value for row in rows if (value := page.number(row[heading]))}
        label = name if points else f"{name} ({ABSENT})"
        axes.plot([_bytes(size) for size in points], list(points.values()), "o-", color=colour, label=label)
    sizes = [row["Size"] for table in tables[:1] for row in table]
    axes.set(xscale="log", yscale="log", ylabel="µs for an allreduce on two ranks")
    axes.set_xticks([_bytes(size) for size in sizes], sizes, fontsize=9)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set(major_formatter=StrMethodFormatter("{x:,g}"), minor_locator=NullLocator())
    axes.grid(color="#e6e6e6")
    axes.legend(frameon=False, loc="lower right")
    _note_absences(figure, text, ["allreduce"])
    return figure


def _bytes(size: str) -> float:
    count, unit = size.split()
    return float(count) * {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20}[unit]
