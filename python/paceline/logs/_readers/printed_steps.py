"""The steps of printed lines: from their own counters, or else from the lines before them."""

from typing import NamedTuple

import numpy as np

from paceline.logs._log import Unit
from paceline.logs._names import is_held_out
from paceline.logs._readers.columns import Floats, Rows
from paceline.logs._readers.fields import Role
from paceline.logs._readers.shapes import Shape
from paceline.logs._readers.steps import latest, run_on

Count = tuple[int, int, int]  # The line of a bar with no values, its count, and its total.


class Marks(NamedTuple):
    lines: Rows
    steps: Floats
    unit: Unit


def counted_by(shape: Shape) -> Role | None:
    """A validation pass counts its own batches, which say nothing of how far training has come."""
    roles: list[Role] = (
        ["step", "epoch"] if shape.fields.is_held_out else ["step", "batch", "epoch"]
    )
    return next((role for role in roles if role in shape.roles), None)


def gathered(shapes: list[Shape], numbers: list[Floats]) -> tuple[Rows, Floats]:
    """The lines of several shapes, and one number from each line, in the file's order."""
    lines = np.concatenate([np.empty(0, np.intc), *(shape.lines for shape in shapes)])
    order = np.argsort(lines, kind="stable")
    return lines[order], np.concatenate([np.empty(0), *numbers])[order]


class Timeline:
    """Places each kind of line, where a kind is the shapes that one print statement gives."""

    def __init__(self, kinds: list[list[Shape]], counts: list[Count]) -> None:
        training = [
            kind
            for kind in kinds
            if not kind[0].fields.is_held_out and (sum(map(len, kind)) > 1 or kind[0].is_heading)
        ]
        with_epochs = [kind for kind in training if any("epoch" in shape.roles for shape in kind)]
        self._epochs = Marks(*_counts(_longest(with_epochs), "epoch"), "epochs")
        counting = _longest([kind for kind in training if counted_by(kind[0]) in ("step", "batch")])
        beside = None if counting else _bar_beside(self._epochs, counts)
        self._bar: Marks | None = None if beside is None else beside[0]
        steps = self._own(counting) if counting else self._bar
        self._sources = [self._epochs] if steps is None else [steps, self._epochs]
        epochs = _counts(_longest(with_epochs), "epochs")[1]
        stated: dict[Unit, Floats] = {
            "steps": self._step_totals(counting, epochs) if beside is None else beside[1],
            "epochs": epochs,
        }
        # What the run was set to take. Totals that change belong to several stages.
        self.lengths = {
            unit: float(each[0])
            for unit, each in stated.items()
            if len(each) and each.min() == each.max() > 0
        }

    def marks_of(self, kind: list[Shape]) -> Marks | None:
        """None if nothing in the log says where these lines stand."""
        fields, role = kind[0].fields, counted_by(kind[0])
        lines = np.sort(np.concatenate([shape.lines for shape in kind]))
        if role == "epoch" and (bar := self._bar) is not None:
            return Marks(lines, latest(bar.lines, bar.steps, lines, 0), "steps")
        if role is not None:
            own = self._own(kind)
            if not (fields.is_held_out and self._counts_batches(own)):
                return own
        is_test = fields.is_held_out or all(is_held_out(name) for name, _ in fields.values)
        for source in self._sources:
            if not len(source.lines):
                continue
            if (
                source is not self._bar
                and len(source.lines) == len(lines)
                and np.all(lines < source.lines)
            ):
                return source._replace(lines=lines)  # The step is printed after its values.
            steps = latest(source.lines, source.steps, lines, 0)
            changes = np.count_nonzero(np.diff(steps))
            if is_test or changes >= 0.7 * (len(lines) - 1):
                return Marks(lines, steps, source.unit)
        return None

    def _step_totals(self, counting: list[Shape], epochs: Floats) -> Floats:
        """In "epoch 1/3, step 5/90", only a second epoch shows what the 90 is the length of."""
        totals, own = _counts(counting, "total")[1], _counts(counting, "step")[1]
        lines, steps, _ = self._sources[0]
        seen = np.unique(latest(self._epochs.lines, self._epochs.steps, lines, -1))
        if len(self._epochs.lines) and len(seen) == 1:
            return totals[:0]
        if np.array_equal(own, steps):
            return totals
        return totals * epochs[0] if len(np.unique(epochs)) == 1 else totals[:0]

    def _counts_batches(self, evaluation: Marks) -> bool:
        """In "Eval step 3/50", the step goes back to its start while training goes on."""
        rewinds = [np.count_nonzero(np.diff(e.steps) < 0) for e in (evaluation, self._sources[0])]
        return len(self._sources[0].lines) > 0 and bool(rewinds[0] > rewinds[1] + 1)

    def _own(self, kind: list[Shape]) -> Marks:
        role = counted_by(kind[0])
        assert role is not None
        lines, steps = _counts(kind, role)
        if role == "epoch" or not len(lines):
            return Marks(lines, steps, "epochs")
        epoch_lines, epochs = _counts(kind, "epoch")
        if not len(epochs):
            epoch_lines, epochs, _ = self._epochs
        totals = _counts(kind, "total")[1]
        total = float(np.median(totals)) if len(totals) else None
        if len(epochs):
            epochs = latest(epoch_lines, epochs, lines, epochs[0] - 1)
            if np.ptp(steps) == 0 < np.ptp(epochs):  # It is the epoch's last batch every time.
                return Marks(lines, epochs, "epochs")
        elif role == "batch":
            epochs = _implied_epochs(steps, total)
        return Marks(lines, run_on(steps, epochs, total) if len(epochs) else steps, "steps")


def _bar_beside(epochs: Marks, counts: list[Count]) -> tuple[Marks, Floats] | None:
    """transformers prints fractions of an epoch, and leaves the step and the total to its bar."""
    if not counts or not np.any(epochs.steps % 1):
        return None
    lines, done, totals = np.array(counts).T
    before = np.maximum(np.searchsorted(lines, epochs.lines, "right") - 1, 0)
    # A bar may lag. Where it was wiped for the line, it is drawn again below, and up to date.
    after = np.minimum(before + 1, len(lines) - 1)
    is_redrawn = (lines[before] < epochs.lines - 1) & (lines[after] <= epochs.lines + 2)
    shown = np.where(is_redrawn, after, before)
    # An evaluation has a bar of its own, which stands at its end when the result is printed.
    own = np.isin(totals, totals[shown][done[shown] < totals[shown]])
    steps = np.where(own[shown], done[shown], latest(lines[own], done[own], epochs.lines, 0))
    if np.any((np.diff(epochs.steps) > 0) & (np.diff(steps) <= 0)):  # The lines came in bursts.
        return None
    marked, marks = np.append(lines[own], epochs.lines), np.append(done[own], steps).astype(float)
    by_line = np.argsort(marked, kind="stable")
    return Marks(marked[by_line], marks[by_line], "steps"), totals[own]


def _longest(kinds: list[list[Shape]]) -> list[Shape]:
    return max(kinds, key=lambda kind: sum(map(len, kind)), default=[])


def _counts(shapes: list[Shape], role: Role) -> tuple[Rows, Floats]:
    shapes = [shape for shape in shapes if role in shape.roles]
    lines, counts = gathered(shapes, [shape.numbers(shape.roles[role]) for shape in shapes])
    return lines[np.isfinite(counts)], counts[np.isfinite(counts)]


def _implied_epochs(batches: Floats, total: float | None) -> Floats:
    """A count that goes back from near its end starts an epoch. From elsewhere, it is a resume."""
    moves = np.diff(batches)
    is_new = moves < 0
    if total is not None:
        is_new &= batches[:-1] + max(2 * moves.max(initial=0), total / 10) >= total
        is_new &= batches[1:] <= total / 2
    return np.cumsum(np.append(1.0, is_new))
