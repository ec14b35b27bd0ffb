"""The picture of `compare`: the runs' curves, and below them the score against the peak."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from paceline._plotting import plain
from paceline.cli._compare.advice import Advice
from paceline.cli._compare.ranking import Ranking
from paceline.cli._compare.standing import Standing
from paceline.cli._figures import (
    add_legend,
    draw_curve,
    drawing,
    label_step_axis,
    nth_colour,
    set_value_limits,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANEL_HEIGHT = 2.8  # In inches.


def save_picture(ranking: Ranking, advice: Advice | None, path: Path) -> None:
    """Draw the sweep to a .png or .svg file. A run has one colour in both panels."""
    standings = ranking.standings
    has_peaks = any(standing.peak for standing in standings)
    panel_count = 2 if has_peaks else 1
    with drawing(path, height=panel_count * _PANEL_HEIGHT + 0.6 + 0.1 * len(standings)) as figure:
        _draw_curves(figure.add_subplot(panel_count, 1, 1), standings)
        if has_peaks:
            _draw_scores(figure.add_subplot(panel_count, 1, 2), standings, advice)
        for axes in figure.axes:
            axes.set_ylabel(plain(ranking.metric, 30))
        add_legend(figure)


def _draw_curves(axes: "Axes", standings: Sequence[Standing]) -> None:
    """A dotted line leads from an unfinished curve to its forecast."""
    curves = []
    for index, standing in enumerate(standings):
        curve = standing.curve
        if curve is None:
            continue
        curves.append(curve)
        draw_curve(axes, curve, nth_colour(index), plain(standing.log, 30))
        if standing.end is not None and standing.score is not None:
            steps = [curve.step(-1), standing.end]
            values = [curve.values[-1], standing.score]
            axes.plot(steps, values, ":o", color=nth_colour(index), markevery=[1], fillstyle="none")
            curves.append(curve._replace(steps=curve.steps[-1:], values=np.array(values[-1:])))
    set_value_limits(axes, curves)
    label_step_axis(axes, curves[0].unit)


def _draw_scores(axes: "Axes", standings: Sequence[Standing], advice: Advice | None) -> None:
    """A run that diverged is a cross on the frame."""
    for index, standing in enumerate(standings):
        if standing.peak is None:
            continue
        colour = nth_colour(index)
        if standing.score is not None:
            axes.errorbar(
                standing.peak,
                standing.score,
                yerr=standing.margin,
                fmt="o",
                color=colour,
                fillstyle="full" if standing.state == "finished" else "none",
            )
        elif standing.state == "diverged":
            frame = axes.get_xaxis_transform()
            axes.plot(standing.peak, 1, "x", color=colour, transform=frame, clip_on=False)
    states = {standing.state for standing in standings}
    if states & {"forecast", "so far"}:
        axes.plot([], [], "o", color="0.4", fillstyle="none", label="forecast, or so far")
    if "diverged" in states:
        axes.plot([], [], "x", color="0.4", label="diverged")
    if advice is not None:
        label = f"{advice.action} {advice.rate:g}"
        axes.axvline(advice.rate, color="black", linestyle="--", linewidth=1, label=label)
    axes.set(xscale="log", xlabel="peak learning rate")
