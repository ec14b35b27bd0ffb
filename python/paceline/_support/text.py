"""Showing users' text without side effects."""

from collections.abc import Iterable


def escape_for_terminal(text: object, most: int = 80) -> str:
    """`text`, shortened, with nothing in it that a terminal would act on."""
    whole = str(text)
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole[:most])
    return shown + "..." if len(whole) > most else shown


def list_names(names: Iterable[object], most: int = 40) -> str:
    """Names, for a message."""
    shown = [escape_for_terminal(name) for name in names]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more or "none"
