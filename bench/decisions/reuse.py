"""The tables of `rate_for`: a rate that was tuned for one run, carried over to another."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tables import Row

from decisions import methods, scores
from decisions.scores import Score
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


def score_after(task: Task, change: Change) -> Score:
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
    return scores.against_the_grid(changed_task, results)


def _scores_after(change: Change) -> list[Score]:
    return [score_after(task, change) for task in TASKS if task.name not in TOO_SLOW]


def summary_table() -> Iterator[Row]:
    yield "The other run", *scores.SUMMARY_TITLES
    for title, change in CHANGES.items():
        yield title, *scores.summary_cells(_scores_after(change))


def by_task_table() -> Iterator[Row]:
    yield "The other run", "Task", "Above its grid", "Seeds"
    for title, change in CHANGES.items():
        for score in _scores_after(change):
            yield title, score.task_name, score.cell, score.seeds_cell
