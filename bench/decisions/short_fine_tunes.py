"""Print the table of short fine-tunes. From bench/, run `python -m decisions.short_fine_tunes`."""

import re
from collections.abc import Iterator

from markdown_tables import heading, row

import paceline as pace
from decisions import methods, table
from decisions.tasks import SHORT_FINE_TUNINGS, Task
from decisions.tuning import search, tune


def _budget_named_by(tuning: pace.Tuning) -> float | None:
    match = re.search(r"a `budget` of ([\d.]+)", " ".join(tuning.doubts))
    return None if match is None else float(match[1])


def _cells(task: Task, budget: float) -> list[str]:
    """The excess loss, the longest trial of any seed, and how many searches warned."""
    runs = [tune(task, seed, budget) for seed in methods.SEEDS]
    trials = [trial for seed in methods.SEEDS for trial in search(task, seed, budget).trials]
    return [
        table.excess_cell(table.excess_loss(task, [run.result for run in runs])),
        str(max(trial.steps for trial in trials)),
        f"{sum(run.has_doubts for run in runs)} of {len(runs)}",
    ]


def short_fine_tunes_table() -> Iterator[str]:
    """Each task with a budget of 1, and again with the budget that a doubt names, if any does."""
    yield heading("Task", "Steps", "Budget", "Above the grid", "Longest trial", "Warned")
    for task in SHORT_FINE_TUNINGS:
        named = [_budget_named_by(search(task, seed, 1)) for seed in methods.SEEDS]
        for budget in sorted({1, *filter(None, named)}):
            yield row(task.name, task.steps, f"{budget:g}", *_cells(task, budget))


if __name__ == "__main__":
    table.prepare_for_searches()
    table.print_table(short_fine_tunes_table())
