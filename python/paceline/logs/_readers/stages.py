"""Several runs in one file, as when a script trains in stages or is started afresh."""

from typing import NamedTuple

import numpy as np

from paceline._diagnosis.curve import Indices
from paceline._support.text import escape_for_terminal
from paceline.logs._log import Steps, Unit
from paceline.logs._readers.columns import Floats, Rows, warn

_MOST_NAMED = 5


class OnlyOneRunError(ValueError):
    """A later run was asked for, and the log holds just one."""


class Placed(NamedTuple):
    """The values of one series, each with its row and its step."""

    rows: Rows
    steps: Steps
    values: Floats
    unit: Unit


class _Stretch(NamedTuple):
    """Consecutive losses of one run. A run has several if it was resumed after a false start."""

    first_row: int
    last_row: int
    first_step: float
    last_step: float
    metric: str
    run: int  # It is counted among the runs of that metric.
    ends_in_nan: bool


def one_run(
    placed: dict[str, Placed], losses: list[str], known_runs: dict[str, Indices], run: int | None
) -> dict[str, Placed]:
    """Return the series of one run.

    Args:
        placed: Every series of the file.
        losses: The names of the series that show training, with the main one first.
        known_runs: The run of each value, for the series whose reader has told them apart.
        run: The run's number, from 1. By default it is the one that reaches the highest step.
    """
    stretches = _find_stretches(placed, losses, known_runs)
    runs: dict[tuple[str, int], list[_Stretch]] = {}
    for stretch in stretches:
        runs.setdefault((stretch.metric, stretch.run), []).append(stretch)
    if run is not None and run > max(len(runs), 1):
        kind = ValueError if len(runs) > 1 else OnlyOneRunError
        raise kind(f"there is no run {run}: the log holds {max(len(runs), 1)}")
    if len(runs) < 2:
        return placed
    if run is None:
        last_steps = [run_stretches[-1].last_step for run_stretches in runs.values()]
        run = len(runs) - int(np.argmax(last_steps[::-1]))
        _warn_of(list(runs.values()), run)

    chosen = list(runs)[run - 1]
    is_chosen = np.array([(stretch.metric, stretch.run) == chosen for stretch in stretches])
    bounds = np.array([stretch[:4] for stretch in stretches]).T
    kept = {}
    for name, series in placed.items():
        own = is_chosen[_stretch_indices(series, bounds, placed[losses[0]].unit)]
        if own.any() or len(series.rows) == 0:
            kept[name] = Placed(
                series.rows[own], series.steps[own], series.values[own], series.unit
            )
    return kept


def _find_stretches(
    placed: dict[str, Placed], losses: list[str], known_runs: dict[str, Indices]
) -> list[_Stretch]:
    """A stage may give its loss another name, which then stands before or after the main one."""
    stretches: list[_Stretch] = []
    for name in sorted(losses, key=lambda name: name not in known_runs):
        rows, steps, values, unit = placed[name]
        if len(rows) < 2 or unit == "positions":
            continue
        if stretches:
            overlaps = any(s.first_row <= rows[-1] and rows[0] <= s.last_row for s in stretches)
            carries_on = steps[0] > max(steps[1] - steps[0], 1)
            is_of_training = name in known_runs or not known_runs
            if overlaps or carries_on or not is_of_training:
                continue
            if unit != placed[stretches[0].metric].unit:
                continue
        runs = known_runs[name] if name in known_runs else _runs_by_fresh_starts(steps)
        firsts = np.flatnonzero(np.diff(runs, prepend=-1))
        lasts = np.append(firsts[1:], len(rows)) - 1
        for first, last in zip(firsts, lasts, strict=True):
            bounds = rows[first].item(), rows[last].item(), steps[first].item(), steps[last].item()
            stretches.append(
                _Stretch(*bounds, name, runs[first].item(), not np.isfinite(values[last]))
            )
    return sorted(stretches)


def _runs_by_fresh_starts(steps: Steps) -> Indices:
    """A run starts where the steps go back to their beginning, and not only to a checkpoint."""
    is_fresh_start = np.zeros(len(steps), bool)
    back = np.flatnonzero(steps[1:] < steps[:-1]) + 1
    is_newest_first = not np.any(steps[1:] > steps[:-1])
    if len(back) > 0 and not is_newest_first:
        start = steps[back]
        gap = steps[np.minimum(back + 1, len(steps) - 1)] - start
        is_first_line = (start <= np.maximum(gap, 1)) & (start == steps[0])
        logs_less_often = (start <= gap) & (gap > np.median(np.diff(steps)))
        is_fresh_start[back] = (start < steps[0]) | is_first_line | logs_less_often
    return np.cumsum(is_fresh_start)


def _stretch_indices(series: Placed, bounds: Floats, unit: Unit) -> Indices:
    """Between two stretches' losses, an evaluation either closes the one or opens the other."""
    first_rows, last_rows, first_steps, last_steps = bounds
    index = np.maximum(np.searchsorted(first_rows, series.rows, "right") - 1, 0)
    opens = (series.rows > last_rows[index]) & (series.steps < last_steps[index])
    opens &= series.steps <= np.append(first_steps, -np.inf)[index + 1]
    return np.asarray(index + (opens & (series.unit == unit)))


def _warn_of(runs: list[list[_Stretch]], chosen: int) -> None:
    others: list[str] = []
    for number, stretches in enumerate(runs, 1):
        if number != chosen and len(others) < _MOST_NAMED:
            name = escape_for_terminal(stretches[0].metric)
            last_step = stretches[-1].last_step
            line = stretches[0].first_row
            ending = ", ending in NaN" if stretches[-1].ends_in_nan else ""
            others.append(
                f"run {number} ({name!r} up to {last_step:,.12g}, from line {line}{ending})"
            )
    if len(runs) - 1 > _MOST_NAMED:
        others.append("and more")
    warn(
        f"the steps start afresh, so the log holds {len(runs)} runs. The longest, run {chosen}, is "
        f"read. Choose another with --run or run=: {', '.join(others)}"
    )
