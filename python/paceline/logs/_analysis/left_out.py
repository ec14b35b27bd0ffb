"""The logged values that a verdict, a ranking and a forecast leave out, since they would mislead.

- A rollback undoes updates, and their losses and evaluations stay in the log.
- transformers counts a NaN loss as about 0 in its logged mean, which then looks far too good.
"""

import copy

import numpy as np
from numpy.typing import NDArray

from paceline._diagnosis.curve import Floats, latest_indices
from paceline._diagnosis.trend import CLEAR_CHANGE
from paceline.logs._analysis.decisions import LoggedDecision
from paceline.logs._analysis.rollbacks import find_rollbacks
from paceline.logs._log import Log, Series
from paceline.logs._names import (
    counters_among,
    decision_key,
    is_held_out,
    rates_among,
    simplify_name,
)

_Flags = NDArray[np.bool_]


def without_misleading_values(log: Log) -> Log:
    """Return the log without them. Its rates, its counters and its decisions stay whole."""
    rollbacks = find_rollbacks(log)
    whole_names = {*rates_among(log.names), *counters_among(log._series)} - {log.training_loss}
    shortened = copy.copy(log)
    shortened._series = dict(log._series)
    for name, series in log._series.items():
        if series.trouble or name in whole_names or decision_key(name):
            continue
        own_rollbacks = [each for each in rollbacks if each.concerns(name, series.unit)]
        is_left_out = _find_undone(series, own_rollbacks, is_evaluation=is_held_out(name))
        if name == log.training_loss:
            if series.unit == "steps":
                is_left_out |= _find_lowered_means(log, series)
            shortened._left_out_to = series.steps[is_left_out].max(initial=0).item()
        if is_left_out.any():
            steps, values = series.steps[~is_left_out], series.values[~is_left_out]
            shortened._series[name] = series._replace(steps=steps, values=values)
    return shortened


def _find_undone(series: Series, rollbacks: list[LoggedDecision], *, is_evaluation: bool) -> _Flags:
    is_undone = np.zeros(len(series.steps), np.bool_)
    for rollback in rollbacks:
        assert rollback.undone_after is not None
        first = np.searchsorted(series.steps, rollback.undone_after, "right")
        if is_evaluation:
            end = np.searchsorted(series.steps, rollback.decided_at, "right")
        else:  # The next row may be a mean that began before the rollback.
            end = np.searchsorted(series.steps, rollback.logged_at, "left") + 1
        is_undone[first:end] = True
    return is_undone


def _find_lowered_means(log: Log, loss: Series) -> _Flags:
    """Find the rows with enough NaN updates to lower their mean clearly, and where it did fall.

    Such rows at the log's end stay, since they may be how the run failed.
    """
    updates_per_row = np.diff(loss.steps, prepend=0)
    is_doubtful = _count_failed_updates(log, loss) > CLEAR_CHANGE * updates_per_row
    sound_rows = np.flatnonzero(~is_doubtful)
    doubtful_rows = np.flatnonzero(is_doubtful[: sound_rows.max(initial=0)])
    sound_rows_before = sound_rows[latest_indices(sound_rows, doubtful_rows)]
    is_lowered = np.zeros(len(loss.steps), np.bool_)
    is_lowered[doubtful_rows] = loss.values[doubtful_rows] < loss.values[sound_rows_before]
    return is_lowered


def _count_failed_updates(log: Log, loss: Series) -> Floats:
    """Return the fewest updates of each row that can have had a NaN gradient."""
    counts = np.zeros(len(loss.steps))
    for name, series in log._series.items():
        if series.unit != loss.unit or series.trouble or len(series.steps) == 0:
            continue
        key = decision_key(name)
        if key is not None and key.kind == "skipped":
            logged_totals = np.append(0, np.nan_to_num(series.values, posinf=0, neginf=0))
            totals = logged_totals[np.searchsorted(series.steps, loss.steps, "right")]
            counts = np.fmax(counts, np.diff(totals, prepend=0))
        elif simplify_name(name).endswith("gradnorm"):  # It is that of the row's last update.
            counts = np.fmax(counts, np.isin(loss.steps, series.steps[np.isnan(series.values)]))
    return counts
