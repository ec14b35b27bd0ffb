"""`tune`: runs the trials that the search asks for, and says what they showed."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal

from paceline._core import Controller
from paceline._support.arguments import (
    checked_choice,
    checked_in_range,
    checked_positive,
    checked_whole,
    require,
)
from paceline.tuning._progress import Progress
from paceline.tuning._result import TrialResult, Tuning, table_of
from paceline.tuning._search import Choice, Search
from paceline.tuning._trials import Outcome, Train, run_trial, trial_plan

if TYPE_CHECKING:
    from concurrent.futures import Executor

_ALIKE = 1e-3  # First losses may differ by this share, as sums on a GPU do.
_NEAR_ZERO = 1e-6


def tune(
    train: Train,
    total: int,
    *,
    start: float = 1e-3,
    budget: float = 1.0,
    mode: Literal["min", "max"] = "min",
    executor: "Executor | None" = None,
    progress: bool | None = None,
) -> Tuning:
    """Find the peak rate for a run of `total` updates, by short trials that each decay to 0.

    >>> def train(plan):
    ...     weight = 0.0
    ...     while not plan.stopped:
    ...         error = weight - 5 - (-1) ** plan.step
    ...         weight -= plan.rate * error
    ...         plan.advance(error**2)
    ...     return (weight - 5) ** 2
    >>> tuning = tune(train, 2000, progress=False)
    >>> 0.01 < tuning.rate < 1 and tuning.cost <= 1
    True

    Args:
        train: Trains under the `Controller` that it is given until that has stopped, from the same
            weights on the same batches each time. It returns a held-out score, or None to be
            judged by the losses that it gave the plan.
        total: The updates in the whole run.
        start: The first rate to try.
        budget: The most that all trials may cost, in whole runs.
        mode: "max" if a higher score is better.
        executor: Runs each round's trials side by side. The answer is the same without it.
        progress: Whether to show a bar. By default, unless the variable RANK is set and is not 0.
    """
    if not callable(train):
        raise TypeError(f"tune: train must be a function of a plan, got {type(train).__name__}")
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"tune: executor must be an Executor, got {type(executor).__name__}")
    run = partial(run_trial, train, checked_choice("tune: mode", mode, "min", "max"))
    return tune_with(run, total, start, budget, executor, progress, lambda: mode)


def tune_with(
    run: Callable[[Controller], Outcome],
    total: float,
    start: float,
    budget: float,
    executor: "Executor | None",
    progress: bool | None,
    mode: Callable[[], str],
) -> Tuning:
    """`run` makes one trial. `mode` is asked after each round: a command's output decides it."""
    total = checked_whole("tune: total", total, 1)
    start = checked_in_range("tune: start", checked_positive("tune: start", start), 1e-100, 1e100)
    budget = checked_positive("tune: budget", budget)
    require(budget <= 1000, "tune: budget", "be at most 1000, since it counts whole runs", budget)
    search = Search(total, start, budget)
    is_shown = os.environ.get("RANK", "0") == "0" if progress is None else progress
    bar = Progress(search.allowance, is_shown=is_shown)
    choice = None
    rounds = _Rounds(run, mode, executor, bar)
    try:
        choice = search.choose(rounds.run)
    finally:
        bar.close(is_finished=choice is not None)
    if choice is None:
        raise ValueError(
            "tune: the trials turned NaN or blew up, down to the lowest rate that the budget "
            f"allowed. Lower `start`, or look for a fault in training.\n{table_of(rounds.trials)}"
        )
    doubt = _doubt_about(choice, rounds.trials)
    if doubt:
        warnings.warn(f"tune: {doubt}", stacklevel=3)
    doubts = [text for text in (rounds.unlike_starts, doubt) if text]
    return Tuning(choice.rate, rounds.trials, rounds.spent / total, doubts)


class _Rounds:
    """Runs the trials of each round, and keeps their results."""

    def __init__(
        self,
        run: Callable[[Controller], Outcome],
        mode: Callable[[], str],
        executor: "Executor | None",
        bar: Progress,
    ) -> None:
        self._run = run
        self._mode = mode
        self._executor = executor
        self._bar = bar
        self._outcomes: list[Outcome] = []
        self.trials: list[TrialResult] = []
        self.unlike_starts = ""  # The warning, once it has been given.

    @property
    def spent(self) -> int:
        return sum(outcome.spent for outcome in self._outcomes)

    def run(self, rates: Sequence[float], steps: int) -> tuple[list[float], int]:
        plans = [trial_plan(rate, steps) for rate in rates]
        label = f"{steps:,} steps at {', '.join(f'{rate:g}' for rate in rates)}"
        with self._bar.following(plans, label):
            outcomes = self._outcomes_of(plans)
        self._outcomes += outcomes
        self._check_that_they_compare()
        sign = 1 if self._mode() == "min" else -1
        scores = []  # As the search takes them: lower is better.
        for rate, outcome in zip(rates, outcomes, strict=True):
            score = sign * outcome.score if math.isfinite(outcome.score) else math.inf
            scores.append(score)
            self.trials.append(TrialResult(rate, steps, sign * score))
        return scores, sum(outcome.spent for outcome in outcomes)

    def _outcomes_of(self, plans: Sequence[Controller]) -> list[Outcome]:
        if self._executor is None:
            return [self._counted(self._run(plan)) for plan in plans]
        futures = []
        try:
            for plan in plans:
                futures.append(self._executor.submit(self._run, plan))
            return [self._counted(future.result()) for future in futures]
        except BaseException:
            for future in futures:
                future.cancel()
            raise

    def _counted(self, outcome: Outcome) -> Outcome:
        self._bar.add(outcome.spent)
        return outcome

    def _check_that_they_compare(self) -> None:
        scored = [outcome for outcome in self._outcomes if math.isfinite(outcome.score)]
        if len({outcome.is_held_out for outcome in scored}) > 1:
            raise ValueError("tune: train returned a score for some trials, and None for others")
        first_losses = [
            outcome.first_loss for outcome in self._outcomes if outcome.first_loss is not None
        ]
        least = min(first_losses, default=0)
        most = max(first_losses, default=0)
        are_alike = math.isclose(least, most, rel_tol=_ALIKE, abs_tol=_NEAR_ZERO)
        if not (are_alike or self.unlike_starts):
            self.unlike_starts = (
                "the trials do not start alike, so the rate cannot be trusted: their first losses "
                f"run from {least:.5g} to {most:.5g}. Set the seeds, and make the model, the "
                "optimizer and the batches anew, in each trial"
            )
            warnings.warn(f"tune: {self.unlike_starts}", stacklevel=7)


def _doubt_about(choice: Choice, trials: Sequence[TrialResult]) -> str:
    rates = [trial.rate for trial in trials if trial.steps == trials[-1].steps]
    tried = f"from {min(rates):g} to {max(rates):g}"
    match choice.open_sides:
        case []:
            return ""
        case [side]:
            or_start = f" or a {side} `start`" if trials[0].steps == trials[-1].steps else ""
            return (
                f"the best rate is at the edge of those tried, {tried}, and a {side} one may be "
                f"better. Tune again with a larger `budget`{or_start}"
            )
    return (
        f"no rate differs from another, {tried}, so the rate is only `start`. Check that the "
        "plan sets the optimizer's rate, and that the score is of the trained model"
    )
