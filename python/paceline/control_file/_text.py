"""Reading the values in a control file's bytes. Whatever is wrong with them raises ValueError."""

import math
import re

from paceline._support.arguments import checked_in_range, checked_positive, checked_whole, require
from paceline._support.text import escape_for_terminal

MAX_BYTES = 65_536

_WORDS_FOR_STOP = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_LARGEST_SCALE = 1e6
# As in "2.000", which is two thousand in much of the world.
_AMBIGUOUS_COUNT = re.compile(r"[1-9]\d{0,2}\.000")


def decode(content: bytes) -> str:
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is longer than {MAX_BYTES:,} bytes")
    if not content:  # The usual case, which needs no import.
        return ""
    from bs4 import UnicodeDammit

    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def parse_values(text: str) -> dict[str, float]:
    """The value of each `name: value` line, under its lower-cased name."""
    values = {}
    for number, line in enumerate(text.splitlines(), 1):
        without_comment = line.partition("#")[0].lower().strip()
        if without_comment:
            name, value = _parse_line(number, without_comment)
            values[name] = value
    _check_orders(values)
    return values


def _parse_line(number: int, line: str) -> tuple[str, float]:
    parts = re.split("[:=]", line, maxsplit=1)
    name = parts[0].strip()
    word = parts[1].strip() if len(parts) == 2 else ""
    if name == "stop" and word in _WORDS_FOR_STOP:
        return name, _WORDS_FOR_STOP[word]
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not name or not math.isfinite(value):
        shown = escape_for_terminal(line)
        raise ValueError(f"line {number} must read like 'name: 0.001', got {shown!r}")
    if name in ("anneal", "rewarm") and _AMBIGUOUS_COUNT.fullmatch(word):
        raise ValueError(f"line {number}: {word} may mean {value:.0f} or {1000 * value:.0f}")
    return name, value


def _check_orders(values: dict[str, float]) -> None:
    checked_in_range("learning_rate", values.get("learning_rate", 0), 0)
    checked_whole("anneal", values.get("anneal", 0), 0)
    checked_whole("rewarm", values.get("rewarm", 0), 0)
    scale = checked_positive("scale", values.get("scale", 1))
    checked_in_range("scale", scale, 0, _LARGEST_SCALE)
    require(values.get("stop", 0) in (0, 1), "stop", "be 0 or 1", values.get("stop"))
