"""Reading a trial's score from what its command printed."""

import math
import re
from pathlib import Path

import numpy as np

from paceline._core import Trial, higher_is_better
from paceline._support.text import escape_for_terminal, list_names
from paceline.logs import Log, read
from paceline.tuning._trials import Outcome


class Scorer:
    """Without a `metric`, the first sound trial's output chooses one for all the trials."""

    def __init__(self, metric: str | None, mode: str | None, pattern: str | None) -> None:
        self.metric, self._mode = metric, mode
        try:
            self._pattern = None if pattern is None else re.compile(pattern)
        except re.error as error:
            raise ValueError(f"the pattern is not a regular expression: {error}") from None

    def mode(self) -> str:
        return self._mode or ("max" if higher_is_better(self.metric or "") else "min")

    def so_far(self, path: Path) -> tuple[int, bool]:
        """The step that a running command has reached, and whether it is ruined."""
        steps, losses = self._training_losses(path)
        return max([0, *steps[-1:]]), _is_ruined(losses)

    def outcome(self, path: Path, length: int, status: int) -> Outcome:
        """Output can lag, so a trial that was cut short is charged in full too."""
        steps, losses = self._training_losses(path)
        # Many trainers give up at the first NaN, with an error.
        if _is_ruined(losses) or not all(map(math.isfinite, losses[-1:])):
            return Outcome(math.nan, length, None, True)
        if status != 0:
            how = f"exit status {status}" if status > 0 else f"signal {-status}"
            raise ValueError(f"a trial failed, with {how}")
        log = read(path, pattern=self._pattern)
        name = self.metric = self.metric or _default_metric(log)
        if not _reaches_second_half(log, name):
            raise ValueError(f"a trial printed no {escape_for_terminal(name)!r} in its second half")
        values = log.series(name)[1].tolist()
        is_training_loss = np.array_equal(values, losses, equal_nan=True)  # Under any spelling.
        last = values[-max(len(values) // 5, 1) :] if is_training_loss else values[-1:]
        # Only the loss at step 0 is sure not to depend on the rate.
        first = losses[0] if steps[:1] == [0] and math.isfinite(losses[0]) else None
        return Outcome(sum(last) / len(last), length, first, True)

    def _training_losses(self, path: Path) -> tuple[list[int], list[float]]:
        """Those that can be read, with their steps if the output counts steps."""
        try:
            log = read(path, pattern=self._pattern)
            if (name := log.training_loss) is None:
                return [], []
            steps, losses = log.series(name)
        except ValueError:
            return [], []
        return list(map(int, steps)) if log.unit(name) == "steps" else [], losses.tolist()


def _is_ruined(losses: list[float]) -> bool:
    return bool(losses) and bool(Trial(len(losses)).scan(losses).any())


def _default_metric(log: Log) -> str:
    for name in [*log.validation_metrics, log.training_loss]:
        if name is not None and _reaches_second_half(log, name):
            return name
    raise ValueError(
        f"a trial printed no loss. Name its score with --metric. It has: {list_names(log.names)}"
    )


def _reaches_second_half(log: Log, name: str) -> bool:
    """A trainer that evaluates every 1,000 steps may do so in a short trial only at step 0."""
    steps, loss = log.series(name)[0], log.training_loss
    if loss is None or log.unit(name) != log.unit(loss) or log.unit(name) == "positions":
        return True
    return bool(steps[-1] >= log.series(loss)[0][-1] / 2)
