"""Refusing to forecast a logged run that the report calls diverged, dead or overfitted."""

import numpy as np

from paceline._diagnosis import Diagnosis
from paceline._diagnosis.curve import Curve
from paceline._support.text import escape_for_terminal
from paceline.forecasting._refusals import NoForecastError, setback_error
from paceline.logs._analysis.curves import read_held_out_curve
from paceline.logs._analysis.diagnosing import RatesAlong, diagnose_in_log
from paceline.logs._analysis.endings import describe_ending, find_ending
from paceline.logs._analysis.rollbacks import find_giving_up
from paceline.logs._log import Log
from paceline.logs._names import is_held_out, is_loss


def require_healthy_run(
    log: Log, loss: Curve, training_loss: Curve | None, rates: RatesAlong, *, is_default: bool
) -> Diagnosis:
    """Raise NoForecastError if the run has diverged, is dead or is overfitting.

    Args:
        log: The log.
        loss: The curve that is to be forecast.
        training_loss: The log's training loss. It is checked even if `loss` is another curve, since
            a validation loss may be logged too rarely to show a blow-up.
        rates: It gives the rates along a curve.
        is_default: Whether the user named no metric, so that `loss` is the default one.

    Returns:
        The diagnosis of `loss`.
    """
    stop = find_giving_up(log, loss)
    if stop is not None:
        raise NoForecastError(
            f"the run has diverged. The guard stopped it at step {stop.decision.step:,}"
        )
    # This is the curve that the report judges, given the same choice of metric.
    judged = training_loss if is_default and training_loss is not None else loss
    # A training loss that was asked for by name goes on falling while the run overfits.
    held_out = None
    if is_default or is_held_out(judged.name):
        held_out = read_held_out_curve(log, judged)
    diagnoses = {judged.name: diagnose_in_log(log, judged, rates, held_out)}
    for curve in (training_loss, loss):
        if curve is not None and curve.name not in diagnoses:
            diagnoses[curve.name] = diagnose_in_log(log, curve, rates, held_out=None)

    if training_loss is not None:
        _refuse_if_diverged(training_loss, diagnoses[training_loss.name], is_training_loss=True)
        _refuse_if_dead(log, training_loss)
    if held_out is not None:
        _refuse_if_overfitted(held_out, diagnoses[judged.name])
    _refuse_if_diverged(loss, diagnoses[loss.name], is_training_loss=False)

    # The validation loss may also have got worse together with the training loss.
    rise = diagnoses[judged.name].held_out_rise
    if is_default and rise is not None and held_out is not None and is_loss(held_out.name):
        raise setback_error(rise, subject=repr(escape_for_terminal(held_out.name)))
    return diagnoses[loss.name]


def _refuse_if_diverged(curve: Curve, diagnosis: Diagnosis, *, is_training_loss: bool) -> None:
    divergence = diagnosis.lasting_divergence
    if divergence is None:
        return
    name = repr(escape_for_terminal(curve.name))
    # If another curve diverges, the run itself may still be training well.
    opening = f"the run has diverged. {name}" if is_training_loss else f"{name} has diverged. It"
    has_risen = np.isfinite(curve.values[curve.steps >= divergence.onset][:1]).all()
    change = "rose" if has_risen else "turned NaN or infinite"
    raise NoForecastError(f"{opening} {change} at {divergence.onset:,}, and has not come back")


def _refuse_if_dead(log: Log, training_loss: Curve) -> None:
    ending = find_ending(log, training_loss)
    if ending is not None:
        raise NoForecastError(f"the run is dead. {describe_ending(training_loss, ending)}")


def _refuse_if_overfitted(held_out: Curve, diagnosis: Diagnosis) -> None:
    if not diagnosis.overfitted:
        return
    assert diagnosis.held_out_rise is not None
    raise NoForecastError(
        f"the run is overfitting. {escape_for_terminal(held_out.name)!r} was best at "
        f"{diagnosis.held_out_rise.best_step:,}"
    )
