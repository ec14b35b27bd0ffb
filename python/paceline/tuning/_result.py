"""What `tune` found, as values, as a table and as a picture."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from paceline._support.extras import needs_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

WARMUP_SHARE = 0.05


class TrialResult(NamedTuple):
    """A trial's peak rate, planned length and score. A ruined one scores the worst infinity."""

    rate: float
    steps: int
    score: float


class Tuning:
    """The result of `tune`. It prints as a table of the trials and a line to paste.

    >>> Tuning(0.002, [TrialResult(0.004, 50, 2.5)], 0.05).plan
    'linear(0.002, 0, total, warmup=0.05 * total)'

    Attributes:
        rate: The peak rate for the whole run.
        trials: Each trial, in the order in which they were asked for.
        cost: The steps that all trials took, in whole runs.
        doubts: The warnings that `tune` gave. With none, `rate` lies between two worse rates.
    """

    def __init__(
        self, rate: float, trials: Sequence[TrialResult], cost: float, doubts: Sequence[str] = ()
    ) -> None:
        self.rate = rate
        self.trials = list(trials)
        self.cost = cost
        self.doubts = list(doubts)

    @property
    def plan(self) -> str:
        """The text of the plan for the whole run, which any adapter takes."""
        return f"linear({self.rate:.12g}, 0, total, warmup={WARMUP_SHARE} * total)"

    def __repr__(self) -> str:
        summary = f"{len(self.trials)} trials cost {self.cost:.2f} runs."
        doubts = [f"Warning: {doubt}" for doubt in self.doubts]
        return "\n".join([table_of(self.trials), "", summary, *doubts, f'plan = "{self.plan}"'])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the score against the rate, with a curve for each length, and return the axes.

        Ruined trials, and any that would flatten the rest, are crosses on the frame.

        Args:
            ax: The matplotlib axes to draw on. By default they are those of a new figure.
        """
        if ax is None:
            with needs_extra("plot"):
                from matplotlib import pyplot

            ax = pyplot.figure(figsize=(6, 4), layout="constrained").add_subplot()
        low, high = _range_to_show([trial.score for trial in self.trials])
        for steps in sorted({trial.steps for trial in self.trials}):
            trials = sorted(trial for trial in self.trials if trial.steps == steps)
            _draw_trials(ax, trials, low, high)
        ax.axvline(self.rate, color="black", linestyle="--", label=f"whole run: {self.rate:g}")
        ax.set(xscale="log", xlabel="peak learning rate", ylabel="score")
        ax.legend(fontsize="small")
        return ax


def _draw_trials(ax: "Axes", trials: Sequence[TrialResult], low: float, high: float) -> None:
    """Those of one length, in the order of their rates."""
    rates = [trial.rate for trial in trials]
    scores = [trial.score if low <= trial.score <= high else math.nan for trial in trials]
    (curve,) = ax.plot(rates, scores, "o-", label=f"{trials[0].steps:,} steps")
    off_scale = [trial for trial in trials if not low <= trial.score <= high]
    if off_scale:
        ax.plot(
            [trial.rate for trial in off_scale],
            [1.0 if trial.score > high else 0.0 for trial in off_scale],  # The frame's top or foot.
            "x",
            color=curve.get_color(),
            transform=ax.get_xaxis_transform(),
            clip_on=False,
        )


def table_of(trials: Sequence[TrialResult]) -> str:
    """By length, and then by rate."""
    lines = [f"{'steps':>9} {'rate':>10} {'score':>11}"]
    for rate, steps, score in sorted(trials, key=lambda trial: (trial.steps, trial.rate)):
        shown = f"{score:#.5g}" if math.isfinite(score) else "ruined"
        lines.append(f"{steps:>9,} {rate:>10g} {shown:>11}")
    return "\n".join(lines)


def _range_to_show(scores: Sequence[float]) -> tuple[float, float]:
    """Tukey's far fences."""
    ordered = sorted(filter(math.isfinite, scores)) or [0.0]
    quarter = len(ordered) // 4
    lower = ordered[quarter]
    upper = ordered[-1 - quarter]
    return lower - 3 * (upper - lower), upper + 3 * (upper - lower)
