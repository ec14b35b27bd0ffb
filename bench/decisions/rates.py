"""The tables that compare the ways of choosing a learning rate."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import mean
from typing import NamedTuple

from tables import Row

from decisions import methods, scores, tuning
from decisions.methods import Runs
from decisions.scores import Score
from decisions.tasks import ALL_TASKS, TASKS, TUNING, Task
from decisions.tuning import Tuned

RANGE_TEST_STEPS = 100
NO_LENGTH_TASKS = ("signal MLP", "code MLP", "cut MLP")
# The peers' runs on these would take longer than on all the other tasks together.
TOO_SLOW_FOR_PEERS = ("MiniLM classifier", "distilgpt2 LoRA", "ResNet-18")
PEER_TASKS = [task for task in ALL_TASKS if task.name not in TOO_SLOW_FOR_PEERS]

Method = Callable[[Task, int], Tuned]  # It takes a task and a seed.


def grid_cost(task: Task, best_rate: float) -> int:
    """The runs that a search by factors of 2 takes, from the default rate to `best_rate`.

    It tries the default rate and both its neighbours, and then one more rate for each move.
    """
    moves = round(abs(math.log2(best_rate / task.optimizer.default_rate)))
    return 3 + moves


def _in_one_run(method: Callable[[Task], Runs], task: Task, seed: int) -> Tuned:
    return Tuned(method(task)[seed], cost=1)


def _range_test(task: Task, seed: int) -> Tuned:
    return Tuned(methods.range_test_cosine(task)[seed], cost=1 + RANGE_TEST_STEPS / task.steps)


def _reduce_on_plateau(task: Task, seed: int) -> Tuned:
    result = methods.reduce_on_plateau(task)[seed]
    return Tuned(result, cost=grid_cost(task, best_rate=result.rates[0]))


# These are compared with the tuned cosine, on every task.
METHODS: Mapping[str, Method] = {
    "`tune`": tuning.tune,
    "`auto`": partial(_in_one_run, methods.auto),
    "The default rate": partial(_in_one_run, methods.default_cosine),
}


class Peer(NamedTuple):
    method: Method
    beside: str  # The key in `METHODS` of the method that it is compared with.


PEERS: Mapping[str, Peer] = {
    "`tune`, `budget=0.3`": Peer(partial(tuning.tune, budget=0.3), "`tune`"),
    "Optuna": Peer(tuning.optuna, "`tune`"),
    "`ReduceLROnPlateau`": Peer(_reduce_on_plateau, "`tune`"),
    "`auto`, with late losses": Peer(partial(_in_one_run, methods.auto_with_late_losses), "`auto`"),
    "Lightning's range test": Peer(_range_test, "`auto`"),
    "Prodigy": Peer(partial(_in_one_run, methods.prodigy), "`auto`"),
    "Schedule-Free": Peer(partial(_in_one_run, methods.schedule_free), "`auto`"),
}


def _runs(method: Method, task: Task) -> list[Tuned]:
    return [method(task, seed) for seed in methods.SEEDS]


def _results(method: Method, task: Task) -> Runs:
    return [run.result for run in _runs(method, task)]


def _score(method: Method, task: Task) -> Score:
    return scores.against_the_grid(task, _results(method, task))


def _peers_score(peer: Peer, task: Task) -> Score:
    return Score(task.name, _results(peer.method, task), _results(METHODS[peer.beside], task))


def _cost_cell(method: Method, tasks: Sequence[Task]) -> str:
    return f"{mean(run.cost for task in tasks for run in _runs(method, task)):.1f}"


def tasks_table() -> Iterator[Row]:
    """Each task, with the baseline that every other table compares with."""
    yield "Task", "Kept out", "Optimizer", "Steps", "Batch", "Tuned peak", "Its loss", "Grid's runs"
    for task in ALL_TASKS:
        peak = methods.tuned_peak(task)
        yield (
            task.name,
            scores.kept_out_cell(task not in TUNING),
            task.optimizer.name,
            task.steps,
            task.batch,
            f"{peak:g}",
            scores.loss_cell(methods.tuned_cosine(task)),
            grid_cost(task, peak),
        )


def summary_table() -> Iterator[Row]:
    """For each method, its cost in whole runs, and how far it ends above the tuned cosine."""
    yield "Method", "Runs", *scores.SUMMARY_TITLES, "Median, kept out"
    grid_runs = mean(grid_cost(task, methods.tuned_peak(task)) for task in ALL_TASKS)
    yield "The grid (the baseline)", f"{grid_runs:.1f}", "", "", "", "", ""
    for title, method in METHODS.items():
        cost = _cost_cell(method, ALL_TASKS)
        all_scores = [_score(method, task) for task in ALL_TASKS]
        kept_out = [_score(method, task) for task in ALL_TASKS if task not in TUNING]
        yield title, cost, *scores.summary_cells(all_scores), scores.median_cell(kept_out)


def by_task_table() -> Iterator[Row]:
    yield "Method", "Task", "Above the grid", "Seeds", "Runs", "`tune` warned"
    for title, method in METHODS.items():
        for task in ALL_TASKS:
            score = _score(method, task)
            cost = _cost_cell(method, [task])
            warned = sum(run.has_doubts for run in _runs(method, task))
            yield title, task.name, score.cell, score.seeds_cell, cost, warned


def peers_table() -> Iterator[Row]:
    """For each peer, its cost in whole runs, and how far it ends above `tune` or `auto`."""
    yield "Method", "Runs", "Beside", *scores.SUMMARY_TITLES
    for title, peer in PEERS.items():
        all_scores = [_peers_score(peer, task) for task in PEER_TASKS]
        cost = _cost_cell(peer.method, PEER_TASKS)
        yield title, cost, peer.beside, *scores.summary_cells(all_scores)


def peers_by_task_table() -> Iterator[Row]:
    yield "Method", "Beside", "Task", "Above it", "Seeds"
    for title, peer in PEERS.items():
        for task in PEER_TASKS:
            score = _peers_score(peer, task)
            yield title, peer.beside, task.name, score.cell, score.seeds_cell


def no_length_table() -> Iterator[Row]:
    """`auto()` beside a cosine that was tuned for the mean number of steps that `auto()` took."""
    yield "Task", "Steps taken", "Above the grid", "Seeds"
    for task in TASKS:
        if task.name in NO_LENGTH_TASKS:
            score = Score(task.name, *methods.auto_with_no_length(task))
            steps_taken = "; ".join(f"{len(run.losses):,}" for run in score.runs)
            yield task.name, steps_taken, score.cell, score.seeds_cell
