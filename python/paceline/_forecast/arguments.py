"""Checking what a forecast is given."""

from typing import Any

import numpy as np

from paceline._core import Controller, Schedule, constant
from paceline._forecast.rates import Floats
from paceline._support.arguments import checked_in_range, checked_positive, is_number
from paceline.parsing import parse_plan

_MOST_LOSSES = 100_000  # A longer run is sampled evenly, so that the time has a bound.
_LAST_STEP = 2**53


def checked_total(total: object) -> float:
    return checked_in_range(
        "forecast: total", checked_positive("forecast: total", total), 0, _LAST_STEP
    )


def schedule_of(
    name: str, given: object, total: float | None, peak: float | None = None
) -> Schedule:
    """Of a controller, this is the schedule alone, as if no rule fired."""
    if isinstance(given, str):
        given = parse_plan(given, total=total, lr=peak)
    if isinstance(given, Controller):
        if repr(given).startswith("auto("):
            raise ValueError(
                f"forecast: {name} cannot be auto, which finds its schedule as it runs. Give the "
                "rates that it used, as piecewise(zip(steps, rates))"
            )
        return given.schedule
    if isinstance(given, Schedule):
        return given
    if is_number(given) and np.ndim(given) == 0:  # type: ignore[arg-type]
        return constant(checked_positive(f"forecast: {name}", given))
    raise TypeError(
        f"forecast: {name} must be a schedule, a plan, their text or a number, got "
        f"{type(given).__name__}. For logged rates, give piecewise(zip(steps, rates))"
    )


def checked_curve(steps: Any, losses: Any) -> tuple[Floats, Floats]:
    try:
        counts = len(steps), len(losses)
        stride = counts[0] // _MOST_LOSSES + 1
        kept = slice((counts[0] - 1) % stride, None, stride)  # The last one is among them.
        steps, losses = (np.asarray(each[kept], np.float64) for each in (steps, losses))
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"forecast: steps and losses must be lists of numbers: {error}") from None
    if counts[0] != counts[1] or steps.ndim != 1 or losses.ndim != 1:
        shapes = (counts[0], *steps.shape[1:]), (counts[1], *losses.shape[1:])
        raise ValueError(
            "forecast: steps and losses must be flat and equally long, got the shapes "
            f"{shapes[0]} and {shapes[1]}"
        )
    is_sound = (steps >= np.append(0, steps[:-1])) & (steps <= _LAST_STEP)
    if not is_sound.all():
        raise ValueError(
            "forecast: steps must be finite, 0 or more, and in order, got "
            f"{steps[~is_sound][0]:g} at index {kept.start + stride * int(is_sound.argmin())}"
        )
    return steps, losses
