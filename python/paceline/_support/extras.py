"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in this block into an ImportError that says what to install."""
    try:
        yield
    except ImportError as error:
        message = f"{error}. This needs the '{extra}' extra: install paceline[{extra}]"
        raise ImportError(message, name=error.name) from error
