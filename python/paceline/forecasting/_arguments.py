"""Checking the arguments of a forecast."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from paceline._core import Controller, ControllerHandle, Schedule, constant
from paceline._diagnosis.curve import Floats
from paceline._support.arguments import checked_in_range, checked_positive, is_number
from paceline.parsing import parse_plan

Numbers = Sequence[float] | NDArray[np.generic]

_MOST_LOSSES = 100_000  # A longer run is sampled evenly, so that a forecast's time has a bound.
_LARGEST_STEP = 2**53  # A float holds every whole number up to this.
# These events change the rates that follow them, even if the very next rate stays as it was.
_GRADUAL_EVENTS = ("anneal", "deadline")


def checked_total(total: object) -> float:
    """Return the step to forecast as a float, or raise if it is not a positive number."""
    positive = checked_positive("forecast: total", total)
    return checked_in_range("forecast: total", positive, 0, _LARGEST_STEP)


def steps_per_update(by: float | None, used: object) -> float:
    """Return `by`. It defaults to 1, unless `used` is a run whose steps are not its updates."""
    if by is not None:
        return checked_positive("forecast: by", by)
    if isinstance(used, Controller) and used.updates > 0 and used.step != used.updates:
        raise ValueError(
            f"forecast: used is at step {used.step:,} after {used.updates:,} updates. If its steps "
            f"count tokens or samples, give by={used.step / used.updates:g}. If it was moved to "
            "that step, give by=1"
        )
    return 1


def schedule_that_was_used(used: object, total: float | None) -> Schedule:
    """As `to_schedule`, but it refuses a run whose rates were not those of its schedule."""
    schedule = to_schedule("used", used, total)
    events = used.events if isinstance(used, Controller) else []
    for event in events:
        if event.new_rate != event.old_rate or event.kind in _GRADUAL_EVENTS:
            raise ValueError(
                f"forecast: used left its schedule at step {event.step:,} ({event.kind}). Give the "
                "rates that the run had, as piecewise(zip(steps, rates))"
            )
    return schedule


def to_schedule(
    name: str, given: object, total: float | None, peak: float | None = None
) -> Schedule:
    """Turn a schedule, a controller, their text or a number into a schedule.

    A controller gives its schedule alone, as if no rule fired.

    Args:
        name: The argument's name, for messages.
        given: What the user passed.
        total: The value of `total` in a text.
        peak: The value of `lr` in a text.
    """
    if isinstance(given, str):
        given = parse_plan(given, total=total, lr=peak)
    if isinstance(given, Controller):
        if ControllerHandle(given).is_search:
            raise ValueError(
                f"forecast: {name} cannot be auto, which finds its schedule as it runs. Give the "
                "rates that it used, as piecewise(zip(steps, rates))"
            )
        return given.schedule
    if isinstance(given, Schedule):
        return given
    if is_number(given) and getattr(given, "ndim", 0) == 0:
        return constant(checked_positive(f"forecast: {name}", given))
    raise TypeError(
        f"forecast: {name} must be a schedule, a plan, their text or a number, got "
        f"{type(given).__name__}. For logged rates, give piecewise(zip(steps, rates))"
    )


def checked_curve(steps: Numbers, losses: Numbers) -> tuple[Floats, Floats]:
    """Return the steps and the losses as arrays. A long run is sampled, up to its last loss."""
    try:
        step_count = len(steps)
        loss_count = len(losses)
        stride = step_count // _MOST_LOSSES + 1
        first_index = (step_count - 1) % stride
        # The samples are made contiguous, since a strided view is slow on every later pass.
        sampled_steps = np.asarray(steps[first_index::stride], np.float64, order="C")
        sampled_losses = np.asarray(losses[first_index::stride], np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"forecast: steps and losses must be lists of numbers: {error}") from None

    if step_count != loss_count or sampled_steps.ndim != 1 or sampled_losses.ndim != 1:
        steps_shape = (step_count, *sampled_steps.shape[1:])
        losses_shape = (loss_count, *sampled_losses.shape[1:])
        raise ValueError(
            "forecast: steps and losses must be flat and equally long, got the shapes "
            f"{steps_shape} and {losses_shape}"
        )

    previous_steps = np.append(0, sampled_steps[:-1])
    is_valid = (sampled_steps >= previous_steps) & (sampled_steps <= _LARGEST_STEP)
    if not is_valid.all():
        first_invalid = int(is_valid.argmin())
        raise ValueError(
            "forecast: steps must be finite, 0 or more, and in order, got "
            f"{sampled_steps[first_invalid]:g} at index {first_index + stride * first_invalid}"
        )
    return sampled_steps, sampled_losses
