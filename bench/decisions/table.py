"""The results, as Markdown."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import geometric_mean, mean, median, stdev

from decisions import methods
from decisions.methods import Runs
from decisions.tasks import KEPT_OUT, TUNING, Task

RANGE_TEST_STEPS = 100

COLUMNS: Mapping[str, Callable[[Task], Runs]] = {
    "`auto`": methods.auto,
    "`auto`, as on a GPU": methods.auto_as_on_a_gpu,
    "`auto`, 32 late": methods.auto_with_late_losses,
    "Default rate": methods.default_cosine,
    "Range test": methods.range_test_cosine,
    "`ReduceLROnPlateau`": methods.reduce_on_plateau,
    "Prodigy": methods.prodigy,
    "Schedule-Free": methods.schedule_free,
}


def mean_loss(runs: Runs) -> float:
    return mean(run.test for run in runs)


def _diverged(runs: Runs) -> int:
    """How many ended no better than they began."""
    return sum(not run.test < run.losses[0] for run in runs)


def percent(excess: float) -> str:
    return f"{excess:+.1%}" if math.isfinite(excess) else "diverged"


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def heading(*cells: str) -> Iterator[str]:
    yield row(*cells)
    yield "|---" * len(cells) + "|"


def name(task: Task) -> str:
    return task.name + ("" if task in TUNING else " (kept out)")


def grid_cost(task: Task, best: float) -> int:
    """The runs of a walk by factors of 2, from the default rate to one rate past `best`."""
    return 3 + round(abs(math.log2(best / task.optimizer.default_rate)))


def _cost(task: Task, method: Callable[[Task], Runs]) -> float:
    """In runs, with the search for a rate."""
    if method is methods.reduce_on_plateau:
        return grid_cost(task, method(task)[0].rates[0])
    return 1 + (method is methods.range_test_cosine) * RANGE_TEST_STEPS / task.steps


def peaks(tasks: Sequence[Task]) -> Iterator[str]:
    """Each task, its tuned cosine, and what `auto` made of it."""
    yield from heading(
        "Task", "Optimizer", "Steps", "Tuned peak", "Its loss", "Peak of `auto`", "Its loss"
    )
    for task in tasks:
        tuned, found = methods.tuned_cosine(task), methods.auto(task)
        peak = geometric_mean(run.rates[task.steps * 3 // 5] for run in found)  # Still held.
        losses = [
            f"{mean_loss(r):.4g} ± {stdev(run.test for run in r):.2g}" for r in (tuned, found)
        ]
        setting = name(task), task.optimizer.name, f"{task.steps:,}"
        yield row(*setting, f"{methods.tuned_peak(task):g}", losses[0], f"{peak:.2g}", losses[1])


def comparison(tasks: Sequence[Task]) -> Iterator[str]:
    """How far each method's test loss is above the tuned cosine's."""
    yield from heading("Task", *COLUMNS)
    runs, excess = {}, {}
    for task in tasks:
        runs[task] = [method(task) for method in COLUMNS.values()]
        excess[task] = [
            mean_loss(each) / mean_loss(methods.tuned_cosine(task)) - 1 for each in runs[task]
        ]
        yield row(name(task), *map(percent, excess[task]))
    groups = {
        "tuning tasks": [task for task in tasks if task not in KEPT_OUT],
        "kept-out tasks": [task for task in tasks if task in KEPT_OUT],
        "all": tasks,
    }
    for label, summarise in ("Median", median), ("Worst", max):
        for which, group in groups.items():
            if group:
                columns = zip(*(excess[task] for task in group), strict=True)
                yield row(f"**{label}, {which}**", *(percent(summarise(c)) for c in columns))
    columns = zip(*runs.values(), strict=True)
    yield row("**Runs that diverged**", *(sum(map(_diverged, column)) for column in columns))
    costs = (mean(_cost(task, method) for task in tasks) for method in COLUMNS.values())
    yield row("**Mean cost in runs**", *(f"{cost:.1f}" for cost in costs))


def no_length(tasks: Sequence[Task]) -> Iterator[str]:
    yield from heading("Task", "Steps taken", "`auto()`", "Tuned cosine", "Difference")
    for task in tasks:
        runs, tuned = methods.auto_with_no_length(task)
        steps = ", ".join(f"{len(run.losses):,}" for run in runs)
        found, best = mean_loss(runs), mean_loss(tuned)
        yield row(name(task), steps, f"{found:.4g}", f"{best:.4g}", percent(found / best - 1))
