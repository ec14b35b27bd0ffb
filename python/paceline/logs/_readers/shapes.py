"""The numbers of all the printed lines that have one shape."""

import math
from array import array
from collections import defaultdict, deque

import numpy as np

from paceline._support.text import escape_for_terminal
from paceline.logs._readers.columns import Floats
from paceline.logs._readers.fields import Fields
from paceline.logs._readers.numbers import printed_number


class Shape:
    def __init__(self, fields: Fields, bar_total: str | None) -> None:
        self.fields = fields
        self.bar_total = bar_total  # None unless the lines are the drawings of a bar.
        self.roles = dict(fields.counters)
        self.is_heading = not fields.values and self.roles.keys() - {"epochs"} == {"epoch"}
        self.lines = array("i")
        self._places = [place for _, place in (*fields.values, *fields.counters)]
        self._indexes = [2 * place + 1 for place in self._places]  # Among a line's parts.
        self._offsets = {place: i for i, place in enumerate(self._places)}
        self._uses: defaultdict[str, list[int]] = defaultdict(list)
        for name, place in fields.values:
            self._uses[name].append(place)
        self._numbers = array("d")
        self._recent: deque[list[str]] = deque(maxlen=20)
        self._troubles: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.lines)

    def add(self, line: int, parts: list[str]) -> None:
        """`parts` are the line's text and its numbers in turn."""
        try:
            numbers = [float(parts[i]) for i in self._indexes]
        except (ValueError, TypeError):
            numbers = [self._unusual(line, parts, place) for place in self._places]
        self.lines.append(line)
        self._numbers.extend(numbers)
        self._recent.append(parts)

    def numbers(self, place: int) -> Floats:
        return np.asarray(self._numbers)[self._offsets[place] :: len(self._places)]

    def spellings(self, place: int) -> list[str]:
        return [parts[2 * place + 1] or "" for parts in self._recent]

    def trouble(self, name: str) -> str:
        """Why the values under `name` cannot be trusted, if they cannot."""
        first, *others = self._uses[name]
        for place in others:
            a, b = self.numbers(first), self.numbers(place)
            for i in np.flatnonzero((a != b) & ~(np.isnan(a) & np.isnan(b))):
                return (
                    f"line {self.lines[i]} gives {escape_for_terminal(name)!r} two different values"
                )
        counted = (self._troubles.get(place, "") for place in self.roles.values())
        return self._troubles.get(first) or next(filter(None, counted), "")

    def _unusual(self, line: int, parts: list[str], place: int) -> float:
        try:
            return printed_number(
                parts[2 * place + 1] or "",
                is_count=place in self.roles.values(),
                beside_points=any("." in (part or "") for part in parts[1::2]),
            )
        except ValueError as error:
            self._troubles.setdefault(place, f"line {line}: {error}")
            return math.nan
