"""Plots, in the terminal and in files."""

import io
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from paceline._arguments import one_of, whole
from paceline._core import Schedule
from paceline._extras import needs_extra
from paceline._plotting import outline, plot
from paceline._text import inert
from paceline.logs._analysis.replay import Replay

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_CSV_ROWS = 10_000_000
_PICTURES = (".png", ".svg")


def schedule_as_text(schedule: Schedule, steps: int) -> str:
    with needs_extra("cli"):
        import plotext

    width = min(max(shutil.get_terminal_size().columns, 40), 120)
    places, values = outline(schedule, steps, 2 * width)
    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(width, 20)
    figure.draw(figure.signal(places, values).lines())
    heights = np.unique(np.linspace(min(values), max(values), 5)).tolist()
    figure.ruler("y").ticks(heights, [f"{height:.3g}" for height in heights])
    marks = np.unique(np.linspace(0, places[-1], 5).round()).tolist()
    figure.ruler("x").ticks(marks, [f"{mark:.7g}" for mark in marks])
    drawn = plotext.uncolorize(str(figure.build()))
    text = "\n".join([inert(repr(schedule), width), *map(str.rstrip, drawn.splitlines())])
    encoding = sys.stdout.encoding or "utf-8"  # An old console gets "?" for the blocks.
    return text.encode(encoding, "replace").decode(encoding)


def save_schedule(schedule: Schedule, steps: int, path: Path) -> None:
    if one_of("the output's ending", path.suffix.lower(), *_PICTURES, ".csv") != ".csv":
        figure = _new_figure()
        plot(schedule, steps, ax=figure.add_subplot())
        return _save(figure, path)
    rates = schedule(np.arange(whole("the steps in a CSV file", steps, 1, _MAX_CSV_ROWS)))
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write("step,lr\n")
        file.writelines(f"{step},{float(rate)!r}\n" for step, rate in enumerate(rates))
    return None


def save_replay(
    metric: str, steps: NDArray[Any], losses: NDArray[np.float64], result: Replay, path: Path
) -> None:
    one_of("the output's ending", path.suffix.lower(), *_PICTURES)
    figure = _new_figure()
    curve, marks = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    curve.plot(steps, losses, color="0.8", linewidth=0.5, rasterized=True, label="logged")
    curve.plot(*result.smoothed, color="black", linewidth=1.2, label="smoothed")
    # The first, steep losses and any spikes would flatten the part that matters.
    settled = losses[np.isfinite(losses)]
    low, high = np.quantile(settled[len(settled) // 20 :], [0.001, 0.995])
    if high > low:
        curve.set_ylim(low - 0.05 * (high - low), high + 0.1 * (high - low))
    for row, (window, plateaus, left) in enumerate(result.outcomes):
        colour = f"C{row % 10}"
        marks.plot(plateaus, [row] * len(plateaus), "|", color=colour)
        if left is not None:
            label = f"window {window}: {left:.2g} still to gain"
            curve.axvline(plateaus[0], color=colour, linestyle="--", linewidth=1, label=label)
    curve.set_ylabel(inert(metric), parse_math=False)
    curve.legend(loc="upper right", fontsize="small", framealpha=1)
    windows = [str(outcome.window) for outcome in result.outcomes]
    marks.set_yticks(range(len(windows)), windows, fontsize="small")
    marks.set(xlabel="step", ylabel="fires, by window", ylim=(-0.7, len(windows) - 0.3))
    _save(figure, path)


def _new_figure() -> "Figure":
    with needs_extra("cli"):
        from matplotlib.figure import Figure

    return Figure(figsize=(8, 4.5), layout="constrained")


def _save(figure: "Figure", path: Path) -> None:
    picture = io.BytesIO()  # Drawn first, so that a failure leaves an old file whole.
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=110)
    path.write_bytes(picture.getvalue())
