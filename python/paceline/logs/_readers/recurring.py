"""Telling the series in a run's output from its banners and settings: a series recurs."""

from collections import defaultdict

import numpy as np

from paceline._support.text import escape_for_terminal
from paceline.logs._names import is_held_out, is_loss, is_metric, validation_among
from paceline.logs._readers.columns import (
    MAX_COLUMNS,
    Column,
    Columns,
    Floats,
    Rows,
    numbered,
    warn,
)
from paceline.logs._readers.fields import Role
from paceline.logs._readers.json_logs import SUMMARY_KEY
from paceline.logs._readers.printed_steps import Count, Marks, Timeline, counted_by, gathered
from paceline.logs._readers.shapes import Shape
from paceline.logs._readers.steps import latest, warn_stepless

_MAX_RESTARTS = 5
_MAX_SERIES = MAX_COLUMNS - 1  # The epochs are a column too.

# Lines of one kind come from one print statement: they agree in what counts them, in whether they
# are of held-out data, and in their label.
_Kind = tuple[Role | None, bool, str]


class _Candidate:
    """The values under one name on one kind of line."""

    def __init__(self, name: str, kind: _Kind, places: dict[Shape, int]) -> None:
        self.name, self.kind, self.places = name, kind, places
        self.is_counted = kind[0] is not None
        self.is_metric = is_metric(name)
        self.lines, self.values = gathered([*places], [s.numbers(i) for s, i in places.items()])
        self.varies = bool(np.any(self.values[1:] != self.values[0]))

    def epochs(self) -> "_Candidate":
        """The epochs on the same lines."""
        places = {shape: shape.roles["epoch"] for shape in self.places if "epoch" in shape.roles}
        return _Candidate("", self.kind, places)


def series_among(shapes: list[Shape], counts: list[Count]) -> Columns:
    kinds = _kinds_of(shapes)
    places: defaultdict[tuple[str, _Kind], dict[Shape, int]] = defaultdict(dict)
    for kind, alike in kinds.items():
        for shape in alike:
            for name, place in shape.fields.values:
                places[name, kind].setdefault(shape, place)
    candidates = [_Candidate(name, kind, found) for (name, kind), found in places.items()]
    columns = Columns()
    if not candidates:
        return columns
    main = max(candidates, key=lambda c: (c.varies and c.is_metric, c.is_counted, len(c.lines)))
    chosen = [each for each in candidates if each is main or _is_series(each, main)]
    if len(chosen) > _MAX_SERIES:  # Printed samples of text can name a number anything.
        chosen = sorted(chosen, key=lambda each: -len(each.lines))[:_MAX_SERIES]
    timeline = Timeline(list(kinds.values()), counts)
    columns.lengths = timeline.lengths
    marks = {kind: timeline.marks_of(kinds[kind]) for kind in {each.kind for each in chosen}}
    for name, each in _named(chosen):
        _fill(columns[name], each, marks[each.kind])
    _warn_of_words(chosen, kinds)
    _warn_of_strays(main, candidates)
    own, has_epochs = marks[main.kind], "epoch" in kinds[main.kind][0].roles
    if has_epochs and own is not None and own.unit != "epochs" and "epoch" not in columns:
        _fill(columns["epoch"], main.epochs(), own)
    return columns


def _kinds_of(shapes: list[Shape]) -> dict[_Kind, list[Shape]]:
    kinds: defaultdict[_Kind, list[Shape]] = defaultdict(list)
    second_bars = _second_bars(shapes)
    for shape in shapes:
        if SUMMARY_KEY not in dict(shape.fields.values):
            suffix = f" of {shape.bar_total}" if shape.bar_total in second_bars else ""
            kind = counted_by(shape), shape.fields.is_held_out, shape.fields.label + suffix
            kinds[kind].append(shape)
    for alike in kinds.values():
        usual = max(alike, key=len)
        alike[:] = [shape for shape in alike if not _lists_settings(shape, usual)]
    return kinds


def _lists_settings(shape: Shape, usual: Shape) -> bool:
    """A line such as "Namespace(step=30, lr=0.1, ...)" only happens to share a few names."""
    names = {name for name, _ in shape.fields.values}
    shared = len(names.intersection(dict(usual.fields.values)))
    is_before = shape.lines[0] < usual.lines[0] and 2 * len(shape) <= len(usual)
    return is_before and 0 < shared < len(names) / 2


def _second_bars(shapes: list[Shape]) -> set[str]:
    """The lengths of bars that take turns with the main one, as over the validation data.

    Where there are many lengths, it is the epochs that differ.
    """
    lines: defaultdict[str, list[int]] = defaultdict(list)
    for shape in shapes:
        if shape.bar_total and not shape.fields.is_held_out:
            lines[shape.bar_total].extend(shape.lines)
    if not 2 <= len(lines) <= 3:
        return set()
    main, *others = sorted(lines, key=lambda total: -len(lines[total]))
    first, last = min(lines[main]), max(lines[main])
    return {
        total
        for total in others
        if min(lines[total]) < last
        and max(lines[total]) > first
        and len(lines[total]) < 0.6 * len(lines[main])
    }


def _is_series(candidate: _Candidate, main: _Candidate) -> bool:
    """`main` is the log's longest metric, whose lines show when training went on."""
    if len(main.lines) == 1 or candidate.kind == main.kind:
        return True
    is_early = candidate.lines[0] < main.lines[0]
    if len(candidate.lines) == 1:
        is_validation = bool(validation_among([candidate.name]))
        if is_early:
            is_first_test = is_validation and is_loss(candidate.name)
            return is_first_test or (candidate.is_counted and candidate.is_metric)
        return candidate.is_counted or is_validation
    if not is_early or (candidate.is_metric and candidate.varies):
        return True
    # Settings are printed in a burst before training, by each rank, and again at each restart.
    bursts = len(np.unique(np.searchsorted(main.lines, candidate.lines)))
    if candidate.is_counted and candidate.varies:
        return bursts > 1
    return bursts > _MAX_RESTARTS or bursts >= max(len(main.lines) - 1, 2)


def _named(chosen: list[_Candidate]) -> list[tuple[str, _Candidate]]:
    """Where kinds of line share a name, the commonest keeps it. A stray use of it is dropped."""
    rivals: defaultdict[str, list[_Candidate]] = defaultdict(list)
    for each in chosen:
        rivals[each.name].append(each)
    named = []
    for name, found in rivals.items():
        first, *others = sorted(
            found, key=lambda c: (not (c.is_counted or c.varies), -len(c.lines))
        )
        recurring = [each for each in others if len(each.lines) > 1]
        named += [(name, first), *((numbered(name, i), c) for i, c in enumerate(recurring, 2))]
    return named


def _fill(column: Column, candidate: _Candidate, marks: Marks | None) -> None:
    lines, values = candidate.lines, candidate.values
    for shape, place in candidate.places.items():
        column.note_spellings(shape.spellings(place))
        if candidate.name and (trouble := shape.trouble(candidate.name)):
            column.refuse(trouble)
    if marks is None or column.trouble:
        column.steps, column.unit = np.arange(len(lines), dtype=np.float64), "positions"
        return column.extend(lines, values)
    places = np.searchsorted(marks.lines, lines)
    if not (is_placed := np.searchsorted(marks.lines, lines, "right") > places).all():
        warn_stepless(lines[~is_placed][0], candidate.name)
    lines, values = lines[is_placed], values[is_placed]
    steps = marks.steps[places[is_placed]]
    if len(lines) and any(shape.bar_total is not None for shape in candidate.places):
        kept = _last_drawings(steps, values)
        if is_held_out(candidate.name) and not candidate.kind[1]:  # It stays until the next test.
            kept = kept[np.append(True, values[kept[1:]] != values[kept[:-1]])]
        lines, steps, values = lines[kept], steps[kept], values[kept]
    elif len(lines) and candidate.kind[1] and all("total" in s.roles for s in candidate.places):
        lines, steps, values = _evaluations(candidate, lines, steps, values)
    column.steps, column.unit = steps, marks.unit
    return column.extend(lines, values)


def _evaluations(
    candidate: _Candidate, lines: Rows, steps: Floats, values: Floats
) -> tuple[Rows, Floats, Floats]:
    """One value for each pass over the held-out data: its last running mean, or else its mean."""
    shapes = [*candidate.places]
    batches = latest(*gathered(shapes, [s.numbers(s.roles["total"] - 1) for s in shapes]), lines, 0)
    is_first = np.append(True, (np.diff(steps) != 0) | (np.diff(batches) <= 0))
    firsts, lasts = np.flatnonzero(is_first), np.flatnonzero(np.roll(is_first, -1))
    if any(shape.fields.shows_means for shape in shapes):
        return lines[lasts], steps[lasts], values[lasts]
    return lines[lasts], steps[lasts], np.add.reduceat(values, firsts) / (lasts + 1 - firsts)


def _last_drawings(steps: Floats, values: Floats) -> Rows:
    """A bar is drawn when it moves and when its values change, so a step's last drawing is right.

    If it had values before its first move, it gets them before each, and its last is a repeat.
    """
    kept = np.flatnonzero(np.append(steps[1:] != steps[:-1], True)).astype(np.intc)
    is_stale = steps[0] == 0 and len(kept) > 1 and values[kept[-1]] == values[kept[-2]]
    return kept[:-1] if is_stale else kept


def _warn_of_words(chosen: list[_Candidate], kinds: dict[_Kind, list[Shape]]) -> None:
    """A line such as "step: 5 loss: None" has a shape of its own, and would pass unnoticed."""
    unwarned = {(each.name, each.kind) for each in chosen}
    for kind, shapes in kinds.items():
        for shape in shapes:
            for name, word in shape.fields.worded:
                if (name, kind) in unwarned and name not in dict(shape.fields.values):
                    unwarned.remove((name, kind))
                    warn(
                        f"line {shape.lines[0]} has {escape_for_terminal(word)!r} under "
                        f"{escape_for_terminal(name)!r}, which is not a number; it is left out"
                    )


def _warn_of_strays(main: _Candidate, candidates: list[_Candidate]) -> None:
    """Another process can write into the midst of a line, and spoil its step."""
    usual = dict(max(main.places, key=len).fields.values).keys()
    for each in candidates:
        is_alone = each.name == main.name and len(each.lines) == 1 and not each.is_counted
        if main.is_counted and is_alone and main.lines[0] < each.lines[0] < main.lines[-1]:
            (shape,) = each.places
            if usual <= dict(shape.fields.values).keys():
                warn_stepless(each.lines[0], each.name)
