"""The tables on `auto`, as Markdown, and the cells that the tables on `tune` share with them.

A table is a generator of its lines, so that each line can be printed as soon as its runs are done.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import geometric_mean, mean, median, stdev

import torch
from markdown_tables import heading, row

from decisions import methods
from decisions.methods import Runs
from decisions.tasks import KEPT_OUT, TUNING, Task

RANGE_TEST_STEPS = 100

Method = Callable[[Task], Runs]

# The methods that are compared, by the titles of their columns.
METHODS: Mapping[str, Method] = {
    "`auto`": methods.auto,
    "`auto`, as on a GPU": methods.auto_as_on_a_gpu,
    "`auto`, 32 late": methods.auto_with_late_losses,
    "Default rate": methods.default_cosine,
    "Range test": methods.range_test_cosine,
    "`ReduceLROnPlateau`": methods.reduce_on_plateau,
    "Prodigy": methods.prodigy,
    "Schedule-Free": methods.schedule_free,
}


def prepare_for_searches() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "tune: ")  # The tables count these warnings.


def print_table(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)
    print()


def mean_loss(runs: Runs) -> float:
    return mean(run.test for run in runs)


def excess_loss(task: Task, runs: Runs) -> float:
    """How far the runs' mean test loss is above the tuned cosine's, as a share of the latter."""
    return mean_loss(runs) / mean_loss(methods.tuned_cosine(task)) - 1


def excess_cell(excess: float) -> str:
    return f"{excess:+.1%}" if math.isfinite(excess) else "diverged"


def loss_cell(runs: Runs) -> str:
    """The mean and the standard deviation of the runs' test losses."""
    deviation = stdev(run.test for run in runs)
    return f"{mean_loss(runs):.4g} ± {deviation:.2g}"


def task_cell(task: Task) -> str:
    return task.name if task in TUNING else f"{task.name} (kept out)"


def grid_cost(task: Task, best_rate: float) -> int:
    """The runs that a search by factors of 2 takes, from the default rate to `best_rate`.

    It tries the default rate and both its neighbours, and then one more rate for each move.
    """
    moves = round(abs(math.log2(best_rate / task.optimizer.default_rate)))
    return 3 + moves


def _cost_in_runs(task: Task, method: Method) -> float:
    """What a method costs, with its search for a rate included."""
    if method is methods.reduce_on_plateau:
        tuned_first_rate = method(task)[0].rates[0]
        return grid_cost(task, tuned_first_rate)
    if method is methods.range_test_cosine:
        return 1 + RANGE_TEST_STEPS / task.steps
    return 1


def _count_diverged(tasks: Sequence[Task], method: Method) -> int:
    """How many of a method's runs ended no better than they began."""
    count = 0
    for task in tasks:
        for run in method(task):
            has_improved = run.test < run.losses[0]
            if not has_improved:
                count += 1
    return count


def peaks_table(tasks: Sequence[Task]) -> Iterator[str]:
    """For each task, the peak and the loss of the tuned cosine and of `auto`."""
    yield heading(
        "Task", "Optimizer", "Steps", "Tuned peak", "Its loss", "Peak of `auto`", "Its loss"
    )
    for task in tasks:
        auto_runs = methods.auto(task)
        last_step_at_peak = task.steps * 3 // 5  # `auto` begins its decay at 60% of the run.
        auto_peak = geometric_mean(run.rates[last_step_at_peak] for run in auto_runs)
        yield row(
            task_cell(task),
            task.optimizer.name,
            f"{task.steps:,}",
            f"{methods.tuned_peak(task):g}",
            loss_cell(methods.tuned_cosine(task)),
            f"{auto_peak:.2g}",
            loss_cell(auto_runs),
        )


def comparison_table(tasks: Sequence[Task]) -> Iterator[str]:
    """How far each method's test loss is above the tuned cosine's."""
    yield heading("Task", *METHODS)
    excesses = {}  # For each task, a list with the excess loss of each method.
    for task in tasks:
        excesses[task] = [excess_loss(task, method(task)) for method in METHODS.values()]
        yield row(task_cell(task), *map(excess_cell, excesses[task]))

    groups = {
        "tuning tasks": [task for task in tasks if task not in KEPT_OUT],
        "kept-out tasks": [task for task in tasks if task in KEPT_OUT],
        "all": tasks,
    }
    for statistic_name, statistic in [("Median", median), ("Worst", max)]:
        for group_name, group in groups.items():
            if group:
                cells = summary_cells([excesses[task] for task in group], statistic)
                yield row(f"**{statistic_name}, {group_name}**", *cells)

    diverged_counts = [_count_diverged(tasks, method) for method in METHODS.values()]
    yield row("**Runs that diverged**", *diverged_counts)

    cost_cells = []
    for method in METHODS.values():
        cost = mean(_cost_in_runs(task, method) for task in tasks)
        cost_cells.append(f"{cost:.1f}")
    yield row("**Mean cost in runs**", *cost_cells)


def summary_cells(
    excess_rows: Sequence[Sequence[float]], statistic: Callable[[Sequence[float]], float]
) -> list[str]:
    """A statistic, such as the median, of each column of these rows of excess losses."""
    columns = zip(*excess_rows, strict=True)
    return [excess_cell(statistic(column)) for column in columns]


def no_length_table(tasks: Sequence[Task]) -> Iterator[str]:
    """`auto()` beside a cosine that was tuned for the number of steps that `auto()` took."""
    yield heading("Task", "Steps taken", "`auto()`", "Tuned cosine", "Difference")
    for task in tasks:
        auto_runs, cosine_runs = methods.auto_with_no_length(task)
        steps_taken = ", ".join(f"{len(run.losses):,}" for run in auto_runs)
        auto_loss = mean_loss(auto_runs)
        cosine_loss = mean_loss(cosine_runs)
        yield row(
            task_cell(task),
            steps_taken,
            f"{auto_loss:.4g}",
            f"{cosine_loss:.4g}",
            excess_cell(auto_loss / cosine_loss - 1),
        )
