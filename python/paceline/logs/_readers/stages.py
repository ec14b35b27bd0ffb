"""Several runs in one file, as when a script trains in stages or is started afresh."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._support.text import escape_for_terminal
from paceline.logs._log import Steps, Unit
from paceline.logs._readers.columns import Floats, Rows, warn

_MOST_NAMED = 5


class Placed(NamedTuple):
    rows: Rows
    steps: Steps
    values: Floats
    unit: Unit


class _Run(NamedTuple):
    metric: str
    first_row: int
    last_row: int
    first_step: float
    last_step: float


def one_run(placed: dict[str, Placed], losses: list[str], run: int | None) -> dict[str, Placed]:
    """The series of the given run, or else of the longest. The main loss comes first."""
    runs = _runs_of(placed, losses)
    if run is not None and run > max(len(runs), 1):
        raise ValueError(f"there is no run {run}: the log holds {max(len(runs), 1)}")
    if len(runs) < 2:
        return placed
    if run is None:
        run = max(range(len(runs), 0, -1), key=lambda number: runs[number - 1].last_step)
        _warn_of(runs, run)
    bounds, unit = np.array([each[1:] for each in runs]).T, placed[losses[0]].unit
    kept = {name: _numbers_of(each, bounds, unit) == run for name, each in placed.items()}
    return {
        name: Placed(rows[own], steps[own], values[own], own_unit)
        for name, (rows, steps, values, own_unit) in placed.items()
        if (own := kept[name]).any() or not len(rows)
    }


def _runs_of(placed: dict[str, Placed], losses: list[str]) -> list[_Run]:
    """A stage may give its loss another name, which then stands before or after the main one."""
    runs: list[_Run] = []
    for name in losses:
        rows, steps, _, unit = placed[name]
        if len(rows) < 2 or unit != placed[losses[0]].unit or unit == "positions":
            continue
        if any(each.first_row <= rows[-1] and rows[0] <= each.last_row for each in runs):
            continue
        if runs and steps[0] > max(steps[1] - steps[0], 1):  # It carries on from another stage.
            continue
        firsts = np.append(0, _fresh_starts(steps))
        lasts = np.append(firsts[1:], len(rows)) - 1
        facts = (each.tolist() for each in (rows[firsts], rows[lasts], steps[firsts], steps[lasts]))
        runs += [_Run(name, *each) for each in zip(*facts, strict=True)]
    return sorted(runs, key=lambda each: each.first_row)


def _fresh_starts(steps: Steps) -> NDArray[np.intp]:
    """Where the steps go back to their beginning. A resume goes back only to a checkpoint."""
    back = np.flatnonzero(steps[1:] < steps[:-1]) + 1
    if not len(back) or not np.any(steps[1:] > steps[:-1]):  # Or sorted with the newest first.
        return back[:0]
    start, gap = steps[back], steps[np.minimum(back + 1, len(steps) - 1)] - steps[back]
    is_first_line = start <= np.maximum(gap, 1)
    is_rarer = (start <= gap) & (gap > np.median(np.diff(steps)))  # This stage logs less often.
    return np.asarray(back[(start < steps[0]) | (is_first_line & (start == steps[0])) | is_rarer])


def _numbers_of(series: Placed, bounds: Floats, unit: Unit) -> NDArray[np.intp]:
    """Between two runs' losses, an evaluation either closes the one or opens the other."""
    first_rows, last_rows, first_steps, last_steps = bounds
    index = np.maximum(np.searchsorted(first_rows, series.rows, "right") - 1, 0)
    opens = (series.rows > last_rows[index]) & (series.steps < last_steps[index])
    opens &= series.steps <= np.append(first_steps, -np.inf)[index + 1]
    return np.asarray(index + 1 + (opens & (series.unit == unit)))


def _warn_of(runs: list[_Run], chosen: int) -> None:
    others = [
        f"run {number} ({escape_for_terminal(each.metric)!r} up to {each.last_step:,.12g}, "
        f"from line {each.first_row})"
        for number, each in enumerate(runs, 1)
        if number != chosen
    ]
    warn(
        f"the steps start afresh, so the log holds {len(runs)} runs. The longest, run {chosen}, is "
        f"read. Choose another with --run or run=: {', '.join(others[:_MOST_NAMED])}"
        + ", and more"
        * (len(others) > _MOST_NAMED)
    )
