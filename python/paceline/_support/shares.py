"""Schedules that were given a share of the run where they count steps, as in `warmup=0.1`.

A recipe only warns, since its steps may be of any unit. An adapter knows that they are whole, and
refuses. A schedule is no more than its text, so the latest such texts are remembered here.
"""

import warnings
from collections import deque

from paceline._core import Schedule

_mistaken: deque[tuple[str, str]] = deque(maxlen=32)


def note_mistaken_share(schedule: Schedule, what: str, length: float) -> None:
    message = (
        f"{what} counts steps, so {length:g} is less than one. For that share of the run, write "
        f"{length:g} * total"
    )
    _mistaken.append((repr(schedule), message))
    warnings.warn(message, stacklevel=4)


def share_mistaken_in(schedule: Schedule) -> str | None:
    """What is wrong, if any part of `schedule` was built so."""
    text = repr(schedule) if _mistaken else ""
    return next((message for part, message in _mistaken if part in text), None)
