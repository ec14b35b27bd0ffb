"""One trial: its plan, and what comes back from the process that ran it."""

import math
from collections.abc import Callable
from typing import NamedTuple, SupportsFloat

from paceline._core import Controller, Rule, Stop, Trial
from paceline._support.arguments import check_one_element, to_optional_float
from paceline.recipes import linear

WARMUP_SHARE = 0.15

Train = Callable[[Controller], SupportsFloat | None]


class Outcome(NamedTuple):
    score: float  # Not finite if the trial was ruined.
    spent: int  # In steps.
    first_loss: float | None
    is_held_out: bool  # Otherwise the score is the training loss.


def warmup_of(steps: int) -> int:
    return max(round(WARMUP_SHARE * steps), 1)


def trial_plan(rate: float, steps: int) -> Controller:
    """The stop at the end waits for no loss, so it is exact however late the losses are."""
    plan = Controller(linear(rate, 0, steps, warmup=warmup_of(steps)), Rule(Trial(steps), Stop()))
    plan.apply(Stop(after=steps))
    return plan


def trial_in(plan: Controller) -> Trial:
    """What the plan has made of its losses so far."""
    detectors = [rule.detector for rule in plan.rules]
    return next(detector for detector in detectors if isinstance(detector, Trial))


def run_trial(train: Train, mode: str, plan: Controller) -> Outcome:
    """An executor sends this to its worker, which scores the plan where it was driven."""
    try:
        returned = train(plan)
    except (FloatingPointError, OverflowError):  # What some trainers raise on a blow-up.
        returned = math.nan
    check_one_element("tune: the score", getattr(returned, "shape", ()))
    score = to_optional_float("tune: the score", returned)
    trial = trial_in(plan)
    spent = plan.step or trial.steps  # `train` may have used only the plan's schedule.
    if spent > 2 * trial.steps:  # A trainer that makes several updates in a call may go a bit past.
        raise ValueError(
            f"tune: train took {spent} steps in a trial of {trial.steps}. End its loop when the "
            "plan, or its scheduler, is `stopped`"
        )
    if trial.ruined or (score is not None and not math.isfinite(score)):
        return Outcome(math.nan, spent, trial.first_loss, score is not None)
    if score is None and trial.skipped and spent < trial.steps:  # `train` gave up at a NaN.
        return Outcome(math.nan, spent, trial.first_loss, False)
    if spent < trial.steps:
        raise ValueError(
            f"tune: train returned after {spent} steps of a trial of {trial.steps}. Go on until "
            "the plan, or its scheduler, is `stopped`, and give the plan every update"
        )
    if score is not None:
        return Outcome(score, spent, trial.first_loss, True)
    if mode == "max":
        raise ValueError("tune: under mode='max', train must return its score, and returned None")
    if trial.final_loss is None and not trial.skipped:
        raise ValueError(
            "tune: train returned None, and gave the plan no losses in the trial's last fifth. "
            "Return a held-out score, or give each loss to step(loss) or advance(loss)"
        )
    loss = math.nan if trial.final_loss is None else trial.final_loss
    return Outcome(loss, spent, trial.first_loss, False)
