"""The forecast that a report gives unasked."""

import warnings
from typing import NamedTuple

from paceline.logs._analysis.curves import Curve
from paceline.logs._analysis.forecast import LoggedRun, known_length
from paceline.logs._analysis.recognition import Resemblance, continuation
from paceline.logs._log import Log
from paceline.parsing import parse

_FINISHED = 0.98  # Of its length. A finished run's last line may come a little before its end.


class Outlook(NamedTuple):
    metric: str
    total: float
    loss: float
    low: float
    high: float
    is_guess: bool


def outlook_of(
    log: Log, metric: str | None, rate: Curve, exact: str | None, nearest: Resemblance | None
) -> Outlook | None:
    """None unless the run is unfinished, its length is known, and the law covers it."""
    text = continuation(rate, exact, nearest) or ""
    total = known_length(log, rate, parse(text) if text else None)
    if total is None or rate.step(-1) >= _FINISHED * total:
        return None
    try:
        with warnings.catch_warnings():  # The report has given them already.
            warnings.simplefilter("ignore", UserWarning)
            run = LoggedRun(log, metric, rate, text=text)
        question = run.carried_on(run.length)
        found = run.forecaster.forecast(question.rate_at, question.total)
    except ValueError:
        return None
    return Outlook(run.curve.name, question.total, *found)
