"""Runs the trials that the search asks for, and keeps each result as soon as it comes."""

import math
import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from paceline.tuning._journal import Journal
from paceline.tuning._progress import Progress
from paceline.tuning._runner import Runner
from paceline.tuning._search import Rates
from paceline.tuning._settings import Settings
from paceline.tuning._table import AnyTrialResult, describe_trial, new_result
from paceline.tuning._trials import Outcome, PlannedTrial

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future


class Rounds:
    """The trials of one search. Those that the journal holds are not run again.

    Attributes:
        results: The trials of the finished rounds, in the order in which they were asked for.
        outcomes: What each of those gave.
    """

    def __init__(
        self,
        runner: Runner,
        settings: Settings,
        executor: "Executor | None",
        journal: Journal,
        progress: Progress,
    ) -> None:
        self._runner = runner
        self._settings = settings
        self._executor = executor
        self._journal = journal
        self._progress = progress
        self._lock = threading.Lock()  # An executor's threads bring outcomes too.
        self.results: list[AnyTrialResult] = []
        self.outcomes: list[Outcome] = []

    def run(self, points: Sequence[Rates], steps: int) -> tuple[list[float], int]:
        """Return the trials' scores, of which lower is better, and the steps that they took."""
        trials = {}
        for rates in points:
            known = self._journal.outcomes.get((rates, steps))
            if known is None:
                trials[rates] = PlannedTrial(max(rates), steps, self._settings.by_name(rates))
            else:
                self._show(rates, steps, known, " (from the journal)")
        with self._progress.following([trial.plan for trial in trials.values()]):
            self._run_trials(trials)

        outcomes = [self._journal.outcomes[rates, steps] for rates in points]
        results = [
            self._result_of(rates, steps, outcome)
            for rates, outcome in zip(points, outcomes, strict=True)
        ]
        self.outcomes += outcomes
        self.results += results
        scores = [self._sign() * result.score for result in results]
        return scores, sum(outcome.spent for outcome in outcomes)

    def finished_trials(self) -> list[AnyTrialResult]:
        """With those of a round that was cut short."""
        outcomes = dict(self._journal.outcomes)  # A copy, since a worker may still add one.
        return [self._result_of(*key, outcome) for key, outcome in outcomes.items()]

    def _run_trials(self, trials: dict[Rates, PlannedTrial]) -> None:
        if self._executor is None:
            for rates, trial in trials.items():
                self._keep(rates, trial.steps, self._runner.run(trial))
            return

        futures: dict[Rates, Future[Outcome]] = {}
        try:
            for rates, trial in trials.items():
                future = self._executor.submit(self._runner.run, trial)
                futures[rates] = future
                # So a trial is kept while an earlier one still runs. submitit's jobs lack this.
                if hasattr(future, "add_done_callback"):
                    future.add_done_callback(partial(self._keep_if_finished, rates, trial.steps))
            for rates, future in futures.items():
                self._keep(rates, trials[rates].steps, future.result())
        except BaseException:
            for future in futures.values():
                future.cancel()
            raise

    def _keep_if_finished(self, rates: Rates, steps: int, future: "Future[Outcome]") -> None:
        if not future.cancelled() and future.exception() is None:
            self._keep(rates, steps, future.result())

    def _keep(self, rates: Rates, steps: int, outcome: Outcome) -> None:
        with self._lock:
            if (rates, steps) not in self._journal.outcomes:
                self._journal.add(rates, steps, outcome)
                self._show(rates, steps, outcome)

    def _show(self, rates: Rates, steps: int, outcome: Outcome, remark: str = "") -> None:
        line = describe_trial(self._result_of(rates, steps, outcome))
        self._progress.add(outcome.spent, line + remark)

    def _result_of(self, rates: Rates, steps: int, outcome: Outcome) -> AnyTrialResult:
        score = outcome.score if math.isfinite(outcome.score) else self._sign() * math.inf
        return new_result(max(rates), steps, score, self._settings.by_name(rates))

    def _sign(self) -> int:
        return 1 if self._runner.mode() == "min" else -1
