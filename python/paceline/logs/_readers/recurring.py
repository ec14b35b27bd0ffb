"""Telling the series in a run's output from its banners and settings: a series recurs."""

from collections import defaultdict

import numpy as np

from paceline._text import inert
from paceline.logs._names import is_held_out
from paceline.logs._readers.columns import Column, Columns, Floats, Rows, numbered, warn
from paceline.logs._readers.json_logs import SUMMARY_KEY
from paceline.logs._readers.printed_steps import Marks, Timeline, counted_by, gathered
from paceline.logs._readers.shapes import Shape

_Kind = tuple[str | None, bool, str]


class _Candidate:
    """The values under one name on one kind of line."""

    def __init__(self, name: str, kind: _Kind, places: dict[Shape, int]) -> None:
        self.name, self.kind, self.places = name, kind, places
        self.is_counted = kind[0] is not None
        self.is_metric = "loss" in name.casefold() or is_held_out(name)
        self.lines, self.values = gathered([*places], [s.numbers(i) for s, i in places.items()])
        self.varies = bool(np.any(self.values[1:] != self.values[0]))


def series_among(shapes: list[Shape]) -> Columns:
    kinds: defaultdict[_Kind, list[Shape]] = defaultdict(list)
    places: defaultdict[tuple[str, _Kind], dict[Shape, int]] = defaultdict(dict)
    for shape in shapes:
        if any(name == SUMMARY_KEY for name, _ in shape.fields.values):
            continue
        kind = counted_by(shape), shape.fields.is_held_out, shape.fields.label
        kinds[kind].append(shape)
        for name, place in shape.fields.values:
            places[name, kind].setdefault(shape, place)
    candidates = [_Candidate(name, kind, found) for (name, kind), found in places.items()]
    columns = Columns()
    if not candidates:
        return columns
    main = max(candidates, key=lambda c: (c.varies and c.is_metric, c.is_counted, len(c.lines)))
    chosen = [each for each in candidates if each is main or _is_series(each, main.lines)]
    timeline = Timeline(list(kinds.values()))
    marks = {kind: timeline.marks_of(kinds[kind]) for kind in {each.kind for each in chosen}}
    for name, each in _named(chosen):
        _fill(columns[name], each, marks[each.kind])
    for each in chosen:
        _warn_of_words(each, kinds[each.kind])
    if "epoch" in kinds[main.kind][0].roles and main.kind[0] != "epoch" and "epoch" not in columns:
        epochs = {shape: shape.roles["epoch"] for shape in main.places if "epoch" in shape.roles}
        _fill(columns["epoch"], _Candidate("", main.kind, epochs), marks[main.kind])
    return columns


def _is_series(candidate: _Candidate, main_lines: Rows) -> bool:
    """`main_lines` are those of the log's longest metric, which show when training went on."""
    is_early = candidate.lines[0] < main_lines[0]
    if len(main_lines) == 1:
        return True
    if len(candidate.lines) == 1:
        return (
            candidate.is_metric if is_early else candidate.is_counted or is_held_out(candidate.name)
        )
    if not is_early or (candidate.is_metric and candidate.varies):
        return True
    # Settings are printed in a burst before training, by each rank, and again at each restart.
    bursts = len(np.unique(np.searchsorted(main_lines, candidate.lines)))
    return (
        2 * bursts >= len(main_lines) > 2
        or bursts > 5
        or (candidate.is_counted and candidate.varies and bursts > 1)
        or np.array_equal(candidate.lines, main_lines)
    )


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
    if not (is_placed := np.isin(lines, marks.lines)).all():
        warn(
            f"line {lines[~is_placed][0]} has {inert(candidate.name)!r} but no step, and is left out"
        )
    lines, values = lines[is_placed], values[is_placed]
    steps = marks.steps[np.searchsorted(marks.lines, lines)]
    if len(lines) and any(shape.is_redrawn for shape in candidate.places):
        kept = _last_drawings(steps, values)
        lines, steps, values = lines[kept], steps[kept], values[kept]
    column.steps, column.unit = steps, marks.unit
    return column.extend(lines, values)


def _last_drawings(steps: Floats, values: Floats) -> Rows:
    """A bar is drawn when it moves and when its values change, so a step's last drawing is right.

    If it had values before its first move, it gets them before each, and its last is a repeat.
    """
    kept = np.flatnonzero(np.append(steps[1:] != steps[:-1], True)).astype(np.intc)
    is_stale = steps[0] == 0 and len(kept) > 1 and values[kept[-1]] == values[kept[-2]]
    return kept[:-1] if is_stale else kept


def _warn_of_words(candidate: _Candidate, kind: list[Shape]) -> None:
    for shape in kind:
        if shape not in candidate.places and (
            word := dict(shape.fields.worded).get(candidate.name)
        ):
            warn(
                f"line {shape.lines[0]} has {inert(word)!r} under {inert(candidate.name)!r}, "
                "which is not a number; it is left out"
            )
            return
