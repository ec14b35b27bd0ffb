"""Lines of any shape, read with the user's own regular expression."""

import re
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from paceline._support.extras import needs_extra
from paceline._support.text import escape_for_terminal
from paceline.logs._names import counters_among
from paceline.logs._readers.columns import Columns
from paceline.logs._readers.lines import Progress, lines_of, looks_cut, warn_torn
from paceline.logs._readers.numbers import is_missing, printed_number
from paceline.logs._readers.steps import latest

MAX_PATTERN = 10_000
_SECONDS = 2  # Of processor time, that a pattern may take beyond what it gets for each character.
_SECONDS_PER_CHARACTER = 5e-6


def compiled(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    source = pattern.pattern if isinstance(pattern, re.Pattern) else pattern
    if not isinstance(source, str):
        raise TypeError(f"pattern must be a regular expression, got {type(source).__name__}")
    if len(source) > MAX_PATTERN:
        raise ValueError(f"pattern may have at most {MAX_PATTERN:,} characters")
    try:
        expression = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(
            f"pattern is not a regular expression: {escape_for_terminal(error)}"
        ) from None
    if not expression.groupindex.keys() - counters_among(expression.groupindex):
        raise ValueError(
            "pattern must name a group for each series, as in (?P<loss>[^ ,]+), "
            f"got {escape_for_terminal(source)}"
        )
    return expression


def read_matches(text: str, progress: Progress, expression: re.Pattern[str]) -> Columns:
    columns, counters = Columns(), counters_among(expression.groupindex)
    recent: dict[str, list[str]] = {name: [] for name in expression.groupindex}
    unfinished = 0 if text.endswith("\n") else text.count("\n") + 1
    for number, line, match in _matches(text, progress, expression):
        found = {n: each.strip() for n, each in match.groupdict("").items() if not is_missing(each)}
        if number == unfinished and any(
            match.end(name) == len(line) and looks_cut(each, recent[name])
            for name, each in found.items()
        ):
            warn_torn(number, line)
            break
        for name, each in found.items():
            recent[name] = [*recent[name][-19:], each]
            try:
                columns[name].add(number, printed_number(each, is_count=name in counters))
            except ValueError as error:
                columns[name].refuse(f"line {number}: {error}, under {name!r}")
    if not columns.keys() - counters:
        raise ValueError(
            f"no line has a value for the pattern {escape_for_terminal(expression.pattern, 200)}"
        )
    for name, column in columns.items():
        column.note_spellings(recent[name])
    _carry_steps(columns, counters)
    return columns


def _matches(
    text: str, progress: Progress, expression: re.Pattern[str]
) -> Iterator[tuple[int, str, Any]]:
    """Through the regex package, whose searches take a time limit."""
    with needs_extra("logs"):
        import regex

    flags = sum(getattr(regex, each) for each in "AIMSX" if expression.flags & getattr(re, each))
    limited, deadline = regex.compile(expression.pattern, flags), time.process_time() + _SECONDS
    for number, line in lines_of(text, progress):
        try:
            match = limited.search(
                line, timeout=min(max(deadline - time.process_time(), 0), _SECONDS)
            )
        except TimeoutError:
            raise ValueError(
                f"the pattern takes too long on line {number}. Avoid a repeat within a repeat, "
                "such as (.*\\s)*"
            ) from None
        deadline += (len(line) + 10) * _SECONDS_PER_CHARACTER
        if match is not None:
            yield number, line, match


def _carry_steps(columns: Columns, counters: list[str]) -> None:
    """One branch of the pattern may match a line with the step, and another the lines below it."""
    rows = np.unique(np.concatenate([column.arrays()[0] for column in columns.values()]))
    for name in counters:
        if name in columns and not columns[name].trouble:
            own, steps = columns.pop(name).arrays()
            carried = rows[rows >= own[0]]
            columns[name].extend(carried, latest(own, steps, carried, 0))
