"""Gathering from a log what `diagnose` needs, for both the report and the forecast."""

import warnings
from collections.abc import Callable

from paceline._diagnosis import Diagnosis, diagnose
from paceline._diagnosis.curve import Curve, Floats
from paceline.logs._analysis.curves import convert_steps, read_optional_curve, spread_evenly
from paceline.logs._log import Log
from paceline.logs._names import is_held_out, rewards_among

# It gives the learning rate at each value of a curve, as a share of its peak, if that is known.
RatesAlong = Callable[[Curve], Floats | None]


def diagnose_in_log(
    log: Log, curve: Curve, rates_along: RatesAlong, held_out: Curve | None
) -> Diagnosis:
    """Diagnose one of a log's curves.

    Whichever curve is asked about, overfitting is judged against what was trained on: the reward,
    or else the training loss. If the log has neither, any rise of `held_out` counts as overfitting.

    Args:
        log: The log.
        curve: The curve to judge.
        rates_along: It gives the rates for any of the log's curves.
        held_out: The validation metric that goes with the curve, on its own steps.
    """
    if held_out is None:
        return diagnose(curve, rates_along(curve))
    training_name = _training_series_name(log)
    if curve.name == training_name:
        return diagnose(curve, rates_along(curve), _place_on(log, held_out, curve))

    with warnings.catch_warnings():  # The user asked about another series.
        warnings.simplefilter("ignore", UserWarning)
        training = read_optional_curve(log, training_name)
    if training is None:
        run = diagnose(held_out, rates_along(held_out), held_out)
        overfitted = run.held_out_rise is not None
    else:
        run = diagnose(training, rates_along(training), _place_on(log, held_out, training))
        overfitted = run.overfitted

    diagnosis = diagnose(curve, rates_along(curve))
    has_diverged = diagnosis.lasting_divergence is not None
    return diagnosis._replace(
        held_out_rise=run.held_out_rise, overfitted=overfitted and not has_diverged
    )


def _training_series_name(log: Log) -> str | None:
    rewards = [name for name in rewards_among(log.names) if not is_held_out(name)]
    return rewards[0] if rewards else log.training_loss


def _place_on(log: Log, held_out: Curve, main: Curve) -> Curve:
    steps = convert_steps(log, held_out, main)
    if steps is None:
        steps = spread_evenly(held_out, main)
    return held_out._replace(steps=steps, unit=main.unit)
