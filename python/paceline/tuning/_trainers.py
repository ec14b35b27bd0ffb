"""What the `tune` of each trainer does alike.

A trial is judged once, at its end, on as many held-out examples as 1/32 of the run trains on, but
from 64 to 512. They come from all over arrays and map-style data sets, and from the start of any
other data. Of several held-out sets, the first is the judge. The ranks' scores are averaged.

After each trial, the trainer gets back its weights, its optimizer, its loss scale, the random state
and the data's shuffling. So do Python attributes: in torch those of the trainer and the modules,
and in Keras the public ones of the user's own layers.
"""

import abc
import contextlib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NoReturn, SupportsFloat

from paceline._core import Controller, higher_is_better
from paceline._driver.plans import LOSS, RunView
from paceline._state.training_state import AnyTrainingState, Scope
from paceline._support.ranks import Ranks, is_first, mean_over
from paceline._support.text import list_names
from paceline.tuning._journal import JournalPath
from paceline.tuning._result import Tuning
from paceline.tuning._runner import FunctionRunner
from paceline.tuning._search import SHORT_SHARE
from paceline.tuning._settings import checked_settings
from paceline.tuning._trials import detector_of
from paceline.tuning._tune import tune_with

Mode = Literal["min", "max"]
PlanOfRun = Callable[[RunView], Controller]

_FEWEST_HELD_OUT_EXAMPLES = 64
_MOST_HELD_OUT_EXAMPLES = 512
# For a trainer that does not say.
_USUAL_BATCH_SIZE = 32
_USUAL_RATE = 1e-3
# The name of a whole loss has no other words than these. `kl_loss` names only a part of one.
_WORDS_OF_A_WHOLE_LOSS = re.compile(
    r"loss|total|val(id(ation)?)?|eval|test|dev|epoch|mean|avg|dataloader_idx|[^a-z]"
)


class Measured(BaseException):
    """Ends a run before its first update. It is no error, so no trainer may wrap or retry it."""


class TrainerTrials(abc.ABC):
    """Trials with a user's own trainer, which its `TrainingState` puts back after each."""

    def __init__(self, state: AnyTrainingState, metric: str | None) -> None:
        if not isinstance(metric, str | None):
            raise TypeError(f"tune: metric must be a name, got {type(metric).__name__}")
        self.metric = metric
        self.total = 0  # The run's updates, once they have been measured.
        self._own_rate = 0.0
        self._state = state
        self._snapshot: object = None

    @abc.abstractmethod
    def fit(self, plan: PlanOfRun) -> None:
        """Train under the plan until it stops, leaving no file, log or output."""

    @abc.abstractmethod
    def evaluate(self) -> Mapping[str, SupportsFloat]:
        """The metrics on `held_out_examples`, by the trainer's names. Empty if it has none."""

    def ranks(self) -> Ranks | None:
        return None

    def measure(self, plan: PlanOfRun) -> None:
        """Call `capture`, and set a fit up. The plan ends that before its first update."""
        self.capture()
        with contextlib.suppress(Measured):
            self.fit(plan)

    def capture(self) -> None:
        """Each trial starts from the state as it is now, and `tune` ends with it."""
        self._snapshot = self._state.capture(Scope.ALL)

    def close(self) -> None:
        """No trial will follow."""
        try:
            if self._snapshot is not None:
                self._state.restore(self._snapshot)
        finally:
            self._state.close()

    def held_out_examples(self, batch_size: int | None) -> int:
        """About as many as a short trial trains on."""
        examples = math.ceil(SHORT_SHARE * self.total) * (batch_size or _USUAL_BATCH_SIZE)
        return min(max(examples, _FEWEST_HELD_OUT_EXAMPLES), _MOST_HELD_OUT_EXAMPLES)

    def held_out_batches(self, batch_size: int | None) -> int:
        return math.ceil(self.held_out_examples(batch_size) / (batch_size or _USUAL_BATCH_SIZE))

    def tune(
        self,
        start: float | None,
        budget: float,
        mode: Mode | None,
        progress: bool | None,
        journal: JournalPath,
    ) -> Tuning:
        if mode is None:
            mode = "max" if higher_is_better(self.metric or LOSS) else "min"
        try:
            if isinstance(start, Mapping):
                raise TypeError(
                    "tune: a trainer's `start` is one rate. To tune several, give paceline.tune a "
                    "function that builds the optimizers and the trainer"
                )
            self.measure(self._note_run)
            if not self.total:
                raise ValueError("tune: this trainer would make no update")
            if start is None:
                start = self._own_rate or _USUAL_RATE
            return tune_with(
                FunctionRunner(self._run_trial, mode, self.metric),
                checked_settings(self.total, start, budget),
                executor=None,
                progress=is_first(self.ranks()) and progress is not False,
                journal_path=journal,
            )
        finally:
            self.close()

    def _note_run(self, run: RunView) -> NoReturn:
        """Given as a plan, this learns the run's length and rate as the adapter sees them."""
        self.total = run.total
        self._own_rate = run.lr
        raise Measured

    def _run_trial(self, plan: Controller) -> float | None:
        def plan_of_run(run: RunView) -> Controller:
            run.replace_lr()
            return plan

        self._state.restore(self._snapshot)
        self.fit(plan_of_run)
        if detector_of(plan).ruined or self.metric == LOSS:
            return None
        score = self._score_in(self.evaluate())
        return mean_over(self.ranks(), score, plan.step)

    def _score_in(self, metrics: Mapping[str, SupportsFloat]) -> float | None:
        if self.metric is None and not metrics:
            return None
        name = self.metric or _held_out_loss_among(metrics)
        if name not in metrics:
            raise ValueError(
                f"tune: the evaluation gave no {name!r}. It gave: {list_names(sorted(metrics))}. "
                "Name one of those as metric=, or pass metric='loss' to judge by the training loss"
            )
        return float(metrics[name])


def _held_out_loss_among(names: Iterable[str]) -> str:
    """The name of the whole loss, or else of the only loss. Of several loaders, the first's."""
    losses = sorted((name for name in names if LOSS in name.lower()), key=len)
    parts = [_WORDS_OF_A_WHOLE_LOSS.sub("", name.lower()) for name in losses]
    if "" in parts:
        return losses[parts.index("")]
    if len(set(parts)) > 1:
        raise ValueError(
            f"tune: the evaluation gave several losses and no total: {list_names(losses)}. Name "
            "the one to judge by as metric=, or log their sum as 'val_loss'"
        )
    return losses[0] if losses else LOSS


def spread(length: int, count: int) -> range:
    """At most `count` indices, from all over data that may be sorted."""
    return range(0, length, max(math.ceil(length / count), 1))
