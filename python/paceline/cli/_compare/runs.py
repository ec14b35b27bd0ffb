"""Reading the runs of a sweep: how each went, its peak rate, and the length that it was given."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paceline._diagnosis.curve import Curve
from paceline.cli._errors import warnings_about
from paceline.cli._reading import read_log
from paceline.logs import Log, Report, report
from paceline.logs._analysis.continuation import continue_logged_rates, planned_length
from paceline.logs._analysis.curves import last_logged_step
from paceline.logs._analysis.outlook import FINISHED_SHARE
from paceline.logs._analysis.recognition import Recognition, continuing_recipe
from paceline.logs._readers.stages import OnlyOneRunError
from paceline.parsing import parse
from paceline.tuning._search import rounded

# As in "lr3e-4" or "learning_rate=0.001". A whole number, as in "lr3", may only count the runs.
_RATE_IN_NAME = re.compile(
    r"(?<![a-z])(?:lr|learning[_-]?rate)[_=-]?(\d+(?:\.\d+)?e-\d+|\d+\.\d+)", re.IGNORECASE
)
_PROBES_OF_A_PEAK = 10_000


class Run(NamedTuple):
    """A run whose log could be read.

    Attributes:
        label: Its name in the table.
        log: Its log.
        report: What happened in it.
        peak: Its highest rate, if that is known and it has got there.
        step: The step that it has reached.
        length: The step at which it is to end, if its log shows that.
        recipe: The text of the schedule that its rates follow, if that is known.
    """

    label: str
    log: Log
    report: Report
    peak: float | None
    step: float
    length: float | None
    recipe: str | None

    @property
    def is_ruined(self) -> bool:
        return self.report.verdict in ("diverged", "dead")

    def has_reached(self, step: float) -> bool:
        """A run's last line may come before its end, by less than its logging interval."""
        steps = self.report._curve.steps
        interval = float(np.median(np.diff(steps))) if len(steps) > 1 else 0.0
        last_step = step - 1 if steps[0] == 0 else step  # Epochs 0 to 9 are a run of 10.
        return self.step >= FINISHED_SHARE * step or self.step + interval > last_step


def read_runs(
    paths: Mapping[str, Path],
    metric: str | None,
    column: str | None,
    pattern: str | None,
    run_number: int | None,
) -> tuple[list[Run], dict[str, str]]:
    """Return the runs, and why each other log could not be read. A run may have only just begun.

    Raises:
        ValueError: If no log could be read.
    """
    runs = []
    reasons = {}
    for label, path in paths.items():
        try:
            with warnings_about(label):
                log = _read_chosen_run(path, pattern, run_number)
                runs.append(_to_run(label, path, log, metric, column))
        except ValueError as error:
            reasons[label] = str(error).removeprefix(f"{path}: ")
    if not runs:
        label, reason = next(iter(reasons.items()))
        raise ValueError(f"no log could be read. {label}: {reason}")
    return runs, reasons


def _read_chosen_run(path: Path, pattern: str | None, run_number: int | None) -> Log:
    """In a sweep, only some of the jobs may have been started again."""
    try:
        return read_log(path, pattern, run_number)
    except OnlyOneRunError:
        return read_log(path, pattern, run_number=None)


def _to_run(label: str, path: Path, log: Log, metric: str | None, column: str | None) -> Run:
    # The training loss shows best whether a run has diverged, whatever it is ranked by.
    result = report(log, metric=log.training_loss or metric, rate=column)
    rate = result._rate
    length = log._lengths.get(result.unit)
    recipe = None
    if rate is not None and rate.unit == result.unit:
        recognition = Recognition(result.schedule, result.nearest_schedule)
        recipe = continuing_recipe(rate, recognition)
        length = planned_length(log, rate, continue_logged_rates(log, rate, recognition))
    peak = _peak_in_name(path) if rate is None else _logged_peak(rate, result)
    step = last_logged_step(log, result.unit)
    return Run(label, log, result, peak, int(step) if step.is_integer() else step, length, recipe)


def _logged_peak(rate: Curve, result: Report) -> float | None:
    if result.is_warming_up:
        return None
    index = int(np.argmax(rate.values))
    peak = float(rate.values[index])
    recipe = result.schedule
    nearest = result.nearest_schedule
    if (
        nearest is not None
        and nearest.leaves_at is not None
        and nearest.leaves_at > rate.step(index)
    ):
        recipe = nearest.text
    if recipe is not None and 0 < index < len(rate.steps) - 1:
        # The warm-up may have ended between two logged steps.
        steps = np.linspace(rate.step(index - 1), rate.step(index + 1), _PROBES_OF_A_PEAK)
        peak = float(np.max(parse(recipe)(steps.round())))
    return rounded(peak) if peak > 0 else None


def _peak_in_name(path: Path) -> float | None:
    """The last rate in the path, since a folder above may be named after the whole sweep."""
    rates = [float(text) for text in _RATE_IN_NAME.findall(str(path))]
    return rates[-1] if rates and 0 < rates[-1] < np.inf else None
