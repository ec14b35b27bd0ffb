"""Showing users' text without side effects."""

from collections.abc import Iterable


def escape_for_terminal(text: object, most: int = 80) -> str:
    """`text`, cut to `most` characters, with nothing in it that a terminal would act on."""
    full_text = str(text)
    shown = "".join(map(_escaped, full_text[:most]))
    return shown + "..." if len(full_text) > most else shown


def list_names(names: Iterable[object], most: int = 40) -> str:
    """The first `most` names, escaped and separated by commas, for a message."""
    shown = [escape_for_terminal(name) for name in names]
    text = ", ".join(shown[:most])
    if len(shown) > most:
        text += f" and {len(shown) - most} more"
    return text or "none"


def add_note(error: BaseException, note: str) -> None:
    """Do what `error.add_note` does from Python 3.11, whose tracebacks show the note."""
    vars(error).setdefault("__notes__", []).append(note)


def _escaped(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]
