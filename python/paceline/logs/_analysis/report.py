"""The report: what happened in a run, answered from its log."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from paceline._diagnosis.curve import Curve, Mode, Unit
from paceline._diagnosis.divergence import Episode
from paceline._diagnosis.rises import Rise
from paceline._diagnosis.trend import Pace
from paceline._support.text import escape_for_terminal, list_names
from paceline.forecasting._arguments import checked_total
from paceline.logs._analysis.companions import find_companions
from paceline.logs._analysis.curves import (
    DECAYED_SHARE,
    choose_metric,
    rates_along,
    read_curve,
    read_held_out_curve,
    read_optional_curve,
    read_rate_curve,
    warn_of_repeated_steps,
)
from paceline.logs._analysis.decisions import Decision, LoggedDecision, find_decisions
from paceline.logs._analysis.diagnosing import diagnose_in_log
from paceline.logs._analysis.endings import Ending, NonFinite, find_ending, find_nonfinite
from paceline.logs._analysis.firings import find_plateaus, find_spikes
from paceline.logs._analysis.left_out import without_misleading_values
from paceline.logs._analysis.outlook import Outlook, forecast_outlook
from paceline.logs._analysis.progress import (
    Progress,
    Verdict,
    final_level,
    find_lost_best,
    is_still_warming_up,
    judge_progress,
)
from paceline.logs._analysis.quotes import Quote, quote_series
from paceline.logs._analysis.recognition import Recognition, Resemblance, recognise
from paceline.logs._analysis.recovery import find_last_sound_step, guard_for
from paceline.logs._analysis.rollbacks import find_giving_up, find_rollbacks
from paceline.logs._analysis.validation import Best, find_best
from paceline.logs._log import Log
from paceline.logs._names import epochs_among, is_loss, is_metric, metric_candidates, rates_among


@dataclass(frozen=True)
class Report:
    """What `report` found. Its attributes are the keys of the command's JSON.

    In the JSON, a number that is not finite is null, and each record is an object with these keys:

    - `pace`: `since`, `change`, `per_step`, `is_clear`, and `margin`, which is half of the change's
      95% interval.
    - `nonfinite_elsewhere`: `metric`, `step` and `unit`.
    - `ending`: `last_step`, `steps_go_on_to` and `is_zero`.
    - `divergences`: `onset`, `found_at` and `recovered`.
    - `best`: `metric`, `step`, `value`, `unit` and `last`.
    - `lost_best`: `best_step`, `best_value` and `latest_value`.
    - `nearest_schedule`: `text`, with `leaves_at`, `logged` and `expected` if the rates leave it,
      or `joins_at` if they follow it after their warm-up.
    - `events`: `step`, `kind`, `new_rate`, `metric`, `value` and `back_to`.
    - `forecast`: `metric`, `total`, `loss`, `low`, `high` and `is_guess`.
    - `quotes`: `metric`, `value`, `step`, `unit` and `line`.

    Attributes:
        metric: The name of the series that was judged.
        mode: "min" if lower is better for it, and "max" if higher is.
        unit: What the steps count: "steps", "epochs" or "positions". Steps are as logged.
        count: The number of its values, with those that are not finite.
        last_step: The step of its last value.
        last_value: The median of its last hundredth, or the last value if it blew up.
        verdict: "falling", "flat", "unclear", "warming up", "diverged" or "dead". For a metric
            that should rise, "falling" means that it is still improving.
        pace: The latest trend of `judged_by`. It is None for a run that has diverged or is dead.
        nonfinite: How many of its values are NaN or infinite.
        first_nonfinite: The step of the first of those.
        nonfinite_elsewhere: The other series that have such a value.
        ending: Where the loss of a dead run ended.
        failure: The error of a traceback that ends the log.
        spikes: The steps at which `Spike` fires.
        diverged_at: The onset of a divergence that lasts to the end.
        divergences: Every divergence, with those that the run came back from.
        plateau_at: The first of `plateaus` that the run has not improved on.
        plateaus: The steps at which `Plateau` fires.
        rate_share: The learning rate as a share of its peak, over the level stretch or else at
            the end.
        schedule_explains_plateau: Whether the run is flat at under 15% of its peak rate.
        is_warming_up: Whether the rate has only risen, and still does.
        best: The best value of the validation metric.
        overfitted: Whether that metric has got worse since, while training went on improving. Its
            last three values must be worse than its best by about 1%, and by more than their noise.
        schedule: Text that `parse` reads, and that fits every logged rate.
        nearest_schedule: The nearest recipe, if none fits every rate.
        events: What paceline decided in the run, if the trainer logged that.
        forecast: Where the run will end, if it is unfinished and its length is known.
        judged_by: The series whose trend gave the verdict: `metric`, or else a smoother one.
        may_gain_from_lower_rate: Whether the loss fell, and is now clearly flat at a steady rate
            that has not decayed.
        lost_best: The best level of a run that is far worse now, though it has not diverged.
        last_sound_step: For a run that has diverged or is dead, the last step before the trouble.
        guard: For such a run, the text of the rule that would have rolled it back, unless it had
            one that gave up.
        quotes: For a printed log, a line that each series in the report was read from.

    Example:
        >>> from pathlib import Path
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as folder:
        ...     path = Path(folder, "log.csv")
        ...     _ = path.write_text("step,loss\\n10,3\\n20,2\\n30,nan\\n40,nan\\n")
        ...     result = report(read(path))
        >>> result.verdict, result.diverged_at, result.nonfinite
        ('diverged', 30, 2)
    """

    metric: str
    mode: Mode
    unit: Unit
    count: int
    last_step: float
    last_value: float
    verdict: Verdict
    pace: Pace | None
    nonfinite: int
    first_nonfinite: float | None
    nonfinite_elsewhere: list[NonFinite]
    ending: Ending | None
    failure: str | None
    spikes: list[float]
    diverged_at: float | None
    divergences: list[Episode]
    plateau_at: float | None
    plateaus: list[float]
    rate_share: float | None
    schedule_explains_plateau: bool
    is_warming_up: bool
    best: Best | None
    overfitted: bool
    schedule: str | None
    nearest_schedule: Resemblance | None
    events: list[Decision]
    forecast: Outlook | None
    # The command draws these curves, and words its answer from them.
    _curve: Curve = field(repr=False, compare=False)
    _validation: Curve | None = field(repr=False, compare=False)
    _rate: Curve | None = field(repr=False, compare=False)
    # Older pickles lack the rest, and so get these defaults.
    judged_by: str | None = None
    may_gain_from_lower_rate: bool = False
    lost_best: Rise | None = None
    last_sound_step: float | None = None
    guard: str | None = None
    quotes: Sequence[Quote] = ()
    _judged_curve: Curve | None = field(default=None, repr=False, compare=False)
    _epochs: Curve | None = field(default=None, repr=False, compare=False)
    _names: Sequence[str] = field(default=(), repr=False, compare=False)
    _rollbacks: Sequence[LoggedDecision] = field(default=(), repr=False, compare=False)
    _giving_up: Decision | None = field(default=None, repr=False, compare=False)


def report(
    log: Log,
    *,
    metric: str | None = None,
    mode: Mode | None = None,
    rate: str | None = None,
    validation: str | None = None,
    total: float | None = None,
) -> Report:
    """Say whether a run is falling, flat or diverged, where it was best, and what its schedule was.

    Spikes, divergences and plateaus are those that `Spike`, `Divergence` and `Plateau` find, each
    in a rule that is given the logged rates. The verdict and the forecast leave out the values
    that a rollback undid, and the means that transformers lowered by counting a NaN loss as 0.

    Args:
        log: The log, as from `read`.
        metric: The series to judge. By default it is the reward, or else the training loss, or
            else a validation metric. If that is too noisy to tell, a smoother one may then decide.
        mode: "min" if lower is better, and "max" if higher is. By default the name decides.
        rate: The series of learning rates. By default it is the one that is named like a rate.
        validation: The validation metric. By default it is the log's first.
        total: The run's length, for its schedule and its forecast, if the log does not show it.

    Returns:
        The findings.

    Raises:
        ValueError: If it is not clear which series to judge, or that series has too few values.
        TypeError: If `log` is not a `Log`.

    Example:
        >>> from pathlib import Path
        >>> from tempfile import TemporaryDirectory
        >>> lines = [f"step {t}: loss {9 / (t + 9):.4f}, lr {1 - t / 200:.3f}" for t in range(100)]
        >>> with TemporaryDirectory() as folder:
        ...     path = Path(folder, "train.log")
        ...     _ = path.write_text("\\n".join(lines) + "\\n")
        ...     result = report(read(path))
        >>> result.verdict, result.spikes, result.schedule
        ('falling', [], 'linear(1, 0, 200)')
    """
    if not isinstance(log, Log):
        raise TypeError(f"report: expected a Log, as from read(path), got {type(log).__name__}")
    curve = read_curve(log, choose_metric(log, metric), mode)
    rate_curve = read_rate_curve(log, rate)
    _require_enough_values(curve)
    if rate is None:
        _warn_of_several_rates(log)
    warn_of_repeated_steps(curve)
    if validation is None:
        held_out = read_held_out_curve(log, curve)
    else:
        held_out = read_optional_curve(log, log._full_name(validation))
    total = None if total is None else checked_total(total)
    return _analyse(log, metric, total, curve, held_out, rate_curve)


def _analyse(
    log: Log,
    metric: str | None,
    total: float | None,
    whole_curve: Curve,
    whole_held_out: Curve | None,
    rate_curve: Curve | None,
) -> Report:
    """Return the report on the chosen curves. `metric` and `total` are as the user gave them.

    What happened is told from the whole curves. How the run stands is judged from the values that
    still hold.
    """
    judged_log = without_misleading_values(log)
    curve, held_out = _read_again(judged_log, whole_curve, whole_held_out)
    rates_for = functools.partial(rates_along, log, rate_curve)
    diagnosis = diagnose_in_log(judged_log, curve, rates_for, held_out)
    divergence = diagnosis.lasting_divergence
    ending = find_ending(judged_log, curve) if divergence is None else None
    is_alive = divergence is None and ending is None

    rates = rates_for(curve)
    plateaus = find_plateaus(curve, rates)
    is_warming_up = rate_curve is not None and is_still_warming_up(rate_curve.values)
    if is_alive:
        # A validation metric that is well past its best shows no progress by edging back.
        validation = held_out if diagnosis.held_out_rise is None else None
        companions = find_companions(judged_log, curve, validation) if metric is None else []
        progress = judge_progress(curve, companions, rates, plateaus, is_warming_up)
    else:
        progress = Progress("diverged" if ending is None else "dead")
    has_rate_decayed = progress.rate_share is not None and progress.rate_share < DECAYED_SHARE
    is_stuck = progress.is_stuck_at_its_rate and is_loss(curve.name) and not diagnosis.overfitted

    recognition = Recognition() if rate_curve is None else recognise(log, rate_curve, total)
    outlook = None
    if is_alive and rate_curve is not None:
        outlook = forecast_outlook(log, metric, rate_curve, recognition, total)

    lost_best = find_lost_best(curve.finite()) if is_alive else None
    last_sound_step = find_last_sound_step(curve, divergence, ending)
    giving_up = find_giving_up(log, curve)
    needs_guard = last_sound_step is not None and giving_up is None
    used_curves = [curve, progress.judged_by, whole_held_out, rate_curve]
    used_names = [used.name for used in used_curves if used is not None]
    if outlook is not None:
        used_names.append(outlook.metric)
    nonfinite_indices = np.flatnonzero(~np.isfinite(whole_curve.values))
    first_nonfinite = whole_curve.step(nonfinite_indices[0]) if len(nonfinite_indices) > 0 else None
    return Report(
        metric=curve.name,
        mode=curve.mode,
        unit=curve.unit,
        count=len(whole_curve.values),
        last_step=whole_curve.step(-1),
        last_value=_last_value(curve, divergence),
        verdict=progress.verdict,
        pace=progress.pace,
        nonfinite=len(nonfinite_indices),
        first_nonfinite=first_nonfinite,
        nonfinite_elsewhere=find_nonfinite(log, besides=curve.name),
        ending=ending,
        failure=log._failure,
        spikes=find_spikes(whole_curve, rates_for(whole_curve)),
        diverged_at=None if divergence is None else divergence.onset,
        divergences=diagnosis.divergences,
        plateau_at=progress.plateau_at,
        plateaus=[curve.step(index) for index in plateaus],
        rate_share=progress.rate_share,
        schedule_explains_plateau=progress.verdict == "flat" and has_rate_decayed,
        is_warming_up=is_warming_up,
        best=None if whole_held_out is None else find_best(log, whole_held_out),
        overfitted=is_alive and diagnosis.overfitted,
        schedule=recognition.exact,
        nearest_schedule=recognition.nearest,
        events=find_decisions(log, curve.name),
        forecast=outlook,
        _curve=whole_curve,
        _validation=whole_held_out,
        _rate=rate_curve,
        judged_by=(progress.judged_by or curve).name,
        may_gain_from_lower_rate=is_stuck and not has_rate_decayed and lost_best is None,
        lost_best=lost_best,
        last_sound_step=last_sound_step,
        guard=guard_for(log, curve) if needs_guard else None,
        quotes=quote_series(log, used_names),
        _judged_curve=progress.judged_by,
        _epochs=_read_epochs(log),
        _names=_choosable_names(log),
        _rollbacks=[each for each in find_rollbacks(log) if each.concerns(curve.name, curve.unit)],
        _giving_up=None if giving_up is None else giving_up.decision,
    )


def _read_again(log: Log, curve: Curve, held_out: Curve | None) -> tuple[Curve, Curve | None]:
    """Return the two curves as another log has them."""
    with warnings.catch_warnings():  # The first reading has given these warnings.
        warnings.simplefilter("ignore", UserWarning)
        curve = read_curve(log, curve.name, curve.mode)
        held_out = None if held_out is None else read_optional_curve(log, held_out.name)
    if len(curve.values) == 0:
        raise ValueError(
            f"a rollback has undone every value of {escape_for_terminal(curve.name)!r} so far"
        )
    return curve, held_out


def _read_epochs(log: Log) -> Curve | None:
    """Return the epoch at each step, if the log has both."""
    for name in epochs_among(log.names):
        series = log._series[name]
        if series.unit == "steps" and len(series.steps) > 0 and not series.trouble:
            return Curve(name, series.steps, series.values, "steps", "max")
    return None


def _choosable_names(log: Log) -> list[str]:
    """Return the series that the user may want instead: the metrics, the rates, and the rest."""
    candidates = metric_candidates(log.names)
    metrics = [name for name in candidates if is_metric(name)]
    return list(dict.fromkeys([*metrics, *rates_among(log.names), *candidates]))


def _require_enough_values(curve: Curve) -> None:
    """A curve that ends in NaN needs no more values, since it has diverged."""
    is_finite = np.isfinite(curve.values)
    count = np.count_nonzero(is_finite)
    # Without a counter, two stray numbers can look like a series.
    fewest = 3 if curve.unit == "positions" else 2
    if count < fewest and is_finite[-1:].all():
        raise ValueError(
            f"a report needs at least {fewest} finite values of "
            f"{escape_for_terminal(curve.name)!r}, got {count}"
        )


def _warn_of_several_rates(log: Log) -> None:
    names = rates_among(log.names)
    if log.rate is None and len(names) > 1:
        warnings.warn(
            f"Several series look like the learning rate: {list_names(names)}. Choose one with "
            "--column or rate=",
            stacklevel=3,
        )


def _last_value(curve: Curve, divergence: Episode | None) -> float:
    """Return the level at the end, or the very last value if a blow-up ends the log."""
    last_value = float(curve.values[-1])
    if divergence is not None and (divergence.found_at is None or not np.isfinite(last_value)):
        return last_value
    return final_level(curve.finite())
