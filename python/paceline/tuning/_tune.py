"""`tune`: runs the trials that the search asks for, and says what they showed."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from paceline._driver.own_rate import is_same_rate
from paceline._support.text import add_note
from paceline.tuning import _doubts
from paceline.tuning._journal import Journal, JournalPath
from paceline.tuning._progress import Progress
from paceline.tuning._result import Tuning
from paceline.tuning._rounds import Rounds
from paceline.tuning._runner import FunctionRunner, Runner, Train
from paceline.tuning._search import Choice, Rates, Search
from paceline.tuning._settings import Settings, checked_settings
from paceline.tuning._table import rates_of, table_of

if TYPE_CHECKING:
    from concurrent.futures import Executor


def tune(
    train: Train,
    total: int,
    *,
    start: float | Mapping[str, float] = 1e-3,
    budget: float = 1.0,
    mode: Literal["min", "max"] = "min",
    executor: "Executor | None" = None,
    progress: bool | None = None,
    journal: JournalPath = None,
) -> Tuning:
    """Find the peak rate for a run of `total` updates, by short trials that each decay to 0.

    A trial warms up for 15% of its length. It is ruined, and cut short, as `Trial` says. A score
    that is not finite, an OverflowError and a FloatingPointError also mean a ruined trial. With
    several ranks those errors are raised, so return `math.inf` on every rank instead.

    It warns if the best rate is the lowest or the highest that it could try, if no rate differs
    from another, if the trials' first losses differ by over 0.1%, if the longest trials have under
    50 updates, or if there is one rate and the groups' rates differ.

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
            judged by the losses that it gave the plan in the trial's last fifth. `plan.total` is
            the trial's length.
        total: The updates in the whole run.
        start: The first rate to try. Several are given by name, as in `{"muon": 0.02, "adamw":
            3e-4}`. `train` then gets each as a keyword argument, to build its optimizers with.
            Each factor of 4 from the best costs one more short trial, up to a million times.
        budget: The most that all trials may cost, in whole runs. It must come to 50 updates, and 20
            more for each further rate. Building the model and scoring it are not counted.
        mode: "max" if a higher score is better.
        executor: Runs each round's trials side by side. The answer is the same without it. A round
            has at most three. Threads share a framework's random state, so their trials start alike
            only if each has generators of its own. Another process needs paceline installed. For
            Dask, pass `client.get_executor(pure=False)`. submitit's executor for Slurm is untested.
        progress: Whether to show a bar, and each score as it comes. By default, unless the
            variable RANK is set and is not 0.
        journal: A file that keeps each finished trial. A search with the same settings goes on
            from it, and gives the answer of one that was never interrupted. A file with other
            settings is refused, and left as it was. One search at a time may use it.

    Raises:
        ValueError: If every trial of one length is ruined, or if `train` returns before a trial's
            end or takes over twice its steps.
    """
    if not callable(train):
        raise TypeError(f"tune: train must be a function of a plan, got {type(train).__name__}")
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"tune: executor must be an Executor, got {type(executor).__name__}")
    runner = FunctionRunner(train, mode)
    return tune_with(runner, checked_settings(total, start, budget), executor, progress, journal)


def tune_with(
    runner: Runner,
    settings: Settings,
    executor: "Executor | None",
    progress: bool | None,
    journal_path: JournalPath,
) -> Tuning:
    """What `tune`, each trainer's `tune` and the command all do."""
    search = Search(settings.total, settings.start, settings.budget)
    journal = Journal(journal_path, {**settings.to_json(), **runner.settings()})
    runner.resume(journal.outcomes.values())
    is_shown = os.environ.get("RANK", "0") == "0" if progress is None else progress
    bar = Progress(search.allowance, is_shown=is_shown)
    rounds = Rounds(runner, settings, executor, journal, bar)
    doubts: list[str] = []

    def run_round(points: Sequence[Rates], steps: int) -> tuple[list[float], int]:
        """Trials that do not start alike are worth a warning before the budget is spent."""
        scores_and_steps = rounds.run(points, steps)
        _check_scores_are_of_one_kind(rounds)
        doubt = _doubts.unlike_starts(rounds.outcomes)
        if doubt and not doubts:
            doubts.append(doubt)
            _doubts.warn_of(doubt)
        return scores_and_steps

    choice = None
    try:
        choice = search.choose(run_round)
    except BaseException as error:
        finished = rounds.finished_trials()
        if finished:
            add_note(error, f"tune: these trials had finished:\n{table_of(finished)}")
        raise
    finally:
        bar.close(is_finished=choice is not None)
    if choice is None:
        raise ValueError(
            "tune: the trials turned NaN or blew up, down to the lowest rate that the budget "
            f"allowed. Lower `start`, or look for a fault in training.\n{table_of(rounds.results)}"
        )

    for doubt in _doubts_about(choice, search, settings, rounds):
        doubts.append(doubt)
        _doubts.warn_of(doubt)
    return Tuning(
        max(choice.rates),
        rounds.results,
        sum(outcome.spent for outcome in rounds.outcomes) / settings.total,
        doubts,
        total=settings.total,
        rates=settings.by_name(choice.rates),
        names_of_groups=_names_of_groups(settings.names, rounds),
    )


def _check_scores_are_of_one_kind(rounds: Rounds) -> None:
    scored = [outcome for outcome in rounds.outcomes if math.isfinite(outcome.score)]
    if len({outcome.is_held_out for outcome in scored}) > 1:
        raise ValueError("tune: train returned a score for some trials, and None for others")


def _doubts_about(choice: Choice, search: Search, settings: Settings, rounds: Rounds) -> list[str]:
    has_one_length = rounds.results[0].steps == choice.steps
    budget = search.budget_to_trust(choice.steps)
    doubts = _doubts.about_choice(choice, settings.names, budget, has_one_length=has_one_length)
    if settings.names:
        return doubts
    group_rates = max((outcome.group_rates for outcome in rounds.outcomes), key=len)
    ratio_doubt = _doubts.untuned_ratio(group_rates, max(choice.rates))
    return [*doubts, ratio_doubt] if ratio_doubt else doubts


def _names_of_groups(names: Sequence[str], rounds: Rounds) -> list[str | None]:
    """For each parameter group, the rate that `train` built it with in every trial, if any."""
    trials = [
        (rates_of(result), outcome.group_rates)
        for result, outcome in zip(rounds.results, rounds.outcomes, strict=True)
        if outcome.group_rates
    ]

    def name_of_group(index: int) -> str | None:
        for name in names:
            if all(is_same_rate(rates[name], group_rates[index]) for rates, group_rates in trials):
                return name
        return None

    group_count = min((len(group_rates) for _, group_rates in trials), default=0)
    return [name_of_group(index) for index in range(group_count)]
