"""Tables in which a cell of text says what its row's numbers are: a phase, or a metric's name."""

import numpy as np

from paceline.logs._names import PHASE_KEYS, bare, counters_among, is_held_out, rates_among
from paceline.logs._readers.cells import Cells, Mask
from paceline.logs._readers.columns import Column, Columns, Rows, numbered

_NAME_KEYS = ("tag", "key", "metric", "name", "variable")
_MAX_LABELS = 1000  # A column with more of them holds free text.


class Labels:
    """The label of each row, in one column."""

    def __init__(self, name: str) -> None:
        self.is_phase = bare(name) in PHASE_KEYS
        self._codes: dict[str, int] = {}
        self._rows = Column()

    @staticmethod
    def may_be_in(name: str) -> bool:
        return bare(name) in PHASE_KEYS + _NAME_KEYS

    def add(self, lines: Rows, cells: Cells, which: Mask) -> None:
        if len(self._codes) <= _MAX_LABELS:
            labels, places = cells.distinct(which)
            codes = [self._codes.setdefault(label, len(self._codes)) for label in labels]
            self._rows.extend(lines[which], np.array(codes, np.float64)[places])

    def regroup(self, columns: Columns) -> None:
        """Only a column that mixes several kinds of row is divided, so no other loses its name."""
        if not 1 < len(self._codes) <= min(_MAX_LABELS, len(self._rows) - 1):
            return
        numeric = columns.numeric()
        shared = counters_among(numeric) + rates_among(n for n in numeric if bare(n) != "value")
        for name in numeric:
            if self.is_phase and name not in shared and not is_held_out(name):
                names = [f"{each}/{name}" if is_held_out(each) else name for each in self._codes]
                self._divide(columns, name, names)
            elif not self.is_phase and bare(name) == "value":
                self._divide(columns, name, list(self._codes))

    def _divide(self, columns: Columns, name: str, names: list[str]) -> None:
        """`names` has a series for each label. Rows with no label stay under `name`."""
        whole, (labelled, codes) = columns[name], self._rows.arrays()
        rows, values = whole.arrays()
        nearest = np.minimum(np.searchsorted(labelled, rows), len(labelled) - 1)
        names = [numbered(each, 2) if each != name and each in columns else each for each in names]
        parts, part_of = np.unique([*names, name], return_inverse=True)
        own = part_of[np.where(labelled[nearest] == rows, codes[nearest], -1).astype(np.intp)]
        used = {str(parts[part]): part for part in np.unique(own)}
        if len(used) < 2:
            return
        columns[name] = Column()
        for each, part in used.items():
            column = columns[each]
            column.extend(rows[own == part], values[own == part])
            column.spellings, column.trouble = whole.spellings, whole.trouble
