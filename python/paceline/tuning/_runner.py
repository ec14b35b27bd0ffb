"""What runs a trial and scores it: here a Python function, and in `cli/_tune` a command."""

import math
from collections.abc import Callable, Iterable
from typing import Protocol, SupportsFloat

from paceline._core import ControllerHandle, Trial
from paceline._driver.tuned import tuned_of
from paceline._support.arguments import check_one_element, checked_choice, to_optional_float
from paceline._support.text import add_note
from paceline.tuning._ranks import current_ranks
from paceline.tuning._trials import Outcome, PlannedTrial, detector_of

# It takes the plan, and each named rate as a keyword argument.
Train = Callable[..., SupportsFloat | None]

_RUINED_ON_ONE_RANK = (
    "tune: with several ranks this does not count as a ruined trial, since the other ranks may "
    "not have raised it. Have `train` return math.inf on every rank instead."
)


class Runner(Protocol):
    """Runs the trials of one search."""

    def settings(self) -> dict[str, object]:
        """What the scores depend on, as JSON's values. A journal refuses any other settings."""

    def resume(self, outcomes: Iterable[Outcome]) -> None:
        """Take note of the trials that a journal holds."""

    def run(self, trial: PlannedTrial) -> Outcome:
        """An executor calls this in its worker."""

    def mode(self) -> str:
        """Whether a "min" or a "max" is best. The first trial that is not ruined may decide it."""


class FunctionRunner:
    """Runs each trial by calling `train`.

    Args:
        train: As for `tune`.
        mode: "min" or "max".
        metric: The name of what `train` returns, if a trainer's `tune` was given one.
    """

    def __init__(self, train: Train, mode: str, metric: str | None = None) -> None:
        self._train = train
        self._mode = checked_choice("tune: mode", mode, "min", "max")
        self._metric = metric

    def settings(self) -> dict[str, object]:
        return {"mode": self._mode, "metric": self._metric}

    def resume(self, outcomes: Iterable[Outcome]) -> None:
        """No trial depends on an earlier one."""

    def mode(self) -> str:
        return self._mode

    def run(self, trial: PlannedTrial) -> Outcome:
        """The plan is scored in the process that drove it."""
        returned = self._call_train(trial)
        detector = detector_of(trial.plan)
        tuned = tuned_of(trial.plan)
        assert tuned is not None
        spent = trial.plan.step
        # A loop that counts its batches has spent some on updates that a gradient scaler skipped.
        if spent < trial.steps <= ControllerHandle(trial.plan).ticks:
            spent = trial.steps
        if spent == 0 and not tuned.has_scheduler:  # `train` used only the plan's schedule.
            spent = trial.steps
        return Outcome(
            score=_score(returned, detector, spent, self._mode),
            spent=spent,
            first_loss=detector.first_loss,
            is_held_out=returned is not None,
            group_rates=tuple(tuned.group_rates),
        )

    def _call_train(self, trial: PlannedTrial) -> float | None:
        try:
            returned = self._train(trial.plan, **trial.rates)
        except (FloatingPointError, OverflowError) as error:  # Some trainers raise on a blow-up.
            if current_ranks() is not None:
                add_note(error, _RUINED_ON_ONE_RANK)
                raise
            return math.nan
        check_one_element("tune: the score", getattr(returned, "shape", ()))
        return to_optional_float("tune: the score", returned)


def _score(returned: float | None, detector: Trial, spent: int, mode: str) -> float:
    """What `train` returned, or else the final loss. It is NaN if the trial was ruined."""
    steps = detector.steps
    if spent > 2 * steps:  # A trainer that makes several updates in a call may go a bit past.
        raise ValueError(
            f"tune: train took {spent} steps in a trial of {steps}. End its loop when the plan, "
            "or its scheduler, is `stopped`"
        )
    if detector.ruined or (returned is not None and not math.isfinite(returned)):
        return math.nan
    if returned is None and detector.skipped and spent < steps:  # `train` gave up at a NaN.
        return math.nan
    if spent < steps:
        raise ValueError(
            f"tune: train returned after {spent} steps of a trial of {steps}. Go on until the "
            "plan, or its scheduler, is `stopped`, give the plan every update, and resume from no "
            "checkpoint"
        )
    if returned is not None:
        return returned
    if mode == "max":
        raise ValueError("tune: under mode='max', train must return its score, and returned None")
    if detector.final_loss is None and not detector.skipped:
        raise ValueError(
            "tune: train returned None, and gave the plan no losses in the trial's last fifth. "
            "Return a held-out score, or give each loss to step(loss) or advance(loss)"
        )
    return math.nan if detector.final_loss is None else detector.final_loss
