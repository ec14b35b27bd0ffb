"""What `tune` found, and how it carries over to another run."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING

from paceline._core import Controller, Stop
from paceline._driver.plans import RunInfo, RunView, to_controller
from paceline._driver.tuned import Tuned, TunedText, text_for
from paceline._support.arguments import checked_positive, checked_whole
from paceline._support.extras import needs_extra
from paceline.tuning import _doubts
from paceline.tuning._picture import draw_search
from paceline.tuning._search import LENGTH_POWER, rounded
from paceline.tuning._table import (
    AnyTrialResult,
    TrialResult as TrialResult,  # Pickles of format version 3 look for it in this module.
    table_of,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The best rate goes as this power of the batch size. Theory gives 0.5 for Adam and 1 for SGD while
# a batch is small, and 0 once it is large.
BATCH_POWER = 0.25


class Tuning:
    """The result of `tune`. It prints as a table of the trials and the lines to paste.

    >>> tuning = Tuning(0.002, [TrialResult(0.004, 50, 2.5)], 0.05, total=1000)
    >>> tuning.plan
    'linear(0.002, 0, total, warmup=0.05 * total)'
    >>> tuning.rate_for(4000)
    0.00141

    Attributes:
        rate: The peak rate for the whole run. Of several rates, it is the largest.
        rates: The peak of each named rate. It is empty if `start` was one number.
        total: The updates in the whole run. It is None in a pickle from before it was kept.
        trials: Each trial, in the order in which they were asked for.
        cost: The steps that all trials took, in whole runs.
        doubts: The warnings that `tune` gave. With none, each rate lies between two worse ones.
    """

    # What a pickle of format version 3 lacks.
    total: int | None = None
    _rates: Mapping[str, float] = MappingProxyType({})
    _names_of_groups: Sequence[str | None] = ()
    # Its run's length and batch size, over those that the trials were for. Only `scaled` sets them.
    _length_ratio = 1.0
    _batch_ratio = 1.0

    def __init__(
        self,
        rate: float,
        trials: Sequence[AnyTrialResult],
        cost: float,
        doubts: Sequence[str] = (),
        *,
        total: int | None = None,
        rates: Mapping[str, float] | None = None,
        names_of_groups: Sequence[str | None] = (),
    ) -> None:
        """`names_of_groups` says which of the rates each of the trials' groups was built with."""
        self.rate = rate
        self.trials = list(trials)
        self.cost = cost
        self.doubts = list(doubts)
        self.total = total
        self._rates = dict(rates or {})
        self._names_of_groups = tuple(names_of_groups)

    @property
    def rates(self) -> dict[str, float]:
        return dict(self._rates)

    @property
    def plan(self) -> str:
        """The text of the plan for the whole run, which any adapter takes.

        Like a trial's plan it has a `total`, at which a loop's scheduler is `stopped`. It also
        knows the named rates, and checks the optimizers against them. A pickle or a copy keeps all
        that, but `str` and JSON do not.
        """
        if self.total is None:
            return text_for(self.rate)
        tuned = Tuned(
            self.rate,
            self.total,
            has_named_rates=bool(self._rates),
            expected_rates=[
                None if name is None else (name, self._rates[name])
                for name in self._names_of_groups
            ],
        )
        return TunedText.of(tuned)

    def controller(self) -> Controller:
        """The same plan as a new `Controller`, for a `train` that drives its plan itself."""
        total = self._known_total()
        controller = to_controller(self.plan, RunView(RunInfo.from_arguments(total=total)))
        controller.apply(Stop(after=total))
        return controller

    def rate_for(self, total: int, batch: float = 1.0) -> float:
        """The peak rate for a run of another length or batch size.

        It warns beyond a change of 4 times, which is as far as this rule has been checked.

        Args:
            total: The updates in that run.
            batch: Its batch size, over that of the trials.
        """
        return self.scaled(total, batch).rate

    def scaled(self, total: int, batch: float = 1.0) -> "Tuning":
        """As `rate_for`, but a whole result, with the `plan` and the `rates` for that run."""
        total = checked_whole("total", total, 1)
        batch = checked_positive("batch", batch)
        length = total / self._known_total()
        factor = math.pow(length, LENGTH_POWER) * math.pow(batch, BATCH_POWER)

        result = Tuning(
            rounded(self.rate * factor),
            self.trials,
            self.cost / length,
            self.doubts,
            total=total,
            rates={name: rounded(rate * factor) for name, rate in self._rates.items()},
            names_of_groups=self._names_of_groups,
        )
        result._length_ratio = self._length_ratio * length
        result._batch_ratio = self._batch_ratio * batch
        doubt = _doubts.far_from_trials(result._length_ratio, result._batch_ratio)
        if doubt:
            result.doubts.append(doubt)
            _doubts.warn_of(doubt)
        return result

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the score against each rate, with a curve for each length, and return the axes.

        Ruined trials, and any that would flatten the rest, are crosses on the frame.

        Args:
            ax: The matplotlib axes to draw on. By default they are those of a new figure.
        """
        if ax is None:
            with needs_extra("plot"):
                from matplotlib import pyplot

            ax = pyplot.figure(figsize=(6, 4), layout="constrained").add_subplot()
        draw_search(ax, self.trials, self._rates or {"rate": self.rate})
        return ax

    def __repr__(self) -> str:
        lines = [table_of(self.trials), "", f"{len(self.trials)} trials cost {self.cost:.2f} runs."]
        lines += [f"Warning: {doubt}" for doubt in self.doubts]
        if self._rates:
            lines.append(f"rates = {self.rates}")
        lines.append(f'plan = "{self.plan}"')
        return "\n".join(lines)

    def _known_total(self) -> int:
        if self.total is None:
            raise ValueError("this result does not know its run's length. Set its `total` first")
        return self.total
