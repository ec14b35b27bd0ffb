"""Schedules, drawn in the terminal or written to a file."""

import shutil
from pathlib import Path

import numpy as np

from paceline._core import Schedule
from paceline._plotting import outline, plot
from paceline._support.arguments import checked_choice, checked_whole
from paceline._support.extras import needs_extra
from paceline._support.text import escape_for_terminal
from paceline.cli import _figures
from paceline.cli._wording import printable

_MAX_CSV_ROWS = 10_000_000
_MARKERS = "*o+x#@%=~^"  # They tell the curves apart where there is no colour.

Labelled = list[tuple[str, Schedule]]


def as_text(schedules: Labelled, steps: int) -> str:
    with needs_extra("cli"):
        import plotext

    if len(schedules) > len(_MARKERS):
        raise ValueError(f"the terminal shows at most {len(_MARKERS)} schedules. Give -o for more")
    width = min(max(shutil.get_terminal_size().columns, 40), 120)
    outlines = [outline(schedule, steps, 2 * width) for _, schedule in schedules]
    markers = ["hd"] if len(schedules) == 1 else _MARKERS
    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(width, 20)
    for curve, marker in zip(outlines, markers, strict=False):
        figure.draw(figure.signal(*curve, marker=marker).lines())
    values = [value for _, each in outlines for value in each]
    heights = np.unique(np.linspace(min(values), max(values), 5)).tolist()
    figure.ruler("y").ticks(heights, [f"{height:.3g}" for height in heights])
    marks = np.unique(np.linspace(0, steps - 1, 5).round()).tolist()
    figure.ruler("x").ticks(marks, [f"{mark:.7g}" for mark in marks])
    drawn = plotext.uncolorize(str(figure.build()))
    key = [
        escape_for_terminal(label if len(schedules) == 1 else f"{marker} {label}", width - 3)
        for (label, _), marker in zip(schedules, markers, strict=False)
    ]
    return printable("\n".join([*key, *map(str.rstrip, drawn.splitlines())]))


def save(schedules: Labelled, steps: int, path: Path) -> None:
    if (
        checked_choice("the output's ending", path.suffix.lower(), *_figures.ENDINGS, ".csv")
        != ".csv"
    ):
        with _figures.drawing(path, 4.3 + 0.2 * len(schedules)) as figure:
            plot(dict(schedules), steps, ax=figure.add_subplot())
        return
    places = np.arange(checked_whole("the steps in a CSV file", steps, 1, _MAX_CSV_ROWS))
    columns = [schedule(places) for _, schedule in schedules]
    names = ["lr"] if len(columns) == 1 else [f"lr_{i + 1}" for i in range(len(columns))]
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(f"step,{','.join(names)}\n")
        file.writelines(
            f"{step},{','.join(repr(float(rate)) for rate in rates)}\n"
            for step, rates in enumerate(zip(*columns, strict=True))
        )
