"""Refusing, before `ast` sees it, text that no plan could need.

`ast` alone cannot keep the limits. It takes seconds and gigabytes over 8 MB of operators, a long
enough chain of them overflows the C stack on some versions of Python, and it stops at 200 nested
brackets where 100 levels of `chain` have 300.
"""

import re
from collections.abc import Iterator
from itertools import islice

from paceline._core import MAX_KNOTS, MAX_NODES

_MAX_TEXT = 8_000_000
_MAX_OPERANDS = 4 * MAX_KNOTS + 10 * MAX_NODES
_RULES_OPERATIONS = 5000  # What a thousand rules add to their schedule's.

_STRING_OR_COMMENT = re.compile(
    r"""#[^\n]*|'(?:[^'\\\n]|\\.){0,9000}'|"(?:[^"\\\n]|\\.){0,9000}\""""
)
_FOREIGN = re.compile(r"""[^\w \t\r\n.,()\[\]$=+\-*/]|==|(?<!\w)_|(?<=\w)\$""", re.ASCII)
# An operand. Its group is set if anything but a separator follows: an operation or a call.
_OPERAND = re.compile(
    r"""(?:[\d.][\d_]*\.?[\d_]*(?:[eE][-+]?\d+)?|\w+|\$+|[)\]])(?=\s*([^\s,)\]=]))?"""
)
_PAIR = re.compile(r"[,\[] ?\([-\d.e]{1,30}, ?[-\d.e]{1,30}\)")  # A knot, or a constant stage.


def screened(text: str, *, has_rules: bool) -> tuple[str, str]:
    """The text with its comments blanked, and the same with each string's characters as `$`."""
    if len(text) > _MAX_TEXT:
        raise ValueError(f"the text must have at most {_MAX_TEXT:,} characters, got {len(text):,}")
    too_large = ValueError(f"the text has more than {MAX_NODES:,} nodes or {MAX_KNOTS:,} knots")
    if sum(map(text.count, "'\"")) > 2 * _MAX_OPERANDS:
        raise too_large
    text = _STRING_OR_COMMENT.sub(_without_comment, text.removeprefix("\ufeff")).rstrip()
    if not text:
        raise ValueError("the text is empty")
    masked = _STRING_OR_COMMENT.sub(lambda found: "$" * len(found[0]), text.replace("$", "?"))
    most_pairs = MAX_KNOTS + min(masked.count("chain"), 1) * MAX_NODES
    if masked.count("[") > _MAX_OPERANDS or next(
        islice(_PAIR.finditer(masked), most_pairs, None), 0
    ):
        raise too_large
    operations = -_RULES_OPERATIONS if has_rules else 0
    for count, operand in enumerate(_OPERAND.finditer(masked)):
        operations += operand[1] is not None
        if operations > MAX_NODES or count > _MAX_OPERANDS:
            raise too_large
    # Three quotes would start a string that ends elsewhere for `ast` than for the mask.
    if foreign := _FOREIGN.search(masked) or re.search(r"(?<!\\)('''|\"\"\")", text):
        raise ValueError(f"unexpected {text[foreign.start()]!r}{place_of(text, foreign.start())}")
    return text, masked


def _without_comment(found: re.Match[str]) -> str:
    return "" if found[0].startswith("#") else found[0]


def place_of(text: str, index: int) -> str:
    """Where a character is, for the end of a message."""
    line, column = text.count("\n", 0, index) + 1, index - text.rfind("\n", 0, index)
    where = f"line {line}, column {column}" if "\n" in text else f"column {column}"
    return f", at {where}: {text[index : index + 30].partition(chr(10))[0]!r}"


def innermost_first(text: str, masked: str) -> Iterator[tuple[str, str]]:
    """Cut out deep lists, as (name, text), with the name in their place. The whole comes last.

    The names start with an underscore, which the text's own cannot.
    """
    pieces: list[str] = []
    opened: list[int] = []
    done = 0
    for bracket in re.finditer(r"[\[\]]", masked) if masked.count("[") > 20 else ():
        pieces.append(text[done : bracket.start()])
        done = bracket.end()
        if bracket[0] == "[":
            opened.append(len(pieces))
            if len(opened) > 200:
                raise RecursionError
        pieces.append(bracket[0])
        if bracket[0] == "]" and opened:
            start = opened.pop()
            if opened and len(opened) % 20 == 0:
                yield f"_{done}", "".join(pieces[start:])
                pieces[start:] = [f" _{done} "]
    yield "", "".join(pieces) + text[done:]
