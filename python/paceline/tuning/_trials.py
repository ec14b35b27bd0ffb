"""One trial: its plan, and what comes back from the process that ran it."""

from collections.abc import Mapping
from typing import NamedTuple

from paceline._core import Controller, ControllerHandle, Rule, Stop, Trial
from paceline._driver.tuned import Tuned
from paceline.recipes import linear

WARMUP_SHARE = 0.15


class Outcome(NamedTuple):
    """What a trial gave. A journal stores these fields by their names.

    Attributes:
        score: It is not finite if the trial was ruined.
        spent: The steps that it took.
        first_loss: The loss before its first update, if that is known.
        is_held_out: False if the score is the training loss that the plan was given.
        metric: The series that was read, if the score comes from a command's output.
        group_rates: The peak of each of the optimizers' groups, if a scheduler saw them.
    """

    score: float
    spent: int
    first_loss: float | None
    is_held_out: bool
    metric: str | None = None
    group_rates: tuple[float, ...] = ()


class PlannedTrial:
    """A trial that is still to run.

    Attributes:
        peak: The plan's peak, which is the largest of the rates.
        steps: Its length.
        rates: The rates by their names. It is empty if the one rate has no name.
        plan: What `train` is given.
    """

    def __init__(self, peak: float, steps: int, rates: Mapping[str, float]) -> None:
        self.peak = peak
        self.steps = steps
        self.rates = dict(rates)
        self.plan = trial_plan(peak, steps, has_named_rates=bool(rates))

    def __reduce__(self) -> tuple[type["PlannedTrial"], tuple[float, int, dict[str, float]]]:
        """A worker builds the plan anew, since its pickle would not say that it is a trial's."""
        return PlannedTrial, (self.peak, self.steps, self.rates)


def warmup_of(steps: int) -> int:
    return max(round(WARMUP_SHARE * steps), 1)


def trial_plan(peak: float, steps: int, *, has_named_rates: bool = False) -> Controller:
    """The stop at the end waits for no loss, so it is exact however late the losses are."""
    plan = Controller(linear(peak, 0, steps, warmup=warmup_of(steps)), Rule(Trial(steps), Stop()))
    plan.apply(Stop(after=steps))
    tuned = Tuned(peak, steps, is_trial=True, has_named_rates=has_named_rates)
    ControllerHandle(plan).set_tuned(tuned)
    return plan


def detector_of(plan: Controller) -> Trial:
    """What a trial's plan has made of its losses so far."""
    detectors = [rule.detector for rule in plan.rules]
    return next(detector for detector in detectors if isinstance(detector, Trial))
