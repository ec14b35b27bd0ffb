"""Reading a trial's score from what its command printed.

Standard output and standard error are read as one log, in which a score may also be printed just
once, at the end. The training loss scores the mean of the last fifth of its values, and any other
series its last value. Unlike starts are seen only if the loss of step 0 is printed.
"""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paceline._core import Trial, higher_is_better
from paceline._support.text import list_names
from paceline.cli._wording import quote
from paceline.logs import Log, read
from paceline.logs._analysis.curves import last_logged_step
from paceline.tuning._trials import Outcome

# Output ends far short of a trial's length if it lacks over this many of its logging intervals, and
# over this share of that length.
_INTERVALS_SHORT = 2
_SHARE_SHORT = 0.1


class _TrainingLosses(NamedTuple):
    steps: list[int]  # It is empty unless the output counts steps.
    losses: list[float]


class Scorer:
    """Scores trials by their output.

    Args:
        metric: The series to judge by. If it is None, the first trial that is not ruined chooses
            one for all the trials.
        mode: "min" or "max", or None to go by the metric's name.
        pattern: A regular expression, for lines that do not name their numbers.
    """

    def __init__(self, metric: str | None, mode: str | None, pattern: str | None) -> None:
        self.metric = metric
        self._mode = mode
        self._settings: dict[str, object] = {"mode": mode, "metric": metric, "pattern": pattern}
        try:
            self._pattern = None if pattern is None else re.compile(pattern)
        except re.error as error:
            raise ValueError(f"the pattern is not a regular expression: {error}") from None

    def settings(self) -> dict[str, object]:
        """Return its arguments, as they were given."""
        return self._settings

    def mode(self) -> str:
        """Return "min" if a lower score is better, and "max" if a higher one is."""
        if self._mode is not None:
            return self._mode
        return "max" if higher_is_better(self.metric or "") else "min"

    def read_progress(self, path: Path) -> tuple[int, bool]:
        """Return the step that a running command has reached, and whether its trial is ruined."""
        steps, losses = self._read_training_losses(path)
        step = max(steps[-1], 0) if steps else 0
        return step, _is_ruined(losses)

    def score(self, path: Path, length: int, status: int) -> Outcome:
        """Score a trial that has ended.

        Output can lag, so a trial that was cut short is charged for all its steps too.

        Args:
            path: The file that holds its output.
            length: The steps that it was given.
            status: Its exit status, which is negative for a signal.

        Raises:
            ValueError: If the command failed, printed no score, or printed only its start.
        """
        steps, losses = self._read_training_losses(path)
        # Many trainers give up at the first NaN, with an error, so this comes before the status.
        ends_in_nan = len(losses) > 0 and not math.isfinite(losses[-1])
        if ends_in_nan or _is_ruined(losses):
            return Outcome(math.nan, length, first_loss=None, is_held_out=True)
        if status != 0:
            cause = f"exit status {status}" if status > 0 else f"signal {-status}"
            raise ValueError(f"a trial failed, with {cause}")

        # A trial's score is often printed only once, when training has ended.
        log = read(path, pattern=self._pattern)
        if log._results:
            log = log._with_results()
        self.metric = self.metric or _default_metric(log)
        _check_reaches_end(log, self.metric, length)
        score = _final_value(log, self.metric, losses)
        # Only the loss at step 0 is sure not to depend on the rate.
        has_first_loss = len(steps) > 0 and steps[0] == 0 and math.isfinite(losses[0])
        first_loss = losses[0] if has_first_loss else None
        # `is_held_out` only lets the search notice a mix of scores, and all trials share a metric.
        return Outcome(score, length, first_loss, is_held_out=True, metric=self.metric)

    def _read_training_losses(self, path: Path) -> _TrainingLosses:
        """Output that cannot be read, or has no clear training loss, gives no losses."""
        try:
            log = read(path, pattern=self._pattern)
            name = log.training_loss
            if name is None:
                return _TrainingLosses([], [])
            steps, losses = log.series(name)
        except ValueError:
            return _TrainingLosses([], [])
        if log.unit(name) != "steps":
            return _TrainingLosses([], losses.tolist())
        return _TrainingLosses([int(step) for step in steps], losses.tolist())


def _is_ruined(losses: list[float]) -> bool:
    return len(losses) > 0 and bool(Trial(len(losses)).scan(losses).any())


def _check_reaches_end(log: Log, metric: str, length: int) -> None:
    """Refuse output that ends far short of the trial's length, if it counts steps."""
    name = log.training_loss or metric
    steps, _ = log.series(name)
    # A trainer that logs rarely may count only its first step, and then print its final score.
    if log.unit(name) != "steps" or steps.max(initial=0) <= 1:
        return
    reached = last_logged_step(log, "steps")
    interval = np.diff(steps, prepend=0).max(initial=0)
    if length - reached > max(_INTERVALS_SHORT * interval, _SHARE_SHORT * length):
        raise ValueError(
            f"a trial's output ends at step {reached:,.0f} of {length:,}. The command must train "
            "for {steps} updates, and print its loss up to the end. Is its output cut short?"
        )


def _final_value(log: Log, metric: str, training_losses: list[float]) -> float:
    """Return the metric's last value, or for the noisy training loss the mean of its last fifth."""
    if not _reaches_second_half(log, metric):
        raise ValueError(f"a trial printed no {quote(metric)} in its second half")
    values: list[float] = log.series(metric)[1].tolist()
    # The values are compared and not the names, since the user may spell the name in any way.
    if not np.array_equal(values, training_losses, equal_nan=True):
        return values[-1]
    last_fifth = values[-max(len(values) // 5, 1) :]
    return sum(last_fifth) / len(last_fifth)


def _default_metric(log: Log) -> str:
    """Return the first validation metric that can serve, or else the training loss."""
    for name in [*log.validation_metrics, log.training_loss]:
        if name is not None and _reaches_second_half(log, name):
            return name
    raise ValueError(
        f"a trial printed no loss. Name its score with --metric. It has: {list_names(log.names)}"
    )


def _reaches_second_half(log: Log, name: str) -> bool:
    """Whether the series was logged in the trial's second half, as far as that can be told.

    A trainer that evaluates every 1,000 steps may do so in a short trial only at step 0.
    """
    steps, _ = log.series(name)
    unit = log.unit(name)
    loss_name = log.training_loss
    if loss_name is None or unit != log.unit(loss_name) or unit == "positions":
        return True
    loss_steps, _ = log.series(loss_name)
    return bool(steps[-1] >= loss_steps[-1] / 2)
