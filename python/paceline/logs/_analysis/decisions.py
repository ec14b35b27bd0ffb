"""The decisions that an adapter gave to its trainer's logger.

A decision is logged as several series. For a cut, `paceline/cut` holds the new rate, and names
such as `paceline/cut_step` and `paceline/cut_eval_loss` hold its details.
"""

import math
from typing import NamedTuple

from paceline.logs._log import Log
from paceline.logs._names import DecisionKey, decision_key

_ValuesByStep = dict[float, list[float]]


class Decision(NamedTuple):
    """Something that paceline decided in a run.

    Attributes:
        step: The step at which it was decided.
        kind: What was done, such as "cut" or "rollback".
        new_rate: The learning rate afterwards.
        metric: The metric that triggered it. It is None for an order or a deadline.
        value: That metric's value.
        back_to: The update that a rollback went back to.
    """

    step: float
    kind: str
    new_rate: float
    metric: str | None
    value: float | None
    back_to: float | None


def find_decisions(log: Log, metric: str) -> list[Decision]:
    """Return the decisions of the run that `metric` belongs to, in the order of their steps."""
    keys = {}
    for name in log.names:
        key = decision_key(name)
        if key is not None and key.kind != "skipped":  # That is a count of dropped updates.
            keys[name] = key

    decisions = []
    for name, key in keys.items():
        # transformers puts "train/" before its tags. Anything before that is a run's folder.
        run_folder = key.prefix.removesuffix("train/")
        if not key.detail and metric.startswith(run_folder):
            decisions += _decisions_of_kind(log, name, keys)
    return sorted(decisions, key=lambda decision: decision.step)


def _decisions_of_kind(log: Log, rate_name: str, keys: dict[str, DecisionKey]) -> list[Decision]:
    """Return a decision for each value of the series `rate_name`, which holds the new rates."""
    prefix, kind, _ = keys[rate_name]
    details = {
        key.detail: _values_by_step(log, name)
        for name, key in keys.items()
        if key.detail and key.prefix == prefix and key.kind == kind
    }
    decisions = []
    for step, rates in _values_by_step(log, rate_name).items():
        # Where rows share a step, a detail that only some of them have cannot be matched to a row.
        complete_details = {
            detail: values_by_step[step]
            for detail, values_by_step in details.items()
            if len(values_by_step.get(step, ())) == len(rates)
        }
        for row, rate in enumerate(rates):
            row_details = {detail: values[row] for detail, values in complete_details.items()}
            decisions.append(_make_decision(step, kind, rate, row_details))
    return decisions


def _make_decision(logged_at: float, kind: str, rate: float, details: dict[str, float]) -> Decision:
    step = _to_step(details.pop("step", math.nan))
    back_to = _to_step(details.pop("back_to", math.nan))
    # Any other detail is named after the metric that triggered the decision.
    metric, value = next(iter(details.items()), (None, None))
    return Decision(logged_at if step is None else step, kind, rate, metric, value, back_to)


def _to_step(value: float) -> float | None:
    if not math.isfinite(value):
        return None
    return int(value) if value.is_integer() else value


def _values_by_step(log: Log, name: str) -> _ValuesByStep:
    """A series that could not be read gives no values."""
    series = log._series[name]
    if series.trouble:
        return {}
    values_by_step: _ValuesByStep = {}
    for step, value in zip(series.steps.tolist(), series.values.tolist(), strict=True):
        values_by_step.setdefault(step, []).append(value)
    return values_by_step
