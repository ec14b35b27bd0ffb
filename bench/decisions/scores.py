"""How far a method's runs end above a baseline's, and the cells that sum up several tasks."""

from collections.abc import Sequence
from statistics import mean, median, stdev
from typing import NamedTuple

from decisions import methods
from decisions.methods import Runs
from decisions.tasks import Task

DIVERGED_EXCESS = 10  # A loss that is above the baseline's by this many times that is "diverged".
SUMMARY_TITLES = ("Median", "Worst", "Worst task", "Its seeds")


class Score(NamedTuple):
    """The runs of one task under a method and under its baseline, with the same seeds."""

    task_name: str
    runs: Runs
    baseline: Runs

    @property
    def excess(self) -> float:
        """How far the mean test loss is above the baseline's, as a share of the latter."""
        return mean_loss(self.runs) / mean_loss(self.baseline) - 1

    @property
    def cell(self) -> str:
        return percentage(self.excess)

    @property
    def seeds_cell(self) -> str:
        """The lowest and the highest excess of a run over the baseline's run of the same seed."""
        pairs = zip(self.runs, self.baseline, strict=True)
        excesses = [run.test / baseline.test - 1 for run, baseline in pairs]
        return f"{percentage(min(excesses))} to {percentage(max(excesses))}"


def against_the_grid(task: Task, runs: Runs) -> Score:
    return Score(task.name, runs, methods.tuned_cosine(task))


def mean_loss(runs: Runs) -> float:
    return mean(run.test for run in runs)


def percentage(excess: float) -> str:
    if excess >= DIVERGED_EXCESS:
        return "diverged"
    return f"{excess:+.1%}" if round(excess, 3) else "0.0%"


def loss_cell(runs: Runs) -> str:
    """The mean and the standard deviation of the runs' test losses."""
    deviation = stdev(run.test for run in runs)
    return f"{mean_loss(runs):.4g} ± {deviation:.2g}"


def median_cell(scores: Sequence[Score]) -> str:
    return percentage(median(score.excess for score in scores))


def summary_cells(scores: Sequence[Score]) -> list[str]:
    """One cell for each of `SUMMARY_TITLES`."""
    worst = max(scores, key=lambda score: score.excess)
    return [median_cell(scores), worst.cell, worst.task_name, worst.seeds_cell]


def count_cell(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} of {len(flags)}"


def kept_out_cell(is_kept_out: bool) -> str:
    """Whether no constant of paceline's was chosen on the task."""
    return "yes" if is_kept_out else "no"
