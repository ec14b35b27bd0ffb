"""The decisions that an adapter gave to its trainer's logger."""

import math
from typing import NamedTuple

from paceline.logs._log import Log
from paceline.logs._names import decision_key


class Decision(NamedTuple):
    step: float
    kind: str
    new_rate: float
    metric: str | None  # What set it off. None for an order or a deadline.
    value: float | None
    back_to: float | None  # The update that a rollback went back to.


def decisions_in(log: Log, metric: str) -> list[Decision]:
    """Those of the run that `metric` belongs to, in the order of their steps."""
    found = []
    keys = {name: key for name in log.names if (key := decision_key(name))}
    for name, key in keys.items():
        # transformers puts "train/" before its tags. Anything before that is a run's folder.
        if key.detail or not metric.startswith(key.prefix.removesuffix("train/")):
            continue
        details = {
            other.detail: _by_step(log, other_name)
            for other_name, other in keys.items()
            if other.detail and (other.prefix, other.kind) == (key.prefix, key.kind)
        }
        for step, rates in _by_step(log, name).items():
            # Where rows share a step, a detail that only some of them have cannot be placed.
            known = {d: v[step] for d, v in details.items() if len(v.get(step, ())) == len(rates)}
            for i, rate in enumerate(rates):
                found.append(_decision(step, key.kind, rate, {d: v[i] for d, v in known.items()}))
    return sorted(found, key=lambda each: each.step)


def _decision(logged_at: float, kind: str, rate: float, details: dict[str, float]) -> Decision:
    step, back_to = (_count(details.pop(name, math.nan)) for name in ("step", "back_to"))
    metric, value = next(iter(details.items()), (None, None))
    return Decision(logged_at if step is None else step, kind, rate, metric, value, back_to)


def _count(value: float) -> float | None:
    if not math.isfinite(value):
        return None
    return int(value) if value.is_integer() else value


def _by_step(log: Log, name: str) -> dict[float, list[float]]:
    grouped: dict[float, list[float]] = {}
    series = log._series[name]
    if not series.trouble:
        for step, value in zip(series.steps.tolist(), series.values.tolist(), strict=True):
            grouped.setdefault(step, []).append(value)
    return grouped
