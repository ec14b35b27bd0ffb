"""What a run printed: sorting its lines by their shape."""

import re

from paceline.logs._log import PATTERN_HINT
from paceline.logs._readers.bars import Drawing, drawings_in
from paceline.logs._readers.columns import Columns
from paceline.logs._readers.fields import NUMBERS, Fields, fields_of
from paceline.logs._readers.lines import Progress, lines_of, looks_cut, warn_torn
from paceline.logs._readers.recurring import series_among
from paceline.logs._readers.shapes import Shape

_MAX_REMEMBERED = 20_000  # Wordings. Printed samples of text make a new one on every line.
_MAX_SHAPES = 100_000
_MAX_NUMBERS = 20_000  # On a line. One with more is a dump of an array.


def read_console(text: str, progress: Progress) -> Columns:
    reader = _ConsoleReader()
    unfinished = 0 if text.endswith("\n") else text.count("\n") + 1
    for number, line in lines_of(text, progress):
        if (drawings := drawings_in(line)) is not None:
            for drawing in drawings:
                reader.take_drawing(number, drawing)
        elif number == unfinished and reader.is_torn(line):
            warn_torn(number, line)
        else:
            reader.take(number, line)
    reader.finish_bar()
    if not (columns := series_among(list(reader.shapes.values()))):
        raise ValueError(f"the log holds no numbers with names. {PATTERN_HINT}")
    return columns


class _ConsoleReader:
    def __init__(self) -> None:
        self.shapes: dict[tuple[Fields, bool], Shape] = {}
        self._wordings: dict[tuple[object, ...], Shape | None] = {}
        self._bar: tuple[int, Drawing, str] | None = None  # The latest drawing of a running mean.
        self._epoch_total: str | None = None  # The length of the first bar under an epoch's line.
        self._has_epochs = False

    def take(self, number: int, line: str, phase: str = "", *, is_redrawn: bool = False) -> None:
        parts = NUMBERS.split(line)
        wording = (phase, is_redrawn, *parts[::2])
        try:
            shape = self._wordings[wording]
        except KeyError:
            if len(self._wordings) >= _MAX_REMEMBERED:
                self._wordings.clear()
            shape = self._wordings[wording] = self._shape_of(parts, phase, is_redrawn)
        if shape is None:
            return
        if shape.is_heading:
            self.finish_bar()
            self._epoch_total, self._has_epochs = None, True
        shape.add(number, parts)

    def take_drawing(self, number: int, drawing: Drawing) -> None:
        if drawing.shows != "mean":
            return self.take(number, drawing.text, is_redrawn=drawing.shows == "latest")
        if ":" not in drawing.text.replace("ETA:", ""):
            return None
        if self._bar is not None:
            earlier = self._bar[1]
            goes_on = drawing.done > earlier.done or (
                self._has_epochs and drawing.done == earlier.done
            )
            if not (goes_on and earlier.total in (drawing.total, "Unknown")):
                self.finish_bar()
        if self._epoch_total in (None, "Unknown"):
            self._epoch_total = drawing.total
        # A bar of another length in the same epoch goes over other data: it is an evaluation.
        self._bar = number, drawing, "" if drawing.total == self._epoch_total else "test"
        return None

    def finish_bar(self) -> None:
        if self._bar is not None:
            (number, drawing, phase), self._bar = self._bar, None
            self.take(number, drawing.text, phase)

    def is_torn(self, line: str) -> bool:
        """Whether a last line with no newline is the start of a whole one, or has a cut number."""
        parts = NUMBERS.split(line)
        fields = _fields_of(parts, "")
        if not fields.values and not fields.counters:
            return False
        count, names = len(fields.values), fields.values
        alike = [
            shape
            for shape in self.shapes.values()
            if shape.fields.label == fields.label and shape.fields.values[:count] == names
        ]
        same = [shape for shape in alike if len(shape.fields.values) == count]
        if not same:
            return bool(alike)
        if (
            not names
            or 2 * names[-1][1] + 3 != len(parts)
            or not re.fullmatch(r"\.?([eE][-+]?)?", parts[-1])
        ):
            return False
        return parts[-1][-1:] in ("e", "E", "-", "+") or looks_cut(
            parts[-2], same[0].spellings(names[-1][1])
        )

    def _shape_of(self, parts: list[str], phase: str, is_redrawn: bool) -> Shape | None:
        fields = _fields_of(parts, phase)
        if not fields.values and not fields.counters:
            return None
        key = fields._replace(worded=()), is_redrawn
        if key not in self.shapes:
            if len(self.shapes) >= _MAX_SHAPES:  # What has not recurred by now is only prose.
                self.shapes = {k: shape for k, shape in self.shapes.items() if len(shape) > 1}
                self._wordings.clear()
                if 2 * len(self.shapes) > _MAX_SHAPES:
                    raise ValueError(f"its lines have too many shapes. {PATTERN_HINT}")
            self.shapes[key] = Shape(fields, is_redrawn=is_redrawn)
        return self.shapes[key]


def _fields_of(parts: list[str], phase: str) -> Fields:
    parts = parts if len(parts) <= 2 * _MAX_NUMBERS else [""]
    return fields_of(tuple(parts[::2]), [part is not None for part in parts[1::2]], phase)
