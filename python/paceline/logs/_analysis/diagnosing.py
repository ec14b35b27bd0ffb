"""Gathering from a log what `diagnose` needs, for both the report and the forecast."""

import warnings
from collections.abc import Callable

from paceline._diagnosis import Diagnosis, diagnose
from paceline._diagnosis.curve import Curve, Floats
from paceline.logs._analysis.curves import convert_steps, read_optional_curve, spread_evenly
from paceline.logs._analysis.rollbacks import divergence_before, find_giving_up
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
    A run that the guard gave up on has diverged, whether or not a row shows it.

    Args:
        log: The log.
        curve: The curve to judge.
        rates_along: It gives the rates for any of the log's curves.
        held_out: The validation metric that goes with the curve, on its own steps.
    """
    diagnosis = _diagnose_curve(log, curve, rates_along, held_out)
    stop = find_giving_up(log, curve)
    if stop is None or diagnosis.lasting_divergence is not None:
        return diagnosis
    return Diagnosis([*diagnosis.divergences, divergence_before(stop, curve)])


def _diagnose_curve(
    log: Log, curve: Curve, rates_along: RatesAlong, held_out: Curve | None
) -> Diagnosis:
    if held_out is None:
        return diagnose(curve, rates_along(curve))
    if curve.name == _training_series_name(log):
        return diagnose(curve, rates_along(curve), _place_on(log, held_out, curve))

    of_training = _diagnose_training(log, rates_along, held_out)
    diagnosis = diagnose(curve, rates_along(curve))
    if of_training.overfitted and is_held_out(curve.name) and _ends_better_than_it_began(curve):
        # An overfitting run's validation loss also leaves its best level and stays away.
        recovered = [episode for episode in diagnosis.divergences if episode.recovered]
        diagnosis = diagnosis._replace(divergences=recovered)
    has_diverged = diagnosis.lasting_divergence is not None
    return diagnosis._replace(
        held_out_rise=of_training.held_out_rise,
        overfitted=of_training.overfitted and not has_diverged,
    )


def _diagnose_training(log: Log, rates_along: RatesAlong, held_out: Curve) -> Diagnosis:
    """Diagnose the series that was trained on, or `held_out` itself if the log has none."""
    with warnings.catch_warnings():  # The user asked about another series.
        warnings.simplefilter("ignore", UserWarning)
        training = read_optional_curve(log, _training_series_name(log))
    if training is not None:
        return diagnose(training, rates_along(training), _place_on(log, held_out, training))
    diagnosis = diagnose(held_out, rates_along(held_out), held_out)
    return diagnosis._replace(overfitted=diagnosis.held_out_rise is not None)


def _ends_better_than_it_began(curve: Curve) -> bool:
    return bool(curve.sign * curve.values[-1] < curve.sign * curve.values[0])


def _training_series_name(log: Log) -> str | None:
    rewards = [name for name in rewards_among(log.names) if not is_held_out(name)]
    return rewards[0] if rewards else log.training_loss


def _place_on(log: Log, held_out: Curve, main: Curve) -> Curve:
    """Return `held_out` on the main curve's steps, spread evenly if nothing links the two."""
    steps = convert_steps(log, held_out, main)
    if steps is None:
        steps = spread_evenly(held_out, main)
    return held_out._replace(steps=steps, unit=main.unit)
