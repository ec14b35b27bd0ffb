"""What a plan's rules would have done, had they been given a log's values.

Each value is given to the plan at its logged step. A schedule and an action count those steps,
while a window or a patience counts logged values. A metric that is logged by epoch, beside a loss
that is logged by step, is placed by the length of an epoch, or else spread evenly over the run. A
rollback does not mend a log, so its rule may fire again on the same trouble.
"""

import warnings
from typing import NamedTuple, cast

import numpy as np

from paceline._core import Controller, ControllerHandle
from paceline._diagnosis.curve import Curve, Floats, Steps
from paceline._support.text import escape_for_terminal
from paceline.logs._analysis.curves import convert_steps, read_curve, spread_evenly
from paceline.logs._log import Log


class ReplayedEvent(NamedTuple):
    """An event of the controller's, at the logged step of the value that caused it."""

    step: float
    kind: str
    metric: str | None
    value: float | None
    old_rate: float
    new_rate: float


class PlanReplay(NamedTuple):
    """What a plan did on a log, up to where it stops."""

    events: list[ReplayedEvent]
    steps: Steps  # The step of each value that the plan was given.
    rates: Floats  # The plan's rate after each of those values.
    other_curves: list[Curve]  # The other series that it watched, on the main curve's steps.


def replay_plan(
    log: Log, main: Curve, plan: Controller, steps_per_epoch: float | None
) -> PlanReplay:
    """Give the plan each logged value at its logged step.

    Args:
        log: The log, from which the other metrics that the rules watch are taken.
        main: The curve that the rules see as "loss".
        plan: The plan. Its state is changed.
        steps_per_epoch: It places a metric that is logged by epoch among the main curve's steps.
    """
    _warn_of_mismatches(plan, main)
    curves = {"loss": main}
    for name in plan.metrics:
        if name != "loss":
            curves[name] = _read_watched_curve(log, name, main, steps_per_epoch)

    names = [name for name, curve in curves.items() for _ in curve.steps]
    all_steps = np.concatenate([curve.steps for curve in curves.values()])
    values = np.concatenate([curve.values for curve in curves.values()]).tolist()
    # The sort is stable, so on one step the loss comes before an evaluation.
    order = np.argsort(all_steps, kind="stable")
    steps = cast(Steps, all_steps[order])

    handle = ControllerHandle(plan)
    events = []
    rates = []
    for index, step in zip(order.tolist(), steps.tolist(), strict=True):
        handle.seek(max(int(step), 0))
        if not plan.stopped:
            if names[index] == "loss":
                handle.advance(values[index], 0)  # `seek` has moved the step already.
            else:
                plan.observe(names[index], values[index])
        rates.append(plan.rate)
        if handle.has_news:
            events += _take_events(plan, handle, step)
        if plan.stopped:
            break

    other_curves = [curve for curve in curves.values() if curve.name != main.name]
    return PlanReplay(events, steps[: len(rates)], np.array(rates), other_curves)


def _take_events(plan: Controller, handle: ControllerHandle, step: float) -> list[ReplayedEvent]:
    """Return the plan's new events, and turn its notices into warnings."""
    plan.take_rollback()  # A log has no weights to restore, so the request is dropped.
    events = [
        ReplayedEvent(step, event.kind, event.metric, event.value, event.old_rate, event.new_rate)
        for event in handle.take_events()
    ]
    for notice in handle.take_notices():
        warnings.warn(notice, stacklevel=3)
    return events


def _read_watched_curve(log: Log, name: str, main: Curve, steps_per_epoch: float | None) -> Curve:
    """Return the series that a rule names, on the main curve's steps."""
    try:
        curve = read_curve(log, log._full_name(name))
    except ValueError as error:
        raise ValueError(f"a rule watches {escape_for_terminal(name)!r}, but {error}") from None
    steps = convert_steps(log, curve, main, steps_per_epoch)
    if steps is None:
        advice = ". Give --epoch to place them" if curve.unit == "epochs" else ""
        warnings.warn(
            f"{escape_for_terminal(curve.name)!r} counts its own {curve.unit}, not the {main.unit} "
            f"of {escape_for_terminal(main.name)!r}, so its values are spread evenly over the "
            f"run{advice}",
            stacklevel=3,
        )
        steps = spread_evenly(curve, main)
    return curve._replace(steps=steps, unit=main.unit)


def _warn_of_mismatches(plan: Controller, main: Curve) -> None:
    """Warn where the plan and the log do not suit each other."""
    if np.any(main.steps % 1):
        warnings.warn(
            f"A plan's steps are whole, so this log's fractional {main.unit} are rounded down for "
            "it. Its rules see every value, but its rate is that of the whole number",
            stacklevel=3,
        )
    if ControllerHandle(plan).is_search:
        warnings.warn(
            "auto looks for its peak in how the loss answers its own rates, which a log cannot "
            "show. The peak in this replay means little",
            stacklevel=3,
        )
    better = "higher" if main.mode == "max" else "lower"
    for rule in plan.rules:
        if rule.metric == "loss" and getattr(rule.detector, "mode", main.mode) != main.mode:
            warnings.warn(
                f"{better} is better for {escape_for_terminal(main.name)!r}, but "
                f"{escape_for_terminal(repr(rule), 200)} takes the opposite. Give its detector "
                f"mode={main.mode!r}",
                stacklevel=3,
            )
