"""The picture of `report`: the loss, the validation metric and the rate, with the events marked.

Several runs share the panels, each in its own colour.
"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from paceline._diagnosis.curve import Curve, Unit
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
from paceline.logs import Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The roles of the panels from top to bottom, with their heights in inches.
_PANEL_HEIGHTS = {"loss": 3.0, "validation": 2.0, "rate": 1.3}
_LONGEST_AXIS_LABEL = 26  # In characters.


class _Run(NamedTuple):
    label: str
    report: Report
    colour: str


class _Panel(NamedTuple):
    """The curves of one role whose steps count the same thing, each with its run."""

    role: str
    unit: Unit
    curves: list[tuple[_Run, Curve]]


class _Events(NamedTuple):
    """The steps at which one kind of event happened, and how their lines are drawn."""

    name: str
    steps: list[float]
    colour: str
    style: str
    is_shown_in_comparison: bool = True


def save_picture(reports: dict[str, Report], path: Path) -> None:
    """Draw the reports, given by the labels of their logs, to a .png or .svg file."""
    runs = [
        _Run(label, report, nth_colour(index))
        for index, (label, report) in enumerate(reports.items())
    ]
    is_comparison = len(runs) > 1
    panels = _arrange_panels(runs)
    heights = [_PANEL_HEIGHTS[panel.role] for panel in panels]

    with drawing(path, height=sum(heights) + 1 + 0.1 * len(runs)) as figure:
        grid = figure.add_gridspec(len(panels), height_ratios=heights)
        first_axes_by_unit: dict[Unit, Axes] = {}
        for row, panel in enumerate(panels):
            axes = figure.add_subplot(grid[row], sharex=first_axes_by_unit.get(panel.unit))
            can_share_steps = panel.unit != "positions"  # Each series counts its own positions.
            if can_share_steps:
                first_axes_by_unit.setdefault(panel.unit, axes)
            _draw_panel(axes, panel, is_comparison)

            next_has_same_unit = row + 1 < len(panels) and panels[row + 1].unit == panel.unit
            if can_share_steps and next_has_same_unit:
                axes.tick_params(labelbottom=False)
            else:
                label_step_axis(axes, panel.unit)
        if not is_comparison:
            figure.suptitle(plain(runs[0].label), fontsize="medium")
        add_legend(figure, columns=2 if is_comparison else 3)


def _arrange_panels(runs: list[_Run]) -> list[_Panel]:
    """Curves whose steps count different things never share a panel."""
    panels = []
    for role in _PANEL_HEIGHTS:
        curves_by_unit: dict[Unit, list[tuple[_Run, Curve]]] = {}
        for run in runs:
            curve = _curve_in_role(run.report, role)
            if curve is not None:
                curves_by_unit.setdefault(curve.unit, []).append((run, curve))
        panels += [_Panel(role, unit, curves) for unit, curves in curves_by_unit.items()]
    return panels


def _curve_in_role(report: Report, role: str) -> Curve | None:
    if role == "loss":
        return report._curve
    if role == "rate":
        return report._rate
    validation = report._validation
    if validation is not None and validation.name == report.metric:
        return None  # It is in the top panel already.
    return validation


def _draw_panel(axes: "Axes", panel: _Panel, is_comparison: bool) -> None:
    for run, curve in panel.curves:
        report = run.report
        if panel.role == "rate":
            axes.plot(curve.steps, curve.values, color=run.colour, linewidth=LINE_WIDTH)
        else:
            draw_curve(axes, curve, run.colour, plain(run.label, 45) if is_comparison else None)

        # The events are at the steps of the loss, which another curve may not share.
        has_steps_of_loss = curve.unit == report.unit and curve.unit != "positions"
        if panel.role == "loss" or has_steps_of_loss:
            if is_comparison:
                _mark_events_in_comparison(axes, run)
            else:
                _mark_events(axes, report)
        _mark_best(axes, curve, report, is_comparison)
        if panel.role == "rate" and not is_comparison and report.nearest_schedule is not None:
            steps = _as_list(report.nearest_schedule.leaves_at)
            mark_steps(axes, steps, "the rate leaves its schedule", "C5", "--")

    if panel.role != "rate":
        set_value_limits(axes, [curve for _, curve in panel.curves])
    axes.set_ylabel(_axis_label(panel))


def _axis_label(panel: _Panel) -> str:
    if panel.role == "rate":
        return "learning rate"
    names = sorted({curve.name for _, curve in panel.curves})
    label = ", ".join(names)
    if len(names) > 1 and len(label) > _LONGEST_AXIS_LABEL:
        return f"{panel.role} (as each logs it)"
    return plain(label, _LONGEST_AXIS_LABEL)


def _list_events(report: Report) -> list[_Events]:
    """Return the kinds of event that the run has had."""
    setbacks = [episode.onset for episode in report.divergences if episode.recovered]
    nonfinite = _as_list(report.first_nonfinite)
    rollbacks: list[float] = [math.ceil(rollback.decided_at) for rollback in report._rollbacks]
    kinds = [
        _Events("spike", report.spikes, "C1", ":"),
        _Events("setback", setbacks, "C4", "-."),
        _Events("divergence", _as_list(report.diverged_at), "C3", "-"),
        # In its run's colour, this could not be told from a spike.
        _Events("first non-finite value", nonfinite, "black", ":", is_shown_in_comparison=False),
        _Events("rollback", rollbacks, "C9", "-", is_shown_in_comparison=False),
        _Events("plateau", _as_list(report.plateau_at), "C2", "--"),
    ]
    return [events for events in kinds if events.steps]


def _mark_events(axes: "Axes", report: Report) -> None:
    for events in _list_events(report):
        if len(events.steps) == 1:
            label = f"{events.name} at {format_step(events.steps[0], report.unit)}"
        else:
            label = f"{events.name}s"
        mark_steps(axes, events.steps, label, events.colour, events.style)


def _mark_events_in_comparison(axes: "Axes", run: _Run) -> None:
    """An event has its run's colour, and an empty grey line puts its dashes in the legend."""
    for events in _list_events(run.report):
        if events.is_shown_in_comparison:
            mark_steps(axes, events.steps, None, run.colour, events.style)
            axes.plot([], [], color="0.4", linestyle=events.style, linewidth=1, label=events.name)


def _mark_best(axes: "Axes", curve: Curve, report: Report, is_comparison: bool) -> None:
    best = report.best
    if best is None or curve.name != best.metric:
        return
    label = "best"
    if not is_comparison:
        label += f": {best.value:.4g} at {format_step(best.step, best.unit)}"
    axes.plot(best.step, best.value, "*", color="black", markersize=9, label=label)


def _as_list(step: float | None) -> list[float]:
    return [] if step is None else [step]
