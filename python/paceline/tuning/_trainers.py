"""What the `tune` of each trainer does alike."""

import abc
import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NoReturn

from paceline._core import Controller, higher_is_better
from paceline._driver import LOSS, RunInfo
from paceline._driver.ranks import Ranks, is_first, mean_over
from paceline._support.muting import muted_events
from paceline._support.text import list_names
from paceline.tuning._result import Tuning
from paceline.tuning._search import SHORT_SHARE
from paceline.tuning._trials import trial_in
from paceline.tuning._tune import tune

Mode = Literal["min", "max"]
PlanOfRun = Callable[[RunInfo], Controller]

_FEWEST_HELD_OUT, _MOST_HELD_OUT = 64, 512  # In examples.
_USUAL_BATCH, _USUAL_RATE = 32, 1e-3


class Measured(BaseException):
    """Ends a run before its first update. It is no error, so no trainer may wrap or retry it."""


class TrainerTrials(abc.ABC):
    """Trials with a user's own trainer. Making one must change nothing that `restore` does not."""

    total = 0  # The run's updates, once they have been measured.

    def __init__(self, metric: str | None) -> None:
        if not isinstance(metric, str | None):
            raise TypeError(f"tune: metric must be a name, got {type(metric).__name__}")
        self._metric = metric

    @abc.abstractmethod
    def fit(self, plan: PlanOfRun) -> None:
        """Train under the plan until it stops, leaving no file, log or output."""

    @abc.abstractmethod
    def evaluate(self) -> Mapping[str, Any]:
        """The metrics on `held_out_examples`, by the trainer's names. Empty if it has none."""

    @abc.abstractmethod
    def restore(self) -> None:
        """Undo a `fit` and an `evaluate`, however far they got."""

    def ranks(self) -> Ranks | None:
        return None

    def measure(self, plan: PlanOfRun) -> None:
        """Set a fit up. The plan ends it before its first update."""
        with contextlib.suppress(Measured):
            self.fit(plan)

    def close(self) -> None:
        """No trial will follow."""
        self.restore()

    def held_out_examples(self, batch_size: int | None) -> int:
        """About as many as a short trial trains on."""
        examples = math.ceil(SHORT_SHARE * self.total) * (batch_size or _USUAL_BATCH)
        return min(max(examples, _FEWEST_HELD_OUT), _MOST_HELD_OUT)

    def held_out_batches(self, batch_size: int | None) -> int:
        return math.ceil(self.held_out_examples(batch_size) / (batch_size or _USUAL_BATCH))

    def tune(
        self, start: float | None, budget: float, mode: Mode | None, progress: bool | None
    ) -> Tuning:
        try:
            with muted_events():
                self.measure(self._note_run)
                if not self.total:
                    raise ValueError("tune: this trainer would make no update")
                return tune(
                    self._trial,
                    self.total,
                    start=(self._own_rate or _USUAL_RATE) if start is None else start,
                    budget=budget,
                    mode=mode or ("max" if higher_is_better(self._metric or LOSS) else "min"),
                    progress=is_first(self.ranks()) and progress is not False,
                )
        finally:
            self.close()

    def _note_run(self, run: RunInfo) -> NoReturn:
        """As a plan, this learns what the adapter itself makes of the run."""
        self.total, self._own_rate = run.total, run.lr
        raise Measured

    def _trial(self, plan: Controller) -> float | None:
        def in_place_of_own_rate(run: RunInfo) -> Controller:
            run.used.add("lr")  # So that no adapter checks the trial's peak against that rate.
            return plan

        self.restore()
        self.fit(in_place_of_own_rate)
        if trial_in(plan).ruined or self._metric == LOSS:
            return None
        score, ranks = self._score_in(self.evaluate()), self.ranks()
        return score if ranks is None else mean_over(ranks, score, plan.step)

    def _score_in(self, metrics: Mapping[str, Any]) -> float | None:
        if self._metric is None and not metrics:
            return None
        name = self._metric or min((n for n in metrics if LOSS in n.lower()), key=len, default=LOSS)
        if name not in metrics:
            raise ValueError(
                f"tune: the evaluation gave no {name!r}. It gave: {list_names(sorted(metrics))}. Name "
                "one of those as metric=, or pass metric='loss' to judge by the training loss"
            )
        return float(metrics[name])


def spread(length: int, count: int) -> range:
    """At most `count` indices, from all over data that may be sorted."""
    return range(0, length, max(math.ceil(length / count), 1))
