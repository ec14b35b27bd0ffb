"""Collecting the values that a reader finds, and giving them their steps."""

import warnings
from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from paceline._text import inert, listing
from paceline.logs._log import Log, Series
from paceline.logs._names import counters_among, epochs_among

MAX_COLUMNS = 10_000


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


class Column:
    """The values under one name, each with the number of its row."""

    def __init__(self) -> None:
        self.rows = array("q")
        self.values = array("d")
        self.spellings: list[str] | None = None
        self.words = 0  # Cells that held something else than a number,
        self.first_word = ""  # and where the first of them stood.

    def add(self, row: int, value: float) -> None:
        self.rows.append(row)
        self.values.append(value)

    def add_word(self, line: int, text: str) -> None:
        self.words += 1
        self.first_word = self.first_word or f"line {line} has {inert(text)!r}"

    def note_spellings(self, texts: Iterable[str]) -> None:
        longest = max(texts, key=len, default="")
        self.spellings = [*(self.spellings or [])[-20:], longest]


class Columns(dict[str, Column]):
    """A log's columns by name. Rows are numbered in the file's order, by line if it has lines."""

    def __init__(self) -> None:
        super().__init__()
        self.restarts: list[int] = []  # The rows where a header was repeated.

    def __missing__(self, name: str) -> Column:
        if len(self) >= MAX_COLUMNS:
            raise ValueError(f"a log may have at most {MAX_COLUMNS:,} names")
        column = self[name] = Column()
        return column

    def numeric(self, *, strict: bool = True) -> dict[str, Column]:
        """Those that hold numbers. Text in the midst of one is an error, or else a warning."""
        found = {
            name: each for name, each in self.items() if len(each.values) >= max(each.words, 1)
        }
        for name, column in found.items():
            if column.words:
                problem = f"{column.first_word} under {inert(name)!r}, which is not a number"
                if strict:
                    raise ValueError(problem)
                warn(f"{problem}; it is left out")
        return found

    def to_log(self, *, strict: bool = True) -> Log:
        columns = self.numeric(strict=strict)
        if not columns:
            raise ValueError("the log holds no numbers")
        counters = counters_among(columns)
        places = {name: _places(columns, name) for name in counters}
        series: dict[str, Series] = {}
        rewound: dict[str, int] = {}
        # Counters come last, and rewind only with the rest: a row for the best checkpoint, as
        # Lightning adds after a test, has an earlier step and is not a resume.
        for name in sorted(columns, key=counters.__contains__):
            column = columns[name]
            rows, values = np.array(column.rows), np.array(column.values)
            steps = _steps_of(name, rows, list(places.values()))
            known = np.flatnonzero(~np.isnan(steps))
            kept = self._in_order(rows, steps, known)
            if len(kept) < len(known) and name not in counters:
                rewound[name] = len(known) - len(kept)
            elif len(kept) < len(known) and not rewound:
                kept = known
            steps = steps[kept]
            is_whole = bool(np.all((steps == np.floor(steps)) & (np.abs(steps) <= 2**53)))
            series[name] = Series(
                steps.astype(np.int64) if is_whole else steps, values[kept], column.spellings
            )
        if rewound:
            warn(
                f"the steps rewind, as after a resume, so the later values win: up to "
                f"{max(rewound.values())} earlier ones are dropped from {listing(rewound)}"
            )
        in_order = {name: series[name] for name in columns}
        return Log(in_order, counters[0] if counters and len(columns) > 1 else None)

    def _in_order(
        self, rows: NDArray[np.int64], steps: NDArray[np.float64], known: NDArray[np.intp]
    ) -> NDArray[np.intp]:
        """The `known` values, less those that a resumed run went back over."""
        moves = np.diff(steps[known])
        if np.all(moves <= 0) and np.count_nonzero(moves) >= 2:  # Sorted with the newest first.
            return known[::-1]
        back = moves < 0
        if self.restarts:  # A step that is repeated only across a resume was done again.
            resumed = np.diff(np.searchsorted(self.restarts, rows[known])) > 0
            if np.all(resumed[moves == 0]):
                back |= moves == 0
        restart_steps = np.append(np.where(back, steps[known][1:], np.inf), np.inf)
        earliest_later = np.minimum.accumulate(restart_steps[::-1])[::-1]
        return known[steps[known] < earliest_later[: len(known)]]


_Places = tuple[NDArray[np.int64], NDArray[np.float64]]


def _places(columns: dict[str, Column], name: str) -> _Places:
    """A counter's rows and steps. One that starts again with each epoch is made to run on."""
    rows, steps = np.array(columns[name].rows), np.array(columns[name].values)
    if not np.isfinite(steps).all():
        row = rows[~np.isfinite(steps)][0]
        raise ValueError(f"line {row}: {inert(name)!r} must be finite, as it counts the steps")
    back = np.flatnonzero(np.diff(steps) < 0)
    for epoch_name in epochs_among(columns)[:1] if len(back) else []:
        column = columns[epoch_name]
        epochs = np.array(column.values)[np.searchsorted(column.rows, rows, "right") - 1]
        if np.all(epochs[back + 1] > epochs[back]):
            gaps = np.zeros(len(steps))
            gaps[back + 1] = steps[back] - steps[back + 1] + 1
            steps += np.cumsum(gaps)
    return rows, steps


def _steps_of(name: str, rows: NDArray[np.int64], counters: list[_Places]) -> NDArray[np.float64]:
    """By the best counter that shares the series' rows; NaN where it is missing."""
    for counter_rows, counter_steps in counters:
        nearest = np.minimum(np.searchsorted(counter_rows, rows), len(counter_rows) - 1)
        shared = counter_rows[nearest] == rows
        if 2 * np.count_nonzero(shared) >= len(rows):
            if not shared.all():
                warn(f"line {rows[~shared][0]} has {inert(name)!r} but no step, and is left out")
            return np.where(shared, counter_steps[nearest], np.nan)
    return np.arange(len(rows), dtype=np.float64)
