"""`paceline show`: schedules, drawn in the terminal or written to a file."""

import shutil
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from paceline._core import Schedule
from paceline._plotting import outline, plot
from paceline._support.arguments import checked_whole
from paceline._support.extras import needs_extra
from paceline._support.text import escape_for_terminal
from paceline.cli._errors import Command
from paceline.cli._figures import checked_suffix, drawing
from paceline.cli._options import OUTPUT_PATH, epoch_option
from paceline.cli._plans import PlanVariables, read_schedule
from paceline.cli._wording import on_one_line, print_text

_MOST_CSV_ROWS = 10_000_000
_MARKERS = "*o+x#@%=~^"  # They tell several curves apart where there is no colour.
_FINE_MARKER = "hd"  # plotext's name for quarter blocks, with which a single curve is drawn.
# The size of a plot in the terminal, in characters.
_LEAST_WIDTH = 40
_MOST_WIDTH = 120
_HEIGHT = 20
_TICK_COUNT = 5


class _LabelledSchedule(NamedTuple):
    label: str
    schedule: Schedule


@click.command(cls=Command)
@click.argument("schedule", nargs=-1, required=True)
@click.option(
    "--steps",
    type=float,
    required=True,
    metavar="N",
    help="Show steps 0 to N - 1. A plan's `total` is N.",
)
@click.option("-o", "--output", type=OUTPUT_PATH, help="Write a .png, .svg or .csv file.")
@epoch_option
@click.option("--lr", type=float, metavar="RATE", help="A plan's `lr`.")
def show(
    schedule: tuple[str, ...],
    steps: float,
    output: Path | None,
    epoch: float | None,
    lr: float | None,
) -> None:
    """Plot schedules, or those of whole plans, in the terminal or in a file.

    The terminal shows up to ten. A CSV file has up to 10^7 rows, and the columns step and lr, or
    lr_1, lr_2 and so on. A plot of over a million steps samples them.

    \b
    Examples:
      paceline show "cosine(3e-4, 0, total, warmup=500)" "linear(3e-4, 0, total)" --steps 10000
      paceline show "0.1 ** (1 + step // 30)" --steps 90 -o rates.csv
    """
    step_count = checked_whole("steps", steps, 1)
    variables = PlanVariables(step_count, epoch, lr)
    curves = [
        _LabelledSchedule(on_one_line(text), read_schedule(text, variables)) for text in schedule
    ]
    if output is None:
        print_text(_to_text(curves, step_count))
    elif checked_suffix(output, ".csv") == ".csv":
        _write_csv([curve.schedule for curve in curves], step_count, output)
    else:
        with drawing(output, height=4.3 + 0.2 * len(curves)) as figure:
            plot(dict(curves), step_count, ax=figure.add_subplot())


def _to_text(curves: list[_LabelledSchedule], step_count: int) -> str:
    """Return a key with a line for each curve, and then the plot."""
    if len(curves) > len(_MARKERS):
        raise ValueError(f"the terminal shows at most {len(_MARKERS)} schedules. Give -o for more")
    width = min(max(shutil.get_terminal_size().columns, _LEAST_WIDTH), _MOST_WIDTH)
    if len(curves) == 1:
        markers = [_FINE_MARKER]
        key = [curves[0].label]
    else:
        markers = list(_MARKERS[: len(curves)])
        key = [f"{marker} {curve.label}" for marker, curve in zip(markers, curves, strict=True)]

    # A line that is cut short ends in three dots.
    lines = [escape_for_terminal(line, width - 3) for line in key]
    picture = _plot_in_characters([curve.schedule for curve in curves], markers, step_count, width)
    lines += [line.rstrip() for line in picture.splitlines()]
    return "\n".join(lines)


def _plot_in_characters(
    schedules: list[Schedule], markers: list[str], step_count: int, width: int
) -> str:
    with needs_extra("cli"):
        import plotext

    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(width, _HEIGHT)
    all_rates = []
    for schedule, marker in zip(schedules, markers, strict=True):
        steps, rates = outline(schedule, step_count, 2 * width)
        figure.draw(figure.signal(steps, rates, marker=marker).lines())
        all_rates += rates

    rate_ticks = np.unique(np.linspace(min(all_rates), max(all_rates), _TICK_COUNT)).tolist()
    figure.ruler("y").ticks(rate_ticks, [f"{rate:.3g}" for rate in rate_ticks])
    step_ticks = np.unique(np.linspace(0, step_count - 1, _TICK_COUNT).round()).tolist()
    figure.ruler("x").ticks(step_ticks, [f"{step:.7g}" for step in step_ticks])
    return str(plotext.uncolorize(str(figure.build())))


def _write_csv(schedules: list[Schedule], step_count: int, path: Path) -> None:
    steps = np.arange(checked_whole("the steps in a CSV file", step_count, 1, _MOST_CSV_ROWS))
    columns = [schedule(steps) for schedule in schedules]
    names = ["lr"]
    if len(columns) > 1:
        names = [f"lr_{index + 1}" for index in range(len(columns))]
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(f"step,{','.join(names)}\n")
        for step, rates in enumerate(zip(*columns, strict=True)):
            cells = ",".join(repr(float(rate)) for rate in rates)
            file.write(f"{step},{cells}\n")
