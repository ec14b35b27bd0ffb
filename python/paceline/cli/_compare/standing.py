"""The score of one run of a sweep, and how sure that is.

The score is a validation metric's last value, or the mean of the training loss's last twentieth.
Its margin is half of a 90% interval, from the forecast or else from the noise of the curve. A run
that is ranked as it stands takes no part in the advice while it is behind and still improving.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from paceline._diagnosis.curve import Curve, Floats, Mode, clip_huge
from paceline.cli._compare.runs import Run
from paceline.cli._compare.unfinished import forecast_run
from paceline.cli._wording import format_step
from paceline.logs._analysis.curves import read_curve
from paceline.logs._analysis.left_out import without_misleading_values
from paceline.logs._names import is_held_out

# "so far" is for a run whose length is not known, or that is unfinished and has no forecast.
State = Literal["finished", "forecast", "so far", "diverged", "unranked"]

_LAST_SHARE = 1 / 20  # A training loss scores its mean over this last share of its values.
_FEWEST_FOR_NOISE = 6  # With fewer values, the bends of a curve are its shape and not its noise.
_PATIENCE = 2  # A metric has stopped improving after this many evaluations with no new best.
_WIDEST_FORECAST = 0.25  # One whose margin is over this share of its loss ranks nothing.
_LEAST_NOISE = 1e-3  # Another seed moves a score by at least this share of it.
MARGIN_IN_DEVIATIONS = 1.645  # For an interval of 90%, as a forecast has.
_MEDIAN_IN_DEVIATIONS = 0.6745  # The median size of normal noise.
_NO_COOLDOWN = "its forecast is for a rate that stays as it is. A cooldown favours a higher peak"


class Standing(NamedTuple):
    """A run's place in a sweep.

    Attributes:
        log: The label of its log.
        state: What its score is, or why it has none.
        peak: Its highest rate.
        step: The step that it has reached.
        score: The metric at its end.
        margin: Half the width of the score's 90% interval.
        note: Why it has no score or no forecast, or what its forecast takes for granted.
        curve: The metric so far.
        end: The step that a forecast is for.
        is_behind: Whether its score may be worse than others' only because it has trained less.
    """

    log: str
    state: State
    peak: float | None = None
    step: float | None = None
    score: float | None = None
    margin: float | None = None
    note: str | None = None
    curve: Curve | None = None
    end: float | None = None
    is_behind: bool = False

    @property
    def is_evidence(self) -> bool:
        """Whether it shows how good its peak is."""
        return self.state != "unranked" and not self.is_behind


def standing_of(
    run: Run, name: str, mode: Mode, length: float | None, sweep: Sequence[Run]
) -> Standing:
    """Score the run by its series `name`. `sweep` has the runs that are not ruined."""
    standing = Standing(run.label, "unranked", run.peak, run.step)
    try:
        curve = read_curve(without_misleading_values(run.log), run.log._full_name(name), mode)
    except ValueError as error:
        curve = None
        standing = standing._replace(note=str(error))
    standing = standing._replace(curve=curve)

    if run.is_ruined:
        return standing._replace(state="diverged", note=_how_it_was_ruined(run))
    if curve is None or len(curve.values) == 0:
        return standing
    if not np.isfinite(curve.values[-1]):
        return standing._replace(state="diverged", note="its last score is not finite")

    score, noise = _final_score(curve.finite())
    margin = MARGIN_IN_DEVIATIONS * max(noise, _LEAST_NOISE * abs(score))
    standing = standing._replace(state="so far", score=score, margin=margin)
    if length is not None and run.has_reached(length):
        return standing._replace(state="finished")

    is_shorter = not run.has_reached(max(other.step for other in sweep))
    standing = standing._replace(is_behind=is_shorter and not is_past_its_best(curve))
    if run.report.failure:
        return standing._replace(note=f"it failed, with {run.report.failure}")
    return standing if length is None else _with_forecast(standing, run, curve, length, sweep)


def is_past_its_best(curve: Curve) -> bool:
    """Whether a validation metric has stopped improving, as it has when a run stops early."""
    finite = curve.finite()
    later_count = len(finite.values) - 1 - finite.best_index()
    return is_held_out(curve.name) and later_count >= _PATIENCE


def _how_it_was_ruined(run: Run) -> str:
    onset = run.report.diverged_at
    if onset is None:
        return "its loss ends before the run does"
    return f"it diverged at {format_step(onset, run.report.unit)}"


def _with_forecast(
    standing: Standing, run: Run, curve: Curve, length: float, sweep: Sequence[Run]
) -> Standing:
    try:
        forecast, is_at_constant_rate = forecast_run(run, curve, length, sweep)
    except ValueError as error:
        return standing._replace(note=f"it is unfinished, and {error}")
    margin = (forecast.high - forecast.low) / 2
    if margin > _WIDEST_FORECAST * abs(forecast.loss):
        interval = f"{forecast.low:.3g} to {forecast.high:.3g}"
        return standing._replace(note=f"it is unfinished, and its forecast is too wide: {interval}")
    return standing._replace(
        state="forecast",
        score=forecast.loss,
        margin=margin,
        note=_NO_COOLDOWN if is_at_constant_rate else None,
        end=length,
        is_behind=False,
    )


def _final_score(curve: Curve) -> tuple[float, float]:
    """Return a validation metric's last value or another's closing mean, and its deviation."""
    values = clip_huge(curve.values)
    count = 1 if is_held_out(curve.name) else math.ceil(_LAST_SHARE * len(values))
    return float(values[-count:].mean()), _noise_of(values) / math.sqrt(count)


def _noise_of(values: Floats) -> float:
    """The deviation of one value, from the bends in the curve's second half. A slope adds none."""
    second_half = values[len(values) // 2 :]
    if len(second_half) < _FEWEST_FOR_NOISE:
        return 0.0
    bends = np.diff(second_half, n=2)  # Each has 6 times the variance of a value.
    return float(np.median(np.abs(bends)) / _MEDIAN_IN_DEVIATIONS / math.sqrt(6))
