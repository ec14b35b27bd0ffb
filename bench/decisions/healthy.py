"""Does the guard leave a healthy run alone? From bench/, run `python -m decisions.healthy`.

In each of these runs the training loss rises by design.
"""

import argparse
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import mean, median
from typing import NamedTuple

import torch
from markdown_tables import heading, row
from torch import nn

import paceline as pace
from decisions import data, designs, gan, methods, models
from decisions.cache import cached
from decisions.data import Examples
from decisions.optimizers import ADAMW
from decisions.tasks import TASKS, Task
from decisions.training import RateSetter, Result, Scheduled, train


def _digit_mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), models.mlp(196, 64, 10))


# It forgets a class wholly within a few dozen updates.
DIGIT_MLP = Task("digit MLP", data.digits, _digit_mlp, ADAMW, 1500, 32, 0.004)
TASKS_BY_NAME = {task.name: task for task in (*TASKS, DIGIT_MLP)}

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


def rises_table(kinds: dict[str, Kind], seeds: range, *, with_kept_out: bool) -> Iterator[str]:
    yield heading(
        "Rise", "Task", "Above the unguarded run", "Its seeds' deviation", "Updates lost", "Stopped"
    )
    excesses = []
    all_lost = []
    for kind_name, kind in kinds.items():
        for name in [*kind.tuning_tasks, *(kind.kept_out_tasks if with_kept_out else [])]:
            task = TASKS_BY_NAME[name]
            guarded = [run(kind_name, task, seed, is_guarded=True) for seed in seeds]
            plain = torch.tensor([run(kind_name, task, s, is_guarded=False).test for s in seeds])
            excesses.append(mean(result.test for result in guarded) / plain.mean().item() - 1)
            lost = [result.lost_updates / task.steps for result in guarded]
            all_lost += lost
            yield row(
                kind_name,
                f"{name} (kept out)" if name in kind.kept_out_tasks else name,
                f"{excesses[-1]:+.1%}",
                f"{plain.std() / plain.mean():.1%}",
                "; ".join(f"{share:.1%}" for share in lost),
                str(sum(len(result.losses) < task.steps for result in guarded)),
            )
    excess_cell = f"{median(excesses):+.1%}; {max(excesses):+.1%}"
    lost_cell = f"{median(all_lost):.1%}; {max(all_lost):.1%}"
    yield row("Median; worst", "", excess_cell, "", lost_cell, "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m decisions.healthy", description=__doc__)
    parser.add_argument("--seeds", type=int, default=len(methods.SEEDS))
    parser.add_argument("--tuning", action="store_true", help="leave out the kept-out tasks")
    arguments = parser.parse_args()
    seeds = range(arguments.seeds)

    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    logging.getLogger("paceline").disabled = True
    rises = [partial(rises_table, kinds) for kinds in (KINDS, TURNS, SINGLE_TURNS)]
    for table in *rises, gan.table:
        for line in table(seeds, with_kept_out=not arguments.tuning):
            print(line, flush=True)
        print()


if __name__ == "__main__":
    main()
