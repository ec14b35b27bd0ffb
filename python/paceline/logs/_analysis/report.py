"""What a person asks of a run, answered from its log."""

import re
import warnings
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from paceline._support.text import escape_for_terminal, list_names
from paceline.logs._analysis import curves, endings, firings, progress, validation
from paceline.logs._analysis.curves import Curve, Mode
from paceline.logs._analysis.decisions import Decision, decisions_in
from paceline.logs._analysis.endings import Ending, NonFinite
from paceline.logs._analysis.firings import Episode
from paceline.logs._analysis.outlook import Outlook, outlook_of
from paceline.logs._analysis.progress import Pace
from paceline.logs._analysis.recognition import Resemblance, recognise
from paceline.logs._analysis.validation import Best
from paceline.logs._log import Log, Unit
from paceline.logs._names import is_held_out, is_loss, rates_among, rewards_among

Verdict = Literal["falling", "flat", "warming up", "diverged", "dead"]


@dataclass(frozen=True)
class Report:
    """What `report` found. Steps are as logged, and count `unit`.

    For a metric that should rise, the verdict "falling" means that it is still improving.

    >>> from pathlib import Path
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     path = Path(folder, "log.csv")
    ...     _ = path.write_text("step,loss\\n10,3\\n20,2\\n30,nan\\n40,nan\\n")
    ...     found = report(read(path))
    >>> found.verdict, found.diverged_at, found.nonfinite
    ('diverged', 30, 2)
    """

    metric: str
    mode: Mode
    unit: Unit
    count: int
    last_step: float
    last_value: float  # The median of the last hundredth, or the last value if it blew up.
    verdict: Verdict
    pace: Pace | None  # None for a run that has diverged or is dead.
    nonfinite: int
    first_nonfinite: float | None
    nonfinite_elsewhere: list[NonFinite]  # In the other series.
    ending: Ending | None  # Where the loss of a dead run ended.
    failure: str | None  # The error of a traceback that ends the log.
    spikes: list[float]  # Where `Spike` fires.
    diverged_at: float | None  # The onset of a divergence that lasts to the end.
    divergences: list[Episode]
    plateau_at: float | None  # The first of `plateaus` that the run has not improved on.
    plateaus: list[float]  # Where `Plateau` fires.
    rate_share: float | None  # Of its peak: over the level stretch, or else at the end.
    schedule_explains_plateau: bool
    is_warming_up: bool  # Whether the rate has only risen, and still does.
    best: Best | None
    overfitted: bool
    schedule: str | None  # Text that `parse` reads, and that fits every logged rate.
    nearest_schedule: Resemblance | None  # If none does.
    events: list[Decision]  # What paceline decided in the run, if the trainer logged that.
    forecast: Outlook | None  # For an unfinished run whose length is known.
    _curve: Curve = field(repr=False, compare=False)
    _validation: Curve | None = field(repr=False, compare=False)
    _rate: Curve | None = field(repr=False, compare=False)


def report(
    log: Log, *, metric: str | None = None, mode: Mode | None = None, rate: str | None = None
) -> Report:
    """Say whether a run is falling, flat or diverged, where it was best, and what its schedule was.

    `metric` defaults to the reward, or else the training loss, or else a validation metric. `mode`
    defaults to what its name suggests, and `rate` to the series that is named like a learning rate.
    Spikes, divergences and plateaus are those that `Spike`, `Divergence` and `Plateau` find, each
    in a rule that is given the logged rates.

    >>> from pathlib import Path
    >>> from tempfile import TemporaryDirectory
    >>> lines = [f"step {t}: loss {9 / (t + 9):.4f}, lr {1 - t / 200:.3f}\\n" for t in range(100)]
    >>> with TemporaryDirectory() as folder:
    ...     path = Path(folder, "train.log")
    ...     _ = path.write_text("".join(lines))
    ...     found = report(read(path))
    >>> found.verdict, found.spikes, found.schedule
    ('falling', [], 'linear(1, 0, 200)')
    """
    if not isinstance(log, Log):
        raise TypeError(f"report: expected a Log, as from read(path), got {type(log).__name__}")
    name = curves.choose_metric(log, metric)
    curve, logged_rate = curves.curve_of(log, name, mode), curves.rate_curve(log, rate)
    finite, is_finite = curve.finite(), np.isfinite(curve.values)
    fewest = 3 if curve.unit == "positions" else 2  # Two stray numbers can look like a series.
    if (count := len(finite.values)) < fewest and is_finite[-1:].all():
        raise ValueError(
            f"a report needs at least {fewest} finite values of {escape_for_terminal(name)!r}, got {count}"
        )
    if rate is None and log.rate is None and len(choices := rates_among(log.names)) > 1:
        warnings.warn(
            f"Several series look like the learning rate: {list_names(choices)}. Choose one with "
            "--column or rate=",
            stacklevel=2,
        )
    curves.warn_of_repeats(curve)
    rates = curves.rates_along(log, logged_rate, curve)
    episodes = firings.divergences_in(curve, rates)
    lasting = next((episode for episode in episodes if not episode.recovered), None)
    plateaus = firings.plateaus_in(curve, rates)

    ending = endings.ending_of(log, curve) if lasting is None else None
    is_warming_up = logged_rate is not None and _is_warming_up(logged_rate.values)

    verdict: Verdict = "diverged" if ending is None else "dead"
    pace = plateau = share = None
    if is_alive := lasting is None and ending is None:
        pace, plateau = progress.pace_of(finite), _standing(curve, plateaus)
        is_falling = plateau is None and progress.is_improving(curve, pace)
        verdict = "falling" if is_falling else "warming up" if is_warming_up else "flat"
        share = _rate_share(rates, plateau, is_falling)

    held_out = _held_out(log, curve)
    has_crashed = lasting is not None and (lasting.found_at is None or not is_finite[-1])
    last_finite = finite.steps.max(initial=-1)  # What follows is the end of the run, and no spike.
    schedule, nearest = (None, None) if logged_rate is None else recognise(log, logged_rate)
    outlook = None
    if is_alive and logged_rate is not None:
        outlook = outlook_of(log, metric, logged_rate, schedule, nearest)
    return Report(
        metric=name,
        mode=curve.mode,
        unit=curve.unit,
        count=len(curve.values),
        last_step=curve.step(-1),
        last_value=curve.values[-1].item() if has_crashed else progress.final_level(finite.values),
        verdict=verdict,
        pace=pace,
        nonfinite=len(curve.values) - len(finite.values),
        first_nonfinite=None if is_finite.all() else curve.step(int(is_finite.argmin())),
        nonfinite_elsewhere=endings.nonfinite_in(log, besides=name),
        ending=ending,
        failure=log._failure,
        spikes=[step for step in firings.spikes_in(curve, rates) if step <= last_finite],
        diverged_at=None if lasting is None else lasting.onset,
        divergences=episodes,
        plateau_at=None if plateau is None else curve.step(plateau),
        plateaus=[curve.step(index) for index in plateaus],
        rate_share=share,
        schedule_explains_plateau=(
            verdict == "flat" and share is not None and share < curves.DECAYED
        ),
        is_warming_up=is_warming_up,
        best=None if held_out is None else validation.best_of(log, held_out),
        overfitted=is_alive and held_out is not None and _has_overfitted(log, held_out),
        schedule=schedule,
        nearest_schedule=nearest,
        events=decisions_in(log, name),
        forecast=outlook,
        _curve=curve,
        _validation=held_out,
        _rate=logged_rate,
    )


def _is_warming_up(rates: NDArray[np.float64]) -> bool:
    return bool(np.all(np.diff(rates) >= 0) and rates[-1] > rates[-(len(rates) // 20 + 2) :][0])


def _standing(curve: Curve, plateaus: list[int]) -> int | None:
    finite, finite_so_far = curve.finite(), np.cumsum(np.isfinite(curve.values))
    for index in plateaus:
        if not progress.has_improved_since(finite, int(finite_so_far[index]) - 1):
            return index
    return None


def _rate_share(
    rates: NDArray[np.float64] | None, plateau: int | None, is_falling: bool
) -> float | None:
    if rates is None:
        return None
    if is_falling:
        return float(rates[-1])
    # A plateau is known only some time after it begins, and the rate may have fallen meanwhile.
    stretch = rates[len(rates) // 2 :] if plateau is None else rates[3 * plateau // 4 : plateau + 1]
    return float(np.median(stretch))


def _held_out(log: Log, curve: Curve) -> Curve | None:
    """The curve itself if it is of held-out data, or its counterpart, or else the first such."""
    if is_held_out(curve.name):
        return finite if len((finite := curve.finite()).values) else None
    names = log.validation_metrics
    if " + " in curve.name:  # The parts of a validation loss need not be those of the training's.
        names.sort(key=is_loss)
    if curve.name != log.training_loss:
        stem = re.sub(r"^train(ing)?[\W_]*", "", curve.name.casefold())
        alike = [name for name in names if name.casefold().endswith(stem) and " + " not in name]
        names = alike or rewards_among(names) * (curve.mode == "max") or names
    return curves.side_curve(log, next(iter(names), None))


def _has_overfitted(log: Log, held_out: Curve) -> bool:
    """It has got worse while the reward or the training loss, if there is one, has got better."""
    if not validation.has_worsened(held_out):
        return False
    rewards = [name for name in rewards_among(log.names) if not is_held_out(name)]
    if (loss := curves.side_curve(log, next(iter(rewards), log.training_loss))) is None:
        return True
    if (steps := curves.steps_beside(log, held_out, loss)) is None:
        steps = curves.spread_over(held_out, loss)
    best = int(np.argmin(held_out.sign * held_out.values))
    since = progress.levels(loss.values[curves.latest(loss.steps, steps[best]) :], 4)
    return bool(loss.sign * since[-1] < loss.sign * since[0])
