"""Rows in which some text says what their numbers are: a phase, or a metric's name."""

import re

import numpy as np
from numpy.typing import NDArray

from paceline.logs._names import (
    NAME_KEYS,
    PHASE_KEYS,
    counters_among,
    is_held_out,
    rates_among,
    simplify_name,
)
from paceline.logs._readers.columns import Column, Columns, Rows, numbered, places_among

_VALUE = re.compile(r"(.+/)?value", re.IGNORECASE)  # It may have a phase in front.
_MAX_LABELS = 1000  # A column with more of them holds free text.


class Labels:
    """The label of each row, in one column."""

    def __init__(self, name: str) -> None:
        self.is_phase = simplify_name(name) in PHASE_KEYS
        self._codes: dict[str, int] = {}
        self._rows = Column()

    @staticmethod
    def may_be_in(name: str) -> bool:
        return simplify_name(name) in PHASE_KEYS + NAME_KEYS

    def add(self, row: int, label: str) -> None:
        if len(self._codes) <= _MAX_LABELS:
            self._rows.add(row, self._codes.setdefault(label, len(self._codes)))

    def extend(self, rows: Rows, labels: list[str], places: NDArray[np.int32 | np.intp]) -> None:
        """Each row has the label at its place."""
        if len(self._codes) <= _MAX_LABELS:
            codes = [self._codes.setdefault(label, len(self._codes)) for label in labels]
            self._rows.extend(rows, np.array(codes, np.float64)[places])

    def regroup(self, columns: Columns) -> None:
        """Only a column that mixes several kinds of row is divided, so no other loses its name."""
        if not 1 < len(self._codes) <= min(_MAX_LABELS, len(self._rows) - 1):
            return
        numeric = columns.numeric()
        named = [name for name in numeric if simplify_name(name) != "value"]
        shared = counters_among(numeric) + rates_among(named)
        for name in numeric:
            if self.is_phase and name not in shared and not is_held_out(name):
                names = [f"{each}/{name}" if is_held_out(each) else name for each in self._codes]
                self._divide(columns, name, names)
            elif not self.is_phase and (value := _VALUE.fullmatch(name)):
                self._divide(columns, name, [(value[1] or "") + each for each in self._codes])

    def _divide(self, columns: Columns, name: str, names: list[str]) -> None:
        """`names` has a series for each label. Rows with no label stay under `name`."""
        whole, (labelled, codes) = columns[name], self._rows.arrays()
        rows, values = whole.arrays()
        nearest, is_labelled = places_among(labelled, rows)
        names = [numbered(each, 2) if each != name and each in columns else each for each in names]
        parts, part_of = np.unique([*names, name], return_inverse=True)
        own = part_of[np.where(is_labelled, codes[nearest], -1).astype(np.intp)]
        used = {str(parts[part]): part for part in np.unique(own)}
        if len(used) < 2 and self.is_phase:
            return
        columns[name] = Column()
        for each, part in used.items():
            column, which = columns[each], own == part
            column.extend(rows[which], values[which])
            column.spellings, column.trouble = whole.spellings, whole.trouble
