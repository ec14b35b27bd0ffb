"""Numbers, steps, paragraphs, tables and JSON, as every command prints them."""

import json
import math
import sys
import textwrap
from collections.abc import Sequence

import click

from paceline._diagnosis.curve import Unit
from paceline._support.text import escape_for_terminal

LINE_WIDTH = 80
_MOST_STEPS_LISTED = 6


def unit_noun(unit: Unit) -> str:
    """Return the singular, such as "step"."""
    return unit.removesuffix("s")


def format_number(step: float) -> str:
    """Return a step or a count, such as "19,560"."""
    return f"{step:,.12g}"


def format_step(step: float, unit: Unit) -> str:
    """Return a step with its unit, such as "step 19,560"."""
    return f"{unit_noun(unit)} {format_number(step)}"


def format_steps(steps: Sequence[float], unit: Unit) -> str:
    """Return a list such as "steps 10, 20 and 30". A long one ends in "and 5 more"."""
    if len(steps) == 1:
        return format_step(steps[0], unit)
    items = [format_number(step) for step in steps[:_MOST_STEPS_LISTED]]
    if len(steps) > _MOST_STEPS_LISTED:
        items.append(f"{len(steps) - _MOST_STEPS_LISTED:,} more")
    return f"{unit} {', '.join(items[:-1])} and {items[-1]}"


def format_percent(share: float) -> str:
    """Return a whole percentage, or one with two digits if it is under 10%."""
    if share >= 0.1 or share == 0:
        return f"{share:.0%}"
    return "under 0.01%" if 0 < share < 1e-4 else f"{100 * share:.2g}%"


def format_forecast(loss: float, low: float, high: float) -> tuple[str, str]:
    """Return the loss and its interval, with the decimals that give its width two digits."""
    decimals = 0
    if high > low:
        decimals = max(1 - math.floor(math.log10(high - low)), 0)
    is_too_long = decimals >= 9 or high >= 1e9
    style = ".3e" if is_too_long else f".{decimals}f"
    return f"{loss:{style}}", f"{low:{style}} to {high:{style}}"


def quote(name: str | None) -> str:
    """Return a series' name in quotes, with nothing in it that a terminal would act on."""
    return repr(escape_for_terminal(name))


def on_one_line(text: str) -> str:
    """Return the text with each run of spaces and newlines as one space."""
    return " ".join(text.split())


def paragraph(text: str, label: str = "") -> str:
    """Wrap the text. It starts after the label, and its other lines are indented as far."""
    return textwrap.fill(
        text,
        LINE_WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], *, left_columns: int = 0) -> str:
    """Lay out a table. No cell is wrapped or read as markup.

    The first `left_columns` columns are aligned on the left, and the others on the right.
    """
    widths = [max(len(cell) for cell in column) for column in zip(headings, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = []
    for row in [headings, rule, *rows]:
        cells = [
            cell.ljust(widths[column]) if column < left_columns else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        ]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def print_text(text: str) -> None:
    """Print to standard output. An old console gets "?" for a character that it cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "replace").decode(encoding))


def print_json(value: object) -> None:
    """Print strict JSON, with named tuples as objects, and null for a number that is not finite."""
    click.echo(json.dumps(_to_json_value(value), allow_nan=False))


def _to_json_value(value: object) -> object:
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
