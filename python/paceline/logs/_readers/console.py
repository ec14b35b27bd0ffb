"""What a run printed: sorting its lines by their shape."""

import re

from paceline._support.text import escape_for_terminal
from paceline.logs._log import PATTERN_HINT
from paceline.logs._names import is_metric
from paceline.logs._readers.bars import Drawing, drawings_in
from paceline.logs._readers.columns import Columns
from paceline.logs._readers.fields import NUMBERS, Fields, fields_of, phase_announced_by
from paceline.logs._readers.headings import Headings
from paceline.logs._readers.lines import Progress, lines_of, looks_cut, warn_torn
from paceline.logs._readers.printed_steps import Count
from paceline.logs._readers.recurring import series_among
from paceline.logs._readers.shapes import Shape

_MAX_REMEMBERED = 20_000  # Wordings. Printed samples of text make a new one on every line.
_MAX_SHAPES = 100_000
_MAX_NUMBERS = 20_000  # On a line. One with more is a dump of an array.

_ERROR = re.compile(r"\b\w*(?:Error|Exception|Interrupt)(?::.*)?$")
_EPOCH_BEGINS = re.compile(r"Epoch \d+(/\d+)?\s*$")


def read_console(text: str, progress: Progress) -> Columns:
    reader, headings = _ConsoleReader(), Headings()
    unfinished = 0 if text.endswith("\n") else text.count("\n") + 1
    # Chinese text has a wide colon and a wide comma, which never marks decimals or thousands.
    text = text.replace("\uff1a", ":").replace("\uff0c", ";")
    errors: dict[int, str] = {}  # By the line on which each one's traceback starts.
    traceback = 0
    for number, line in lines_of(text, progress):
        if "Traceback (most recent call last)" in line:
            traceback, errors[number] = number, "an error"
        elif traceback and (error := _ERROR.search(line[:1000].rstrip())):
            errors[traceback], traceback = error[0], 0
        if (row := headings.named(line)) is not None:
            reader.take(number, row, "", "" if "%" in line else None)  # A bar draws it again.
        elif (drawings := drawings_in(line)) is not None:
            for drawing in drawings:
                reader.take_drawing(number, drawing)
        elif number == unfinished and reader.is_torn(line):
            warn_torn(number, line)
        else:
            reader.take(number, line)
    reader.finish_bar()
    if columns := series_among(list(filter(len, reader.shapes.values())), reader.counts):
        columns.failure = _closing_error(errors, columns)
        return columns
    for cause in errors.values():
        raise ValueError(
            f"the run failed before it logged anything: {escape_for_terminal(cause, 200)}"
        )
    if not NUMBERS.search(text):
        raise ValueError("the log holds no numbers")
    raise ValueError(f"the log holds no numbers with names. {PATTERN_HINT}")


def _closing_error(errors: dict[int, str], columns: Columns) -> str | None:
    """The first that the run did not outlive. A bar is drawn once more as its process ends."""
    rows = [each.arrays()[0] for name, each in columns.items() if errors and is_metric(name)]
    end = max((each[-2:][0] for each in rows if len(each)), default=0)
    return next((error for line, error in errors.items() if line >= end), None)


class _ConsoleReader:
    def __init__(self) -> None:
        self.shapes: dict[tuple[Fields, str | None], Shape] = {}
        # For the text between a line's numbers: its shape, and the phase that it announces.
        self._wordings: dict[tuple[object, ...], tuple[Shape | None, str]] = {}
        self.counts: list[Count] = []
        self._announced = ""
        self._bar: tuple[int, Drawing, str] | None = None  # The latest drawing of a running mean.
        self._epoch_total: str | None = None  # The length of the first bar under an epoch's line.
        self._has_epochs = False
        self._drawn = ""  # The values that a bar last showed.

    def take(self, number: int, line: str, phase: str = "", bar_total: str | None = None) -> None:
        parts = NUMBERS.split(line)
        wording = (phase, bar_total, parts.count(None), *parts[::2])
        if (known := self._wordings.get(wording)) is None:
            if len(self._wordings) >= _MAX_REMEMBERED:
                self._wordings.clear()
            shape = self._shape_of(_fields_of(parts, phase), bar_total)
            has_values = shape is not None and shape.fields.values
            announces = "" if has_values else phase_announced_by(line)
            known = self._wordings[wording] = shape, announces
        announced, (shape, self._announced) = self._announced, known
        if shape is None:
            return
        if announced and not shape.roles:
            self.take(number, line, announced)
            return
        if shape.is_heading and _EPOCH_BEGINS.search(line):
            self.finish_bar()
            self._epoch_total, self._has_epochs = None, True
        shape.add(number, parts)

    def take_drawing(self, number: int, drawing: Drawing) -> None:
        if drawing.shows is None:
            self.take(number, drawing.text)
        elif drawing.shows == "count":
            self.counts.append((number, drawing.done, int(drawing.total[:18])))
        elif drawing.shows == "latest":
            # A bar that is reset for a new epoch is first drawn with its old title and values.
            if drawing.done or not drawing.values or drawing.values != self._drawn:
                self.take(number, drawing.text, "", drawing.total)
            self._drawn = drawing.values
        elif ":" in drawing.text:
            if self._bar is not None and not self._goes_on(self._bar[1], drawing):
                self.finish_bar()
            if self._epoch_total in (None, "Unknown"):
                self._epoch_total = drawing.total
            # A bar of another length in the same epoch goes over other data: it is an evaluation.
            self._bar = number, drawing, "" if drawing.total == self._epoch_total else "test"

    def finish_bar(self) -> None:
        if self._bar is not None:
            (number, drawing, phase), self._bar, self._announced = self._bar, None, ""
            self.take(number, drawing.text, phase)

    def is_torn(self, line: str) -> bool:
        """Whether a last line with no newline is the start of a whole one, or has a cut number."""
        parts = NUMBERS.split(line)
        names, counters, label, *_ = _fields_of(parts, "")
        alike = [
            shape
            for shape in self.shapes.values()
            if shape.fields.label == label and shape.fields.values[: len(names)] == names
        ]
        same = [shape for shape in alike if shape.fields.values == names]
        if not same or not names:
            return bool(alike and not same and (names or counters))
        place, rest = names[-1][1], parts[-1]
        if 2 * place + 3 != len(parts):
            return False
        if re.fullmatch(r"[eE][-+]?", rest):
            return True
        return rest in ("", ".") and looks_cut(parts[-2] or "", same[0].spellings(place))

    def _goes_on(self, earlier: Drawing, later: Drawing) -> bool:
        """With no epochs' lines, a full bar that follows a full one is that of another `fit`."""
        has_moved = later.done > earlier.done or (self._has_epochs and later.done == earlier.done)
        return has_moved and earlier.total in (later.total, "Unknown")

    def _shape_of(self, fields: Fields, bar_total: str | None) -> Shape | None:
        if not fields.values and not fields.counters:
            return None
        key = fields._replace(worded=()), bar_total
        if key not in self.shapes:
            if len(self.shapes) >= _MAX_SHAPES:  # What has not recurred by now is only prose.
                self.shapes = {k: shape for k, shape in self.shapes.items() if len(shape) > 1}
                self._wordings.clear()
                if 2 * len(self.shapes) > _MAX_SHAPES:
                    raise ValueError(f"its lines have too many shapes. {PATTERN_HINT}")
            self.shapes[key] = Shape(fields, bar_total)
        return self.shapes[key]


def _fields_of(parts: list[str], phase: str) -> Fields:
    parts = parts if len(parts) <= 2 * _MAX_NUMBERS else [""]
    return fields_of(tuple(parts[::2]), [part is not None for part in parts[1::2]], phase)
