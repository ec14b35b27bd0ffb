"""The two ways in which a running scheduler tells the user something."""

import logging
import warnings

logger = logging.getLogger("paceline")


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
