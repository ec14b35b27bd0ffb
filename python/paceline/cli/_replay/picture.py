"""The pictures of `replay`."""

from pathlib import Path
from typing import TYPE_CHECKING

from paceline._diagnosis.curve import Curve
from paceline._plotting import plain
from paceline.cli._figures import (
    LINE_WIDTH,
    add_legend,
    draw_curve,
    drawing,
    label_step_axis,
    mark_steps,
    nth_colour,
    set_value_limits,
)
from paceline.cli._wording import format_step
from paceline.logs._analysis.plan_replay import PlanReplay
from paceline.logs._analysis.replay import Replay

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_OTHER_CURVES = 4  # Of the other metrics that a plan watches, this many get a panel.


def save_windows_picture(curve: Curve, result: Replay, path: Path) -> None:
    """Draw the curve with each window's first firing, and below it a row of all its firings."""
    with drawing(path, height=5.5) as figure:
        curve_axes, firing_axes = figure.subplots(2, sharex=True, height_ratios=[3, 1])
        _draw_main_curve(curve_axes, curve, result)
        for row, outcome in enumerate(result.outcomes):
            colour = nth_colour(row)
            firing_axes.plot(outcome.plateaus, [row] * len(outcome.plateaus), "|", color=colour)
            if outcome.left_to_gain is not None:
                label = f"window {outcome.window}: {outcome.left_to_gain:.2g} still to gain"
                mark_steps(curve_axes, outcome.plateaus[:1], label, colour, "--")

        windows = [str(outcome.window) for outcome in result.outcomes]
        firing_axes.set_yticks(range(len(windows)), windows, fontsize="small")
        label_step_axis(firing_axes, curve.unit)
        firing_axes.set(ylabel="fires, by window", ylim=(-0.7, len(windows) - 0.3))
        add_legend(figure)


def save_plan_picture(curve: Curve, result: Replay, plan_result: PlanReplay, path: Path) -> None:
    """Draw the curve, the other watched metrics and the plan's rate, with its events across all."""
    other_curves = plan_result.other_curves[:_MOST_OTHER_CURVES]
    with drawing(path, height=5 + 1.5 * len(other_curves)) as figure:
        heights = [3, *(2 for _ in other_curves), 1.5]
        panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
        main_axes, *other_axes, rate_axes = panels

        _draw_main_curve(main_axes, curve, result)
        for axes, other in zip(other_axes, other_curves, strict=True):
            draw_curve(axes, other, "black")
            set_value_limits(axes, [other])
            axes.set_ylabel(plain(other.name, 24))
        rate_axes.plot(
            plan_result.steps,
            plan_result.rates,
            color="black",
            linewidth=LINE_WIDTH,
            drawstyle="steps-post",
        )
        rate_axes.set_ylabel("the plan's rate")
        label_step_axis(rate_axes, curve.unit)

        steps_by_kind: dict[str, list[float]] = {}
        for event in plan_result.events:
            steps_by_kind.setdefault(event.kind, []).append(event.step)
        for index, (kind, steps) in enumerate(steps_by_kind.items()):
            for axes in panels:
                mark_steps(axes, steps, kind, nth_colour(index), "--")
        add_legend(figure, columns=4)


def _draw_main_curve(axes: "Axes", curve: Curve, result: Replay) -> None:
    draw_curve(axes, curve, "black")
    set_value_limits(axes, [curve])
    axes.set_ylabel(plain(curve.name, 36))
    if result.divergence is not None:
        onset = result.divergence.onset
        mark_steps(axes, [onset], f"diverges at {format_step(onset, curve.unit)}", "red", "-")
