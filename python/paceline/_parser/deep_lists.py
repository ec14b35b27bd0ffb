"""Cutting a text with deeply nested lists into pieces that `ast` can parse.

`ast` stops at 200 nested brackets, but a schedule may have 100 levels of `chain([(...)])`, which
are 300 brackets. So at every twentieth level of square brackets, the list is cut out and read by
itself, and a placeholder name stands for it in the text around it.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from paceline._parser.screening import ScreenedText

# The name of the last piece, which is the whole text with placeholders for the lists cut out of it.
WHOLE_TEXT = ""

# How many levels of square brackets a piece may have.
_LEVELS_IN_A_PIECE = 20
# How many levels of square brackets a text may have. No schedule needs so many.
_MAX_LEVELS = 200

_SQUARE_BRACKET = re.compile(r"[\[\]]")


class Piece(NamedTuple):
    """A part of a text that can be parsed by itself, and the name by which later pieces use it."""

    name: str
    text: str


def pieces_innermost_first(screened: ScreenedText) -> Iterator[Piece]:
    """Yield the deep lists of a text, and last the whole text, under the name `WHOLE_TEXT`.

    A piece comes before any piece that uses its name. These names start with an underscore, which
    the screening refuses in a user's names, so the two cannot clash.

    Raises:
        RecursionError: If the lists are nested too deeply for any schedule.
    """
    text = screened.text
    if screened.masked.count("[") <= _LEVELS_IN_A_PIECE:
        yield Piece(WHOLE_TEXT, text)
        return

    fragments: list[str] = []  # The text so far, with placeholders for the lists already cut out.
    open_lists: list[int] = []  # For each list that is still open, its bracket's fragment.
    position = 0  # How much of the text is in `fragments`.
    for match in _SQUARE_BRACKET.finditer(screened.masked):
        bracket = match[0]
        fragments.append(text[position : match.start()])
        fragments.append(bracket)
        position = match.end()

        if bracket == "[":
            open_lists.append(len(fragments) - 1)
            if len(open_lists) > _MAX_LEVELS:
                raise RecursionError
        elif open_lists:  # A bracket that closes nothing is left for `ast` to refuse.
            first_fragment = open_lists.pop()
            depth = len(open_lists)
            if depth > 0 and depth % _LEVELS_IN_A_PIECE == 0:
                placeholder = f"_{position}"
                yield Piece(placeholder, "".join(fragments[first_fragment:]))
                fragments[first_fragment:] = [f" {placeholder} "]
    yield Piece(WHOLE_TEXT, "".join(fragments) + text[position:])
