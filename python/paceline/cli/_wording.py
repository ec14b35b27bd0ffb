"""Numbers, steps, paragraphs, tables and JSON, as every command prints them."""

import json
import math
import sys
import textwrap
from collections.abc import Sequence

from paceline.logs._log import Unit

WIDTH = 80
_NOUNS = {"steps": "step", "epochs": "epoch", "positions": "position"}


def noun(unit: Unit) -> str:
    return _NOUNS[unit]


def number(step: float) -> str:
    return f"{step:,.12g}"


def place(step: float, unit: Unit) -> str:
    return f"{noun(unit)} {number(step)}"


def places(steps: Sequence[float], unit: Unit, most: int = 6) -> str:
    if len(steps) == 1:
        return place(steps[0], unit)
    *first, last = [*map(number, steps[:most])] + [f"{len(steps) - most:,} more"] * (
        len(steps) > most
    )
    return f"{unit} {', '.join(first)} and {last}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 or share == 0 else f"{100 * share:.2g}%"


def paragraph(text: str, label: str = "") -> str:
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], *, left: int = 0) -> str:
    """The first `left` columns are aligned on the left. No cell is wrapped or read as markup."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        sized = enumerate(zip(cells, widths, strict=True))
        return "  ".join(c.ljust(w) if i < left else c.rjust(w) for i, (c, w) in sized).rstrip()

    return "\n".join(map(line, [headings, ["-" * width for width in widths], *rows]))


def printable(text: str) -> str:
    """An old console gets "?" for what it cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)


def strict_json(facts: object) -> str:
    """With named tuples as objects, and null for a number that is not finite."""
    return json.dumps(_plain(facts), allow_nan=False)


def _plain(value: object) -> object:
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
