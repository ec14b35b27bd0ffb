"""Print the table of `rate_for`. From bench/, run `python -m decisions.reuse`."""

import dataclasses
from collections.abc import Iterator, Mapping
from statistics import median
from typing import NamedTuple

from markdown_tables import heading, row

from decisions import methods, table
from decisions.tasks import TASKS, Task
from decisions.tuning import search, whole_run

# A grid for four times their length would take longer than those of the other ten together.
TOO_SLOW = ("BERT fine-tuning", "price regression")


class Change(NamedTuple):
    """The factors on a task's steps and on its batch size."""

    steps: float = 1
    batch: float = 1


CHANGES: Mapping[str, Change] = {
    "4 times the steps": Change(steps=4),
    "4 times the batch": Change(batch=4),
    "A quarter of the steps": Change(steps=0.25),
    "A quarter of the batch": Change(batch=0.25),
}


def excess_after(task: Task, change: Change) -> float:
    """Tune on the task, run the changed one at the scaled rate, and compare with its own grid."""
    changed_task = dataclasses.replace(
        task,
        steps=round(change.steps * task.steps),
        batch=round(change.batch * task.batch),
        peak_guess=methods.tuned_peak(task),
    )
    results = []
    for seed in methods.SEEDS:
        tuning = search(task, seed).scaled(changed_task.steps, change.batch)
        results.append(whole_run(changed_task, tuning, seed).result)
    return table.excess_loss(changed_task, results)


def reuse_table() -> Iterator[str]:
    yield heading("Task", *CHANGES)
    all_excesses = []
    for task in TASKS:
        if task.name in TOO_SLOW:
            continue
        excesses = [excess_after(task, change) for change in CHANGES.values()]
        all_excesses.append(excesses)
        yield row(task.name, *map(table.excess_cell, excesses))
    yield row("**Median**", *table.summary_cells(all_excesses, median))
    yield row("**Worst**", *table.summary_cells(all_excesses, max))


if __name__ == "__main__":
    table.prepare_for_searches()
    table.print_table(reuse_table())
