"""The picture of `forecast`: the loss so far, and each future with its band and its rate."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from paceline._diagnosis.bins import EARLY_SHARE
from paceline._plotting import plain
from paceline.cli._figures import (
    LINE_WIDTH,
    add_legend,
    draw_curve,
    drawing,
    label_step_axis,
    nth_colour,
)
from paceline.cli._forecast.text import Answer, describe_plan
from paceline.forecasting._forecaster import Band
from paceline.forecasting._rates import RateFunction
from paceline.logs._analysis.forecast import LoggedRun

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PAST_COLOUR = "0.2"  # Dark grey.
_RATE_POINTS = 1000


def save_picture(run: LoggedRun, answers: list[Answer], path: Path) -> None:
    """Draw the forecasts to a .png or .svg file."""
    with drawing(path, height=5 + 0.2 * len(answers)) as figure:
        draw_forecasts(figure, run, answers)
        add_legend(figure, columns=2)


def draw_forecasts(figure: "Figure", run: LoggedRun, answers: list[Answer]) -> None:
    """Add a panel of losses and a panel of rates to an empty figure."""
    loss_axes, rate_axes = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    curve = run.curve.finite()
    draw_curve(loss_axes, curve, _PAST_COLOUR, "so far")
    # The panel shows the losses that were fitted, without their outliers, and every band.
    fitted_losses = curve.values[curve.steps >= EARLY_SHARE * run.last_step]
    lowest, highest = np.quantile(fitted_losses, [0.005, 0.995])

    for index, answer in enumerate(answers):
        question = answer.question
        band = run.forecaster.band(question.rate_at, question.total)
        label = plain(describe_plan(run, question), 50)
        _draw_band(loss_axes, band, nth_colour(index), label, answer.forecast.is_guess)
        _draw_rates(rate_axes, question.rate_at, question.total, nth_colour(index))
        lowest = min(lowest, band.low.min())
        highest = max(highest, band.high.max())
    _draw_rates(rate_axes, run.used, run.last_step, _PAST_COLOUR)

    span = highest - lowest
    loss_axes.set(ylabel=plain(curve.name, 26), ylim=(lowest - span / 20, highest + span / 5))
    rate_axes.set_ylabel("learning rate")
    label_step_axis(rate_axes, curve.unit)


def _draw_band(axes: "Axes", band: Band, colour: str, label: str, is_guess: bool) -> None:
    axes.fill_between(band.steps, band.low, band.high, color=colour, alpha=0.18, linewidth=0)
    if is_guess:
        axes.plot(band.steps, band.loss, "--", color=colour, label=f"{label} (a guess)")
    else:
        axes.plot(band.steps, band.loss, "-", color=colour, label=label)
    axes.plot(band.steps[-1], band.loss[-1], "o", color=colour, markersize=4)


def _draw_rates(axes: "Axes", rate_at: RateFunction, end: float, colour: str) -> None:
    steps = np.linspace(0, end, _RATE_POINTS, dtype=np.float64)
    axes.plot(steps, rate_at(steps), color=colour, linewidth=LINE_WIDTH)
