"""Refusing, before `ast` sees it, text that no plan could need.

`ast` alone cannot keep the limits on time and memory. It takes seconds and gigabytes over 8 MB of
operators, and a long enough chain of them overflows the C stack on some versions of Python. So the
size of a text is first estimated with regular expressions.
"""

import re
from itertools import islice
from typing import NamedTuple, NoReturn

from paceline._core import MAX_KNOTS, MAX_NODES
from paceline._parser.places import describe_place

_MAX_CHARACTERS = 8_000_000

# Enough for the largest schedule. A knot has four operands: its step, its value, its closing
# bracket and its shape. Ten are allowed for a node's name and arguments.
_MAX_OPERANDS = 4 * MAX_KNOTS + 10 * MAX_NODES

# How many operations a thousand rules, which is the most, add to those of their schedule.
_OPERATIONS_OF_RULES = 5000

_BYTE_ORDER_MARK = "\ufeff"

# A string may have 9,000 characters, which is ample for a metric's name of 1,000 bytes. The quote
# of a longer or an unclosed string is not masked, and so is refused as a forbidden character.
_STRING_OR_COMMENT = re.compile(
    r"""
      \#[^\n]*                      # A comment.
    | '(?:[^'\\\n]|\\.){0,9000}'    # A string in single quotes.
    | "(?:[^"\\\n]|\\.){0,9000}"    # A string in double quotes.
    """,
    re.VERBOSE,
)

# Three quotes start a string that ends at another place for `ast` than for the pattern above.
_TRIPLE_QUOTE = re.compile(r"(?<!\\)('''|\"\"\")")

# The next three patterns are for masked text, in which a string is a run of `$`.

_FORBIDDEN = re.compile(
    r"""
      [^\w \t\r\n.,()\[\]$=+\-*/]   # A character that no plan needs.
    | ==                            # A comparison.
    | (?<!\w)_                      # A name that starts with an underscore.
    | (?<=\w)\$                     # A string with a prefix, such as an f-string.
    """,
    re.VERBOSE | re.ASCII,
)

_OPERAND = re.compile(
    r"""
    (?: [\d.][\d_]*\.?[\d_]*(?:[eE][-+]?\d+)?   # A number.
      | \w+                                     # A name.
      | \$+                                     # A string.
      | [)\]]                                   # The end of a call, a tuple or a list.
    )
    # The group is set if anything but a separator follows, which is an operator or a call.
    (?=\s*(?P<operation>[^\s,)\]=]))?
    """,
    re.VERBOSE,
)

# A pair of numbers in a list: a knot of `piecewise`, or a constant stage of `chain`.
_PAIR_OF_NUMBERS = re.compile(r"[,\[] ?\([-\d.e]{1,30}, ?[-\d.e]{1,30}\)")


class ScreenedText(NamedTuple):
    """A text that is safe to give to `ast`, in two forms of equal length.

    Attributes:
        text: The text without its comments.
        masked: The same, with `$` for each character of a string and for its quotes. A search in
            this form cannot take the contents of a string for code.
    """

    text: str
    masked: str


def screen(text: str, *, may_have_rules: bool) -> ScreenedText:
    """Check the size and the characters of a text, and remove its comments.

    Args:
        text: The text of a schedule, a plan or some rules.
        may_have_rules: Whether to allow for the operations that rules add to a schedule's.

    Raises:
        ValueError: If the text is empty or too large, or has something that no plan needs.
    """
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(
            f"the text must have at most {_MAX_CHARACTERS:,} characters, got {len(text):,}"
        )
    # Strings are masked one at a time, so their number is limited first.
    quotes = text.count("'") + text.count('"')
    if quotes > 2 * _MAX_OPERANDS:
        _refuse_as_too_large()

    text = _without_comments(text.removeprefix(_BYTE_ORDER_MARK)).rstrip()
    if not text:
        raise ValueError("the text is empty")
    masked = _with_strings_masked(text)

    _check_lists(masked)
    _check_operations(masked, may_have_rules=may_have_rules)
    _check_characters(text, masked)
    return ScreenedText(text, masked)


def _without_comments(text: str) -> str:
    def keep_if_string(match: re.Match[str]) -> str:
        return "" if match[0].startswith("#") else match[0]

    return _STRING_OR_COMMENT.sub(keep_if_string, text)


def _with_strings_masked(text: str) -> str:
    """`text`, which must have no comments, with each string replaced by as many `$`."""
    # A `$` that the user wrote must not pass for a string, so it becomes a forbidden character.
    text = text.replace("$", "?")
    return _STRING_OR_COMMENT.sub(lambda match: "$" * len(match[0]), text)


def _check_lists(masked: str) -> None:
    """Refuse too many lists or knots. This is quicker than counting all the operands."""
    if masked.count("[") > _MAX_OPERANDS:
        _refuse_as_too_large()

    max_pairs = MAX_KNOTS
    if "chain" in masked:
        max_pairs += MAX_NODES  # A constant stage looks like a knot, but counts as a node.
    pairs_past_the_limit = islice(_PAIR_OF_NUMBERS.finditer(masked), max_pairs, None)
    if next(pairs_past_the_limit, None) is not None:
        _refuse_as_too_large()


def _check_operations(masked: str, *, may_have_rules: bool) -> None:
    """Refuse too many operands, or too many operators and calls."""
    max_operations = MAX_NODES
    if may_have_rules:
        max_operations += _OPERATIONS_OF_RULES

    operations = 0
    for earlier_operands, operand in enumerate(_OPERAND.finditer(masked)):
        if operand.lastgroup == "operation":
            operations += 1
        if operations > max_operations or earlier_operands > _MAX_OPERANDS:
            _refuse_as_too_large()


def _check_characters(text: str, masked: str) -> None:
    forbidden = _FORBIDDEN.search(masked) or _TRIPLE_QUOTE.search(text)
    if forbidden is not None:
        index = forbidden.start()
        raise ValueError(f"unexpected {text[index]!r}{describe_place(text, index)}")


def _refuse_as_too_large() -> NoReturn:
    raise ValueError(f"the text has more than {MAX_NODES:,} nodes or {MAX_KNOTS:,} knots")
