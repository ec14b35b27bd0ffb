"""The reasons not to trust what a search found. Each says what to do about it."""

import inspect
import itertools
import math
import os
import traceback
import warnings
from collections.abc import Iterable, Sequence

from paceline._driver.own_rate import is_same_rate
from paceline._support.text import list_names
from paceline.tuning._search import TRUSTED_STEPS, Choice, Walk
from paceline.tuning._trials import Outcome

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ALIKE = 1e-3  # First losses may differ by this share, as sums on a GPU do.
_NEAR_ZERO = 1e-6
_MOST_GROUPS_LISTED = 8
_MEASURED_CHANGE = 4  # Of the length or of the batch size, in the evaluation of `rate_for`.


def warn_of(doubt: str) -> None:
    """The warning points to the program's own line, however deep the search is."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]
    own_files = itertools.takewhile(lambda file: file.startswith(_PACKAGE_FOLDER), files)
    warnings.warn(f"tune: {doubt}", stacklevel=len(list(own_files)) + 1)


def unlike_starts(outcomes: Iterable[Outcome]) -> str | None:
    first_losses = [outcome.first_loss for outcome in outcomes if outcome.first_loss is not None]
    least = min(first_losses, default=0)
    most = max(first_losses, default=0)
    if math.isclose(least, most, rel_tol=_ALIKE, abs_tol=_NEAR_ZERO):
        return None
    return (
        "the trials do not start alike, so the rate cannot be trusted: their first losses run "
        f"from {least:.5g} to {most:.5g}. Set the seeds, and make the model, the optimizer and "
        "the batches anew, in each trial"
    )


def about_choice(
    choice: Choice, names: Sequence[str], budget_to_trust: float | None, *, has_one_length: bool
) -> list[str]:
    """One doubt for each rate that does not lie between two worse ones, or else for short trials.

    `budget_to_trust` is None if the trials were long enough.
    """
    remedy = (
        "a larger `budget`" if budget_to_trust is None else f"a `budget` of {budget_to_trust:g}"
    )
    doubts = [
        _open_walk(walk, name, remedy, has_one_length=has_one_length)
        for walk, name in zip(choice.walks, names or [""], strict=True)
        if walk.open_sides
    ]
    if doubts or budget_to_trust is None:
        return doubts
    return [
        f"the longest trials had {choice.steps} updates, and one of under {TRUSTED_STEPS} may "
        f"favour the wrong rate. Tune again with {remedy}"
    ]


def far_from_trials(length: float, batch: float) -> str | None:
    """For a run whose length and batch size are these multiples of those that were tuned for."""
    change = max(length, 1 / length) * max(batch, 1 / batch)
    if change <= _MEASURED_CHANGE:
        return None
    return (
        f"this rate is for {length:.3g} times the steps and {batch:.3g} times the batch, and the "
        f"rule for it was checked only up to a change of {_MEASURED_CHANGE} times in all. Tune on "
        "a run that is more like that one"
    )


def untuned_ratio(group_rates: Sequence[float], peak: float) -> str | None:
    """For one rate with no name. `group_rates` are a trial's, and `peak` is the whole run's."""
    moving = [rate for rate in group_rates if rate > 0]  # A group at 0 is frozen.
    fastest = max(moving, default=0.0)
    if all(is_same_rate(rate, fastest) for rate in moving):
        return None
    peaks = [f"{peak * rate / fastest:.3g}" for rate in group_rates]
    return (
        "the parameter groups have different rates, and the ratio between those was not tuned. "
        f"In their order, they will peak at {list_names(peaks, _MOST_GROUPS_LISTED)}. To tune "
        'each, give paceline.tune named rates, as in start={"muon": 0.02, "adamw": 3e-4}'
    )


def _open_walk(walk: Walk, name: str, remedy: str, *, has_one_length: bool) -> str:
    subject = f"rate for {name}" if name else "rate"
    tried = f"from {min(walk.scores):g} to {max(walk.scores):g}"
    if len(walk.open_sides) == 2:
        setter = f"`{name}`" if name else "the plan"
        return (
            f"no {subject} differs from another, {tried}, so the rate is only `start`. Check that "
            f"{setter} sets the optimizer's rate, and that the score is of the trained model"
        )
    (side,) = walk.open_sides
    or_start = f" or a {side} `start`" if has_one_length else ""
    return (
        f"the best {subject} is at the edge of those tried, {tried}, and a {side} one may be "
        f"better. Tune again with {remedy}{or_start}"
    )
