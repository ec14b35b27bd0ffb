"""Keeping the decisions of a trial or a branch out of the run's own output."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def muted_events() -> Iterator[None]:
    """An adapter prints what the logger's level hides, so the level is lowered too."""
    logger = logging.getLogger("paceline")

    def is_no_event(record: logging.LogRecord) -> bool:
        return not hasattr(record, "paceline_event")

    level = logger.level
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO) or level)
    logger.addFilter(is_no_event)
    try:
        yield
    finally:
        logger.removeFilter(is_no_event)
        logger.setLevel(level)
