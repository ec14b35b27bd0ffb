"""The rollbacks in a log, and the stop with which the guard gives up on a run."""

import numpy as np

from paceline._diagnosis.curve import Curve
from paceline._diagnosis.divergence import Episode
from paceline.logs._analysis.decisions import LoggedDecision, logged_decisions
from paceline.logs._log import Log


def find_rollbacks(log: Log) -> list[LoggedDecision]:
    """Return the decisions that restored earlier weights, but for one that gave up on its run."""
    restorations = [each for each in logged_decisions(log) if each.undone_after is not None]
    return [each for each in restorations if not _gave_up(log, each)]


def find_giving_up(log: Log, curve: Curve) -> LoggedDecision | None:
    """Return the stop with which the guard ended this curve's run, if it did."""
    own = [each for each in logged_decisions(log) if each.concerns(curve.name, curve.unit)]
    return next((each for each in own if _gave_up(log, each)), None)


def divergence_before(stop: LoggedDecision, curve: Curve) -> Episode:
    """Return the trouble that such a stop ended, which may have fallen between two rows."""
    assert stop.undone_after is not None
    first_undone = int(np.searchsorted(curve.steps, stop.undone_after, "right"))
    onset = curve.step(first_undone) if first_undone < len(curve.steps) else stop.logged_at
    return Episode(onset, found_at=stop.logged_at, recovered=False)


def _gave_up(log: Log, logged: LoggedDecision) -> bool:
    """A stop by an order or a deadline may restore weights too, and has no metric."""
    decision = logged.decision
    if decision.kind != "stop" or decision.back_to is None or decision.metric is None:
        return False
    loss = log._series.get(log.training_loss or "")
    # Its own row may follow it. Any more are of a run that was resumed.
    return loss is None or int(np.count_nonzero(loss.steps > logged.logged_at)) <= 1
