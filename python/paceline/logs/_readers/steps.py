"""Giving each column its steps, and dropping what a resumed run went back over.

Steps come from a counter such as `global_step` or `iter`. Without one they are the epochs, or else
the values are counted from 0. A step that starts again with each epoch is made to run on. Unless
the log gives an epoch's length, that is taken from its last logged step, which may be too short.
"""

from typing import NamedTuple

import numpy as np

from paceline._support.text import escape_for_terminal
from paceline.logs._log import Log, Series, Steps, Unit
from paceline.logs._names import (
    counters_among,
    epochs_among,
    is_held_out,
    is_loss,
    losses_among,
    rewards_among,
    validation_among,
)
from paceline.logs._readers.columns import Column, Columns, Floats, Rows, places_among, warn
from paceline.logs._readers.lines import lines_at
from paceline.logs._readers.resumes import Resumes
from paceline.logs._readers.stages import Placed, one_run


class _Counter(NamedTuple):
    rows: Rows
    steps: Steps
    unit: Unit


def to_log(found: Columns, run: int | None = None) -> Log:
    """This empties the columns."""
    columns = found.numeric()
    names = counters_among(name for name in columns if columns[name].steps is None)
    if names and columns[names[0]].trouble:
        raise ValueError(columns[names[0]].trouble)
    names = [name for name in names if not columns[name].trouble]
    step_name = names[0] if names and len(columns) > 1 else None
    others = [column for name, column in columns.items() if name not in names]
    if not columns or (others and all(column.trouble for column in others)):
        raise ValueError(others[0].trouble if others else "the log holds no numbers")
    counters = [_counter(columns, name) for name in names]
    placed = {name: _placed(name, column, counters) for name, column in columns.items()}
    known_runs = {name: column.runs for name, column in columns.items() if column.runs is not None}
    placed = one_run(placed, _trained_by(placed) if found.is_one_run else [], known_runs, run)
    loss = next(iter(_trained_by(placed)), None) if found.is_one_run else None
    lengths = found.lengths if loss is None else _stated_lengths(found, placed[loss].rows)
    series: dict[str, Series] = {}
    last_rows: dict[str, int] = {}
    resumes = Resumes(found.restarts, loss, names)
    # Counters come last, and rewind only with the rest: a row for the best checkpoint, as
    # Lightning adds after a test, has an earlier step and is not a resume.
    for name in sorted(placed, key=lambda name: (name in names, name != loss)):
        column = columns[name]
        rows, steps, values, unit = placed.pop(name)
        if len(rows) and not column.trouble and (name not in names or resumes.dropped):
            kept = resumes.surviving(name, rows, steps, unit)
            steps, values = steps[kept], values[kept]
            if len(values):
                last_rows[name] = int(rows[kept][-1])
            else:
                column.refuse(
                    f"{escape_for_terminal(name)!r} has values only where a resume went back "
                    "over them"
                )
        series[name] = Series(_whole(steps), values, column.spellings, unit, column.trouble)
    resumes.warn()
    log = Log({name: series[name] for name in columns if name in series}, step_name)
    log._lengths = lengths
    log._failure = found.failure
    log._shares_steps = found.is_one_run
    log._results = found.results
    if found.printed_text is not None:
        lines = lines_at(found.printed_text, last_rows.values())
        log._last_lines = {name: lines[row] for name, row in last_rows.items()}
    return log


def _stated_lengths(found: Columns, loss_rows: Rows) -> dict[Unit, float]:
    """A total that is printed beside the loss gives the length only if it never changes."""
    lengths = dict(found.lengths)
    for unit, totals in found.totals.items():
        stated = latest(totals.rows, totals.lengths, loss_rows, np.nan)
        stated = stated[np.isfinite(stated)]
        if len(stated) > 0 and stated.min() == stated.max() > 0:
            lengths[unit] = float(stated[0])
    return lengths


def _trained_by(placed: dict[str, Placed]) -> list[str]:
    """The series that show how training went on, with the main one first."""
    main = losses_among({name: len(each.rows) for name, each in placed.items()})
    others = [name for name in placed if is_loss(name) and not is_held_out(name)]
    return [*main, *others] or rewards_among(placed) or validation_among(placed)[:1]


def warn_stepless(line: int, name: str) -> None:
    warn(f"line {line} has {escape_for_terminal(name)!r} but no step, and is left out")


def latest(marked_rows: Rows, marks: Floats, rows: Rows, default: float) -> Floats:
    """For each of `rows`, the mark that stands on it or most recently before it."""
    return np.append(default, marks)[np.searchsorted(marked_rows, rows, "right")]


def starts_again_each_epoch(steps: Floats, epochs: Floats) -> bool:
    """Whether every epoch is known, and the steps go back at most of the new ones."""
    moves = np.diff(steps)[np.diff(epochs) > 0]
    return bool(2 * np.count_nonzero(moves < 0) > len(moves) and np.isfinite(epochs).all())


def run_on(steps: Floats, epochs: Floats) -> Floats:
    """Steps that start again with each epoch are made to run on. Others are left as they are.

    An epoch has one offset however often it was begun, so a resume still shows as a rewind.
    """
    if not starts_again_each_epoch(steps, epochs):
        return steps
    distinct, which = np.unique(epochs, return_inverse=True)
    firsts, lasts = np.full(len(distinct), np.inf), np.full(len(distinct), -np.inf)
    np.fmin.at(firsts, which, steps)
    np.fmax.at(lasts, which, steps)
    # An epoch is at least as long as its last logged step says.
    lengths = np.where(firsts[1:] <= lasts[:-1], lasts[:-1] + (firsts.min() == 0), 0)
    offsets = np.cumsum(np.append(0, lengths))
    return np.asarray(steps + offsets[which])


def _counter(columns: dict[str, Column], name: str) -> _Counter:
    rows, steps = columns[name].arrays()
    if not np.isfinite(steps).all():
        row = rows[~np.isfinite(steps)][0]
        raise ValueError(
            f"line {row}: {escape_for_terminal(name)!r} must be finite, as it counts the steps"
        )
    if epochs_among([name]):
        return _Counter(rows, _whole(steps), "epochs")
    for epoch_name in epochs_among(columns)[:1] if np.any(steps[1:] < steps[:-1]) else []:
        epoch_rows, epochs = columns[epoch_name].arrays()
        if len(epochs):
            steps = run_on(steps, latest(epoch_rows, epochs, rows, epochs[0]))
    return _Counter(rows, _whole(steps), "steps")


def _placed(name: str, column: Column, counters: list[_Counter]) -> Placed:
    """By the best counter that shares the column's rows."""
    rows, values = column.taken()
    if column.steps is not None:
        return Placed(rows, column.steps, values, column.unit)
    for counter in counters:
        if np.array_equal(counter.rows, rows):
            return Placed(counter.rows, counter.steps, values, counter.unit)
        nearest, shared = places_among(counter.rows, rows)
        if 2 * np.count_nonzero(shared) >= len(rows):
            if not shared.all() and not counters_among([name]):
                warn_stepless(rows[~shared][0], name)
            steps = counter.steps[nearest[shared]]
            return Placed(rows[shared], steps, values[shared], counter.unit)
    return Placed(rows, np.arange(len(rows), dtype=np.int64), values, "positions")


def _whole(steps: Steps) -> Steps:
    """As integers, if that loses nothing."""
    if steps.dtype == np.int64 or max(steps.max(initial=0), -steps.min(initial=0)) > 2**53:
        return steps
    whole = steps.astype(np.int64)
    return whole if np.array_equal(whole, steps) else steps
