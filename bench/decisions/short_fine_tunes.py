"""Whether the budget that `tune` asks for in its warning helps a short fine-tune."""

import re
from collections.abc import Iterator

from tables import Row

import paceline as pace
from decisions import methods, scores
from decisions.tasks import FINE_TUNINGS, Task
from decisions.tuning import search, tune


def _budget_named_by(tuning: pace.Tuning) -> float | None:
    match = re.search(r"a `budget` of ([\d.]+)", " ".join(tuning.doubts))
    return None if match is None else float(match[1])


def _cells(task: Task, budget: float) -> list[object]:
    runs = [tune(task, seed, budget) for seed in methods.SEEDS]
    score = scores.against_the_grid(task, [run.result for run in runs])
    trials = [trial for seed in methods.SEEDS for trial in search(task, seed, budget).trials]
    longest_trial = max(trial.steps for trial in trials)
    warned = scores.count_cell([run.has_doubts for run in runs])
    return [score.cell, score.seeds_cell, longest_trial, warned]


def short_fine_tunes_table() -> Iterator[Row]:
    """Each task with a budget of 1, and again with the budget that a doubt names, if any does."""
    yield "Task", "Budget", "Above the grid", "Seeds", "Longest trial", "Warned"
    for task in FINE_TUNINGS:
        named = [_budget_named_by(search(task, seed, 1)) for seed in methods.SEEDS]
        for budget in sorted({1, *filter(None, named)}):
            yield task.name, f"{budget:g}", *_cells(task, budget)
