"""Does the guard leave a healthy run alone? Each is compared with the same run, unguarded.

In each of these runs the training loss rises by design.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from tables import Row
from torch import nn

import paceline as pace
from decisions import data, designs, methods, models, scores
from decisions.cache import cached
from decisions.data import Examples
from decisions.optimizers import ADAMW
from decisions.scores import Score
from decisions.tasks import TASKS, Task
from decisions.training import RateSetter, Result, Scheduled, train


def _digit_mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), models.mlp(196, 64, 10))


# It forgets a class wholly within a few dozen updates.
DIGIT_MLP = Task("digit MLP", data.digits, _digit_mlp, ADAMW, 1500, 32, 0.004)
TASKS_BY_NAME = {task.name: task for task in (*TASKS, DIGIT_MLP)}

NOTABLE_LOSS = 0.02  # The runs that lose over this share of their updates are counted.
SORTED_EPOCH = 100  # In updates.
TURN_LENGTHS = (30, 70, 100)
SINGLE_TURN_SHARES = (0.05, 0.1, 0.2)  # Of the run.
SINGLE_TURN_TASKS = (
    "code MLP",
    "code LSTM",
    "code transformer",
    "digit MLP",
    "digit convnet",
    "signal MLP",
    "signal convnet",
    "cut MLP",
)


class Kind(NamedTuple):
    design: Callable[[Task], designs.Design]
    tuning_tasks: Sequence[str]  # The guard's constants were chosen on these,
    kept_out_tasks: Sequence[str]  # and not on these.


KINDS = {
    "A second domain from 80%": Kind(
        partial(designs.second_domain, start=0.8),
        ["signal MLP", "code MLP"],
        ["digit convnet", "code LSTM"],
    ),
    "A second domain from 95%": Kind(
        partial(designs.second_domain, start=0.95),
        ["signal MLP", "code MLP"],
        ["digit convnet", "code LSTM"],
    ),
    "Growing noise": Kind(designs.growing_noise, ["signal MLP"], ["digit convnet", "cut MLP"]),
    "An annealed KL weight": Kind(designs.annealed_kl, ["digit autoencoder"], []),
    "A summed loss, growing batches": Kind(
        designs.summed_loss,
        ["code MLP", "digit autoencoder"],
        ["digit convnet", "photo regression"],
    ),
    "A summed loss, sorted batches": Kind(
        partial(designs.summed_loss, period=SORTED_EPOCH),
        ["code MLP", "digit autoencoder"],
        ["digit convnet", "photo regression"],
    ),
}

TURNS = {
    f"Two domains, in turns of {length}": Kind(
        partial(designs.domains_in_turns, turn=length), ["signal MLP", "code MLP"], ["code LSTM"]
    )
    for length in TURN_LENGTHS
} | {
    f"Pairs of classes, in turns of {length}": Kind(
        partial(designs.classes_in_turns, turn=length),
        ["signal MLP", "digit MLP", "signal GRU", "digit convnet"],
        [],
    )
    for length in TURN_LENGTHS
}

SINGLE_TURNS = {
    f"One turn of another source, for {share:.0%} of the run": Kind(
        partial(designs.one_turn, share=share),
        SINGLE_TURN_TASKS,
        [],
    )
    for share in SINGLE_TURN_SHARES
}


GROUPS: Mapping[str, Mapping[str, Kind]] = {
    "The loss rises by design": KINDS,
    "Sources take turns": TURNS,
    "Another source has one turn": SINGLE_TURNS,
}


def run(kind: str, base: Task, seed: int, *, is_guarded: bool) -> Result:
    """One run, under the cosine that was tuned for the unchanged task."""
    task, change = (KINDS | TURNS | SINGLE_TURNS)[kind].design(base)
    peak = methods.tuned_peak(base)
    rules = [pace.Rule(pace.Divergence(), pace.Rollback())] if is_guarded else []

    kept_updates = torch.zeros((), dtype=torch.long)

    def make_rate_setter(model: nn.Module) -> RateSetter:
        model.register_buffer("kept_updates", kept_updates)  # So it goes back with the weights.
        optimizer = task.optimizer.build(model.parameters(), lr=peak)
        plan = pace.Controller(methods.cosine_schedule(task, peak), *rules)
        return Scheduled(optimizer, plan, model=model, total=task.steps)

    def count_and_change(update: int, model: nn.Module, batch: Examples) -> Examples:
        kept_updates.add_(1)
        return change(update, model, batch)

    def train_and_count() -> Result:
        result = train(task, make_rate_setter, seed, count_and_change)
        return result._replace(lost_updates=task.steps - int(kept_updates))

    protection = f"guarded {methods.core_hash()}" if is_guarded else "unguarded"
    return cached(base, f"{kind} at {peak:g} {protection}", seed, train_and_count)


def _score(kind: str, task_name: str) -> Score:
    task = TASKS_BY_NAME[task_name]
    guarded = [run(kind, task, seed, is_guarded=True) for seed in methods.SEEDS]
    unguarded = [run(kind, task, seed, is_guarded=False) for seed in methods.SEEDS]
    return Score(task_name, guarded, unguarded)


def _settings(kinds: Mapping[str, Kind]) -> Iterator[tuple[str, str]]:
    """The name of each kind, with that of each of its tasks."""
    for kind_name, kind in kinds.items():
        for task_name in (*kind.tuning_tasks, *kind.kept_out_tasks):
            yield kind_name, task_name


def _lost_shares(score: Score) -> list[float]:
    steps = TASKS_BY_NAME[score.task_name].steps
    return [result.lost_updates / steps for result in score.runs]


def _are_stopped(score: Score) -> list[bool]:
    steps = TASKS_BY_NAME[score.task_name].steps
    return [len(result.losses) < steps for result in score.runs]


def summary_table() -> Iterator[Row]:
    lost_title = f"Lost over {NOTABLE_LOSS:.0%} of updates"
    yield "Healthy runs", *scores.SUMMARY_TITLES, lost_title, "Stopped"
    for title, kinds in GROUPS.items():
        all_scores = [_score(*setting) for setting in _settings(kinds)]
        have_lost = [share > NOTABLE_LOSS for score in all_scores for share in _lost_shares(score)]
        stopped = sum(sum(_are_stopped(score)) for score in all_scores)
        yield title, *scores.summary_cells(all_scores), scores.count_cell(have_lost), stopped


def by_task_table() -> Iterator[Row]:
    yield "Rise", "Task", "Kept out", "Above the unguarded run", "Seeds", "Updates lost"
    for kinds in GROUPS.values():
        for kind_name, task_name in _settings(kinds):
            score = _score(kind_name, task_name)
            kept_out = scores.kept_out_cell(task_name in kinds[kind_name].kept_out_tasks)
            lost = "; ".join(f"{share:.1%}" for share in _lost_shares(score))
            yield kind_name, task_name, kept_out, score.cell, score.seeds_cell, lost
