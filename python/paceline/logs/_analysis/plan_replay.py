"""What a plan's rules would have done, had they been given a log's values."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._core import Controller, ControllerHandle
from paceline._support.text import escape_for_terminal
from paceline.logs._analysis import curves
from paceline.logs._analysis.curves import Curve
from paceline.logs._log import Log


class Happening(NamedTuple):
    """An event of the controller's, at the logged step of the value that caused it."""

    step: float
    kind: str
    metric: str | None
    value: float | None
    old_rate: float
    new_rate: float


class PlanReplay(NamedTuple):
    events: list[Happening]
    rates: tuple[NDArray[Any], NDArray[np.float64]]  # The plan's, up to where it stops.
    others: list[Curve]  # The other series that it watched, on the main curve's steps.


def replay_plan(log: Log, main: Curve, plan: Controller, epoch: float | None) -> PlanReplay:
    """The main curve stands for "loss". Each value is given at its logged step."""
    _warn_of_misfits(plan, main)
    watched = {name: _placed(log, name, main, epoch) for name in plan.metrics if name != "loss"}
    sources = {"loss": main, **watched}
    names = [name for name, curve in sources.items() for _ in curve.steps]
    steps = np.concatenate([curve.steps for curve in sources.values()])
    values = np.concatenate([curve.values for curve in sources.values()]).tolist()
    order = np.argsort(steps, kind="stable")  # On one step, the loss comes before an evaluation.

    handle, events, rates = ControllerHandle(plan), [], []
    for i, step in zip(order.tolist(), steps[order].tolist(), strict=True):
        handle.seek(max(int(step), 0))
        if not plan.stopped and names[i] == "loss":
            handle.advance(values[i], 0)
        elif not plan.stopped:
            plan.observe(names[i], values[i])
        rates.append(plan.rate)
        if handle.has_news:
            plan.take_rollback()  # A log has no weights to restore, and goes on as it went.
            events += [Happening(step, *event[1:]) for event in handle.take_events()]
            for notice in handle.take_notices():
                warnings.warn(notice, stacklevel=2)
        if plan.stopped:
            break
    planned = steps[order][: len(rates)], np.array(rates)
    return PlanReplay(events, planned, [c for c in watched.values() if c.name != main.name])


def _placed(log: Log, name: str, main: Curve, epoch: float | None) -> Curve:
    try:
        curve = curves.curve_of(log, log._spelling_of(name))
    except ValueError as error:
        raise ValueError(f"a rule watches {escape_for_terminal(name)!r}, but {error}") from None
    if (steps := curves.steps_beside(log, curve, main, epoch)) is None:
        warnings.warn(
            f"{escape_for_terminal(curve.name)!r} counts its own {curve.unit}, not the {main.unit} of "
            f"{escape_for_terminal(main.name)!r}, so its values are spread evenly over the run"
            + (". Give --epoch to place them" if curve.unit == "epochs" else ""),
            stacklevel=3,
        )
        steps = curves.spread_over(curve, main)
    return curve._replace(steps=steps, unit=main.unit)


def _warn_of_misfits(plan: Controller, main: Curve) -> None:
    if np.any(main.steps % 1):
        warnings.warn(
            f"A plan's steps are whole, so this log's fractional {main.unit} are rounded down for "
            "it. Its rules see every value, but its rate is that of the whole number",
            stacklevel=3,
        )
    if is_search(plan):
        warnings.warn(
            "auto looks for its peak in how the loss answers its own rates, which a log cannot "
            "show. The peak in this replay means little",
            stacklevel=3,
        )
    for rule in plan.rules:
        if rule.metric == "loss" and getattr(rule.detector, "mode", main.mode) != main.mode:
            warnings.warn(
                f"{'higher' if main.mode == 'max' else 'lower'} is better for "
                f"{escape_for_terminal(main.name)!r}, but {escape_for_terminal(repr(rule), 200)} takes the opposite. Give its "
                f"detector mode={main.mode!r}",
                stacklevel=3,
            )


def is_search(plan: Controller) -> bool:
    """Whether its schedule is only found as it runs."""
    return repr(plan).startswith("auto(")
