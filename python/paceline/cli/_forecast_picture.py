"""The picture of `forecast`: the loss so far, and each future with its band and its rate."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from paceline._forecast.bins import SKIPPED
from paceline._plotting import plain
from paceline.cli import _figures
from paceline.cli._forecast_output import described
from paceline.logs._analysis.forecast import LoggedRun, Question

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def save(run: LoggedRun, questions: list[Question], path: Path) -> None:
    with _figures.drawing(path, 5 + 0.2 * len(questions)) as figure:
        draw(figure, run, questions)
        _figures.add_legend(figure, 2)


def draw(figure: "Figure", run: LoggedRun, questions: list[Question]) -> None:
    losses, rates = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    curve = run.curve.finite()
    _figures.draw_curve(losses, curve, "0.2", "so far")
    fitted = curve.values[curve.steps >= SKIPPED * run.now]
    ends = list(np.quantile(fitted, [0.005, 0.995]))
    for i, question in enumerate(questions):
        colour, band = f"C{i % 10}", run.forecaster.band(question.rate_at, question.total)
        is_guess = run.forecaster.forecast(question.rate_at, question.total).is_guess
        label = plain(described(run, question), 50) + " (a guess)" * is_guess
        losses.fill_between(band.steps, band.low, band.high, color=colour, alpha=0.18, linewidth=0)
        losses.plot(band.steps, band.loss, "--" if is_guess else "-", color=colour, label=label)
        losses.plot(question.total, band.loss[-1], "o", color=colour, markersize=4)
        steps = np.linspace(0, question.total, 1000)
        rates.plot(steps, question.rate_at(steps), color=colour, linewidth=1.2)
        ends += [band.low.min(), band.high.max()]
    steps = np.linspace(0, run.now, 1000)
    rates.plot(steps, run.used(steps), color="0.2", linewidth=1.2)
    span = max(ends) - min(ends)
    losses.set(ylabel=plain(curve.name, 26), ylim=(min(ends) - span / 20, max(ends) + span / 5))
    rates.set_ylabel("learning rate")
    _figures.name_steps(rates, curve.unit)
