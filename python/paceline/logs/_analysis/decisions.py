"""The decisions that an adapter gave to its trainer's logger.

A decision is logged as several series. For a cut, `paceline/cut` holds the new rate, and names
such as `paceline/cut_step` and `paceline/cut_eval_loss` hold its details.
"""

import math
from typing import NamedTuple

from paceline._diagnosis.curve import Unit
from paceline.logs._log import Log
from paceline.logs._names import DecisionKey, decision_key

_ValuesByStep = dict[float, list[float]]


class Decision(NamedTuple):
    """Something that paceline decided in a run.

    Attributes:
        step: The step at which it was decided.
        kind: What was done, such as "cut" or "rollback".
        new_rate: The learning rate afterwards. It is NaN if a printed message does not give it.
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


class LoggedDecision(NamedTuple):
    """A decision, with its place among the log's own steps.

    Attributes:
        decision: The decision.
        run_folder: What the names of its run's series begin with.
        unit: What `decided_at`, `logged_at` and `undone_after` count.
        decided_at: The step after which it took effect.
        logged_at: The step of its row. transformers logs it with the next loss.
        undone_after: If it restored weights, the last step that it did not undo.
    """

    decision: Decision
    run_folder: str
    unit: Unit
    decided_at: float
    logged_at: float
    undone_after: float | None

    def concerns(self, name: str, unit: Unit) -> bool:
        """Whether it is of the same run as that series, and is placed on the same steps."""
        return name.startswith(self.run_folder) and unit == self.unit

    def has_undone(self, step: float) -> bool:
        """Whether it threw away the weights that the run had at that step.

        An evaluation at the decision's own step may have come after it, and so does not count.
        """
        return self.undone_after is not None and self.undone_after < step < self.decided_at


def find_decisions(log: Log, metric: str) -> list[Decision]:
    """Return the decisions of the run that `metric` belongs to, in the order of their steps."""
    own = [each.decision for each in logged_decisions(log) if metric.startswith(each.run_folder)]
    return sorted(own, key=lambda decision: decision.step)


def logged_decisions(log: Log) -> list[LoggedDecision]:
    """Return the decisions of all the log's runs."""
    keys = {}
    for name in log.names:
        key = decision_key(name)
        if key is not None and key.kind != "skipped":  # That is a count of dropped updates.
            keys[name] = key

    decisions = []
    for name, key in keys.items():
        if not key.detail:
            decisions += _decisions_of_kind(log, name, keys)
    return decisions


def _decisions_of_kind(
    log: Log, rate_name: str, keys: dict[str, DecisionKey]
) -> list[LoggedDecision]:
    """Return a decision for each value of the series `rate_name`, which holds the new rates."""
    rate_key = keys[rate_name]
    unit = log._series[rate_name].unit
    details = {
        key.detail: _values_by_step(log, name)
        for name, key in keys.items()
        if key.detail and key.prefix == rate_key.prefix and key.kind == rate_key.kind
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
            decisions.append(_make_decision(step, unit, rate_key, rate, row_details))
    return decisions


def _make_decision(
    logged_at: float, unit: Unit, key: DecisionKey, rate: float, details: dict[str, float]
) -> LoggedDecision:
    step = _to_step(details.pop("step", math.nan))
    if step is None:
        step = logged_at
    back_to = _to_step(details.pop("back_to", math.nan))
    undone = _to_step(details.pop("undone", math.nan))
    if undone is None and back_to is not None:
        undone = step - back_to
    # Any other detail is named after the metric that triggered the decision.
    metric, value = next(iter(details.items()), (None, None))
    decision = Decision(step, key.kind, rate, metric, value, back_to)

    if unit == "epochs":
        decided_at = logged_at - 0.5  # It came during its epoch, and before that one's evaluation.
        # An epoch's length is not known, so the same share of the finished epochs is undone.
        undone_after = None if undone is None else (logged_at - 1) * (1 - undone / max(step, 1))
    else:
        decided_at = min(step, logged_at)  # The plan's step may count tokens, and the log's not.
        undone_after = None if undone is None else decided_at - undone
    return LoggedDecision(decision, key.run_folder, unit, decided_at, logged_at, undone_after)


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
