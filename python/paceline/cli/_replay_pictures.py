"""The pictures of `replay`."""

from pathlib import Path
from typing import TYPE_CHECKING

from paceline._plotting import plain
from paceline.cli import _figures
from paceline.cli._wording import place
from paceline.logs._analysis.curves import Curve
from paceline.logs._analysis.plan_replay import PlanReplay
from paceline.logs._analysis.replay import Replay

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def save_windows(curve: Curve, result: Replay, path: Path) -> None:
    with _figures.drawing(path, 5.5) as figure:
        top, marks = figure.subplots(2, sharex=True, height_ratios=[3, 1])
        _draw_main(top, curve, result)
        for row, (window, plateaus, left, *_) in enumerate(result.outcomes):
            colour = f"C{row % 10}"
            marks.plot(plateaus, [row] * len(plateaus), "|", color=colour)
            if left is not None:
                label = f"window {window}: {left:.2g} still to gain"
                _figures.mark(top, plateaus[:1], label, colour, "--")
        windows = [str(outcome.window) for outcome in result.outcomes]
        marks.set_yticks(range(len(windows)), windows, fontsize="small")
        _figures.name_steps(marks, curve.unit)
        marks.set(ylabel="fires, by window", ylim=(-0.7, len(windows) - 0.3))
        _figures.add_legend(figure)


def save_plan(curve: Curve, result: Replay, planned: PlanReplay, path: Path) -> None:
    others = planned.others[:4]
    with _figures.drawing(path, 5 + 1.5 * len(others)) as figure:
        heights = [3, *[2] * len(others), 1.5]
        panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
        _draw_main(panels[0], curve, result)
        for axes, other in zip(panels[1:], others, strict=False):
            _figures.draw_curve(axes, other, "black")
            _figures.frame(axes, [other])
            axes.set_ylabel(plain(other.name, 24))
        panels[-1].plot(*planned.rates, color="black", linewidth=1.2, drawstyle="steps-post")
        panels[-1].set_ylabel("the plan's rate")
        _figures.name_steps(panels[-1], curve.unit)
        for i, kind in enumerate(dict.fromkeys(event.kind for event in planned.events)):
            steps = [event.step for event in planned.events if event.kind == kind]
            for axes in panels:
                _figures.mark(axes, steps, kind, f"C{i % 10}", "--")
        _figures.add_legend(figure, 4)


def _draw_main(axes: "Axes", curve: Curve, result: Replay) -> None:
    _figures.draw_curve(axes, curve, "black")
    _figures.frame(axes, [curve])
    axes.set_ylabel(plain(curve.name, 36))
    if result.divergence is not None:
        onset = result.divergence.onset
        _figures.mark(axes, [onset], f"diverges at {place(onset, curve.unit)}", "red", "-")
