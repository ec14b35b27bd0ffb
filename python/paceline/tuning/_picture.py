"""The picture of a search: the score against the rate."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from paceline.tuning._table import AnyTrialResult, describe_rates, rates_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# One of each for each named rate.
_MARKERS = "os^Dv"
_DASHES = ("--", ":", "-.")


def draw_search(ax: "Axes", trials: Sequence[AnyTrialResult], chosen: Mapping[str, float]) -> None:
    """A curve joins trials of one length that differ in one rate alone."""
    limits = range_to_show([trial.score for trial in trials])
    for index, (name, rate) in enumerate(chosen.items()):
        marker = _MARKERS[index % len(_MARKERS)]
        for curve in _curves_along(name, trials):
            label = f"{curve[0].steps:,} steps"
            others = _other_rates(name, curve[0])
            if others:
                label = f"{name}: {label}, {describe_rates(others)}"
            scores = {rates_of(trial)[name]: trial.score for trial in curve}
            _draw_scores(ax, scores, limits, marker, label)
        label = f"whole run: {name}={rate:g}" if len(chosen) > 1 else f"whole run: {rate:g}"
        ax.axvline(rate, color="black", linestyle=_DASHES[index % len(_DASHES)], label=label)
    ax.set(xscale="log", xlabel="peak learning rate", ylabel="score")
    ax.legend(fontsize="small")


def range_to_show(scores: Sequence[float]) -> tuple[float, float]:
    """Tukey's far fences."""
    ordered = sorted(filter(math.isfinite, scores)) or [0.0]
    quarter = len(ordered) // 4
    lower = ordered[quarter]
    upper = ordered[-1 - quarter]
    return lower - 3 * (upper - lower), upper + 3 * (upper - lower)


def _other_rates(name: str, trial: AnyTrialResult) -> dict[str, float]:
    return {other: rate for other, rate in rates_of(trial).items() if other != name}


def _curves_along(name: str, trials: Sequence[AnyTrialResult]) -> list[list[AnyTrialResult]]:
    """With several rates, a trial is left out unless another differs from it in this one alone."""
    curves = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: (trial.steps, rates_of(trial)[name])):
        other_rates = tuple(_other_rates(name, trial).values())
        curves[trial.steps, other_rates].append(trial)
    return [
        curve for curve in curves.values() if len(curve) > 1 or not _other_rates(name, curve[0])
    ]


def _draw_scores(
    ax: "Axes", scores: Mapping[float, float], limits: tuple[float, float], marker: str, label: str
) -> None:
    """`scores` is by rate. One that is beyond the limits is a cross on the frame."""
    low, high = limits
    heights = [score if low <= score <= high else math.nan for score in scores.values()]
    (curve,) = ax.plot(list(scores), heights, marker=marker, label=label)
    off_scale = {rate: score for rate, score in scores.items() if not low <= score <= high}
    if off_scale:
        ax.plot(
            list(off_scale),
            [1.0 if score > high else 0.0 for score in off_scale.values()],  # The top or the foot.
            "x",
            color=curve.get_color(),
            transform=ax.get_xaxis_transform(),
            clip_on=False,
        )
