"""The forecast that a report includes for an unfinished run."""

import warnings
from typing import NamedTuple

from paceline._diagnosis.curve import Curve
from paceline.logs._analysis.continuation import continue_logged_rates, planned_length
from paceline.logs._analysis.forecast import LoggedRun
from paceline.logs._analysis.recognition import Recognition
from paceline.logs._log import Log

# A run has finished at this share of its length, since its last line may come a little early.
FINISHED_SHARE = 0.98
# A decay that has ended at a tenth of its peak also fits a longer one that goes on to 0.
_FINISHED_SHARE_OF_RECIPE = 0.89


class Outlook(NamedTuple):
    """Where an unfinished run will end.

    Attributes:
        metric: The name of the loss that is forecast.
        total: The run's last step.
        loss: The loss at that step.
        low: The lower end of its 90% interval.
        high: The upper end of that interval.
        is_guess: Whether the schedule lowers the rate by far more than it has so far.
    """

    metric: str
    total: float
    loss: float
    low: float
    high: float
    is_guess: bool


def forecast_outlook(
    log: Log, metric: str | None, rate: Curve, recognition: Recognition, total: float | None
) -> Outlook | None:
    """Return None unless the run is unfinished, its length is known, and the law covers it."""
    is_stated = total is not None or rate.unit in log._lengths
    finished_share = FINISHED_SHARE if is_stated else _FINISHED_SHARE_OF_RECIPE
    total = total or planned_length(log, rate, continue_logged_rates(log, rate, recognition))
    if total is None or rate.step(-1) >= finished_share * total:
        return None
    try:
        with warnings.catch_warnings():  # The report has given these warnings already.
            warnings.simplefilter("ignore", UserWarning)
            run = LoggedRun(log, metric, rate, recognition=recognition)
        question = run.carry_on(total)
        result = run.answer(question)
    except ValueError:
        return None
    return Outlook(run.curve.name, question.total, *result)
