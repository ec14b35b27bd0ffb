"""Choosing the series to analyse, and placing others on its steps."""

import warnings
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._support.arguments import checked_choice
from paceline._support.text import escape_for_terminal, list_names
from paceline.logs._log import Log, Unit
from paceline.logs._names import (
    by_likelihood,
    decision_key,
    epochs_among,
    higher_is_better,
    is_held_out,
    is_loss,
    is_metric,
    rates_among,
    rewards_among,
)

Mode = Literal["min", "max"]

# A rate below this share of its peak has decayed. The usual floor, a tenth, is well within it.
DECAYED = 0.15
_MOST_CANDIDATES = 5


class Curve(NamedTuple):
    name: str
    steps: NDArray[Any]
    values: NDArray[np.float64]
    unit: Unit
    mode: Mode

    @property
    def sign(self) -> int:
        """The factor that makes lower better."""
        return 1 if self.mode == "min" else -1

    def step(self, index: int) -> float:
        step: float = self.steps[index].item()
        return step

    def finite(self) -> "Curve":
        kept = np.isfinite(self.values)
        return self._replace(steps=self.steps[kept], values=self.values[kept])


class UnclearSeriesError(ValueError):
    """The names do not say which series is meant. `option` chooses one, such as `likeliest`."""

    option = ""
    likeliest: str | None = None


def choose_metric(log: Log, given: str | None) -> str:
    """The reward if there is one, or else the training loss, or else a validation metric."""
    if given is not None:
        return log._spelling_of(given)
    found = rewards_among(log.names) or log._losses or log.validation_metrics[:1]
    if len(found) == 1:
        return found[0]
    varying = [name for name in log.names if len(np.unique(log._series[name].values[:1000])) > 1]
    varying.sort(key=lambda name: -len(log._series[name].values))
    raise _unclear(log, "the loss", "--metric", len(found), found or by_likelihood(varying))


def choose_rate(log: Log, given: str | None) -> str:
    if (name := log.rate if given is None else log._spelling_of(given)) is not None:
        return name
    found = rates_among(log.names)
    others = [name for name in by_likelihood(log.names) if not is_metric(name)]
    raise _unclear(log, "the learning rate", "--column", len(found), found or others)


def _unclear(log: Log, what: str, option: str, count: int, names: list[str]) -> ValueError:
    text = f"{'several series are' if count else 'no series is'} named like {what}"
    if names:
        text += f". The likeliest are {list_names(names, _MOST_CANDIDATES)}. Choose with {option}"
    else:
        text += f". The log has {list_names(log.names, _MOST_CANDIDATES)}. {log._hint}"
    error = UnclearSeriesError(text.rstrip(". "))
    error.option, error.likeliest = option, next(iter(names), None)
    return error


def curve_of(log: Log, name: str, mode: Mode | None = None) -> Curve:
    mode = ("max" if higher_is_better(name) else "min") if mode is None else mode
    checked_choice("mode", mode, "min", "max")
    if mode == "max" and name == log.training_loss and is_loss(name):
        warnings.warn(
            f"Higher is taken to be better for the training loss, {escape_for_terminal(name)!r}. To look at "
            "another series, choose it with --metric or metric=",
            stacklevel=3,
        )
    curve = Curve(name, *log.series(name), log.unit(name), mode)
    if is_held_out(name):
        return _by_evaluation(curve)
    return _unmasked(log, curve) if name == log.training_loss else curve


def _by_evaluation(curve: Curve) -> Curve:
    """Where each step has several values, they are an evaluation's batches, and give their mean."""
    steps, which, counts = np.unique(curve.steps, return_inverse=True, return_counts=True)
    if not len(steps) or np.median(counts) < 3:
        return curve
    return curve._replace(steps=steps, values=np.bincount(which, curve.values) / counts)


def _unmasked(log: Log, loss: Curve) -> Curve:
    """transformers logs a NaN loss as 0, but not a NaN gradient norm or evaluation."""
    start = int(np.flatnonzero(loss.values).max(initial=-1)) + 1
    if start == len(loss.values):
        return loss
    for name, other in log._series.items():
        since = other.values[other.steps >= loss.steps[start]]
        was_finite = np.isfinite(other.values[:1]).any() and not decision_key(name)
        if other.unit == loss.unit and was_finite and len(since) and np.isnan(since).all():
            warnings.warn(
                f"{escape_for_terminal(loss.name)!r} ends in zeros while {escape_for_terminal(name)!r} is NaN, so they are "
                "taken as NaN: transformers logs a NaN loss as 0",
                stacklevel=4,
            )
            loss.values[start:] = np.nan
            break
    return loss


def side_curve(log: Log, name: str | None) -> Curve | None:
    """Its finite values. Nobody asked for it by name, so trouble in it costs only a warning."""
    if name is None:
        return None
    try:
        curve = curve_of(log, name).finite()
    except ValueError as error:
        warnings.warn(f"{escape_for_terminal(name)!r} is left out: {error}", stacklevel=3)
        return None
    return curve if len(curve.values) else None


def rate_curve(log: Log, name: str | None = None) -> Curve | None:
    """A bare column could be a rate, but here it is the loss."""
    if name is not None:
        return side_curve(log, log._spelling_of(name))
    return side_curve(log, None if log.rate == log.training_loss else log.rate)


def last_step(log: Log, unit: Unit) -> float:
    """Of all the series in that unit, since a closing evaluation may follow the last loss."""
    ends = [each.steps[-1:] for each in log._series.values() if each.unit == unit]
    return float(np.concatenate(ends).max(initial=0))


def warn_of_repeats(curve: Curve) -> None:
    """A run that is resumed one line back does not rewind. Many repeats are how it is logged."""
    repeats = np.flatnonzero(curve.steps[1:] == curve.steps[:-1])
    if 0 < 4 * len(repeats) < len(curve.steps) and not np.any(curve.steps % 1):
        warnings.warn(
            f"{escape_for_terminal(curve.name)!r} is logged twice at {curve.step(int(repeats[0])):,}, and both "
            "values count. If the run was resumed there, remove the earlier line",
            stacklevel=3,
        )


def steps_beside(
    log: Log, other: Curve, main: Curve, epoch: float | None = None
) -> NDArray[Any] | None:
    """The other's steps in the unit of the main curve, or None if nothing relates the two."""
    if other.unit == main.unit:  # The positions of a much rarer series are not the main one's.
        is_rare = other.unit == "positions" and 2 * (other.step(-1) + 1) <= main.step(-1) + 1
        return None if is_rare else other.steps
    if (other.unit, main.unit) != ("epochs", "steps"):
        return None
    if epoch is not None:
        # A value comes at the end of its epoch, whether they are counted from 0 or from 1.
        return np.asarray((other.steps + (other.steps[0] == 0)) * epoch)
    for name in epochs_among(log.names):
        counter = log._series[name]
        if counter.unit == "steps" and len(counter.steps) and np.all(np.diff(counter.values) >= 0):
            return counter.steps[latest(counter.values, other.steps)]
    return None


def spread_over(other: Curve, main: Curve) -> NDArray[Any]:
    """Steps of the main curve for values that are only known to have come at even intervals."""
    count = len(other.steps)
    return main.steps[(np.arange(1, count + 1) * len(main.steps) - 1) // count]


def rates_along(log: Log, rate: Curve | None, main: Curve) -> NDArray[np.float64] | None:
    """The rate in use at each value of the main curve, as a share of its peak."""
    if rate is None or rate.values.max() <= 0 or (steps := steps_beside(log, rate, main)) is None:
        return None
    shares = np.maximum(rate.values, 0) / rate.values.max()
    return np.asarray(shares[latest(steps, main.steps)])


def latest(steps: NDArray[Any], wanted: NDArray[Any]) -> NDArray[np.intp]:
    """For each wanted step, the index of the last of `steps` that is no later, or else 0."""
    return np.maximum(np.searchsorted(steps, wanted, side="right") - 1, 0)
