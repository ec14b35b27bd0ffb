"""Does the guard leave a healthy run alone? From bench/, run `python -m decisions.healthy`.

In each of these runs the training loss rises by design.
"""

import argparse
import dataclasses
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import mean, median
from typing import NamedTuple

import torch
from markdown_tables import heading, row
from torch import Tensor, nn

import paceline as pace
from decisions import data, gan, methods, models
from decisions.cache import cached
from decisions.data import Examples
from decisions.tasks import TASKS, Task
from decisions.training import Fault, RateSetter, Result, Scheduled, train

TASKS_BY_NAME = {task.name: task for task in TASKS}

LAST_NOISE = 0.6  # As a share of the inputs' standard deviation.
SMALLEST_BATCH = 16
LARGEST_BATCH = 256
SORTED_EPOCH = 100  # In updates.
LAST_KL_WEIGHT = 1.0
CLASS_PAIRS = 5
TURNS = (30, 100)  # In updates.


class Design(NamedTuple):
    """A task whose held-out data is as the run's last batches are, and how its batches change."""

    task: Task
    change: Fault


def _with_held_out(task: Task, convert: Callable[[Examples], Examples]) -> Task:
    def load() -> data.Data:
        parts = task.data()
        return data.Data(parts.training, convert(parts.validation), convert(parts.test))

    return dataclasses.replace(task, data=load)


def _from_second_domain(examples: Examples) -> Examples:
    """Real inputs are mirrored. Text is written in another alphabet."""
    if examples.inputs.is_floating_point():
        return Examples(examples.inputs.flip(-1), examples.targets)
    return Examples(data.CHARACTERS - 1 - examples.inputs, data.CHARACTERS - 1 - examples.targets)


def _half_from_second_domain(examples: Examples) -> Examples:
    inputs = examples.inputs.clone()
    targets = examples.targets.clone()
    inputs[::2], targets[::2] = _from_second_domain(Examples(inputs[::2], targets[::2]))
    return Examples(inputs, targets)


def second_domain(task: Task, start: float) -> Design:
    def change(update: int, model: nn.Module, batch: Examples) -> Examples:
        return _half_from_second_domain(batch) if update >= start * task.steps else batch

    return Design(_with_held_out(task, _half_from_second_domain), change)


def domains_in_turns(task: Task, turn: int) -> Design:
    """Two domains take turns of `turn` updates. The held-out data has both."""

    def change(update: int, model: nn.Module, batch: Examples) -> Examples:
        return _from_second_domain(batch) if update // turn % 2 else batch

    return Design(_with_held_out(task, _half_from_second_domain), change)


def classes_in_turns(task: Task, turn: int) -> Design:
    """Each pair of classes has a turn of `turn` updates, as in data that was never shuffled."""

    def change(update: int, model: nn.Module, batch: Examples) -> Examples:
        pair = update // turn % CLASS_PAIRS
        rows = (batch.targets // 2 == pair).nonzero()[: task.batch, 0]
        return Examples(batch.inputs[rows], batch.targets[rows])

    return Design(dataclasses.replace(task, batch=LARGEST_BATCH), change)


def _noisy(examples: Examples, share: float, seed: int) -> Examples:
    noise = torch.randn(examples.inputs.shape, generator=torch.Generator().manual_seed(seed))
    return Examples(examples.inputs + share * examples.inputs.std() * noise, examples.targets)


def growing_noise(task: Task) -> Design:
    def change(update: int, model: nn.Module, batch: Examples) -> Examples:
        return _noisy(batch, LAST_NOISE * update / task.steps, update)

    return Design(_with_held_out(task, partial(_noisy, share=LAST_NOISE, seed=0)), change)


class _SummedTask(Task):
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return len(targets) * super().loss(outputs, targets)


def summed_loss(task: Task, period: int | None = None) -> Design:
    """The batch grows over each `period`, as it does if sorted by length, or over the run."""
    period = period or task.steps

    def change(update: int, model: nn.Module, batch: Examples) -> Examples:
        size = SMALLEST_BATCH + (LARGEST_BATCH - SMALLEST_BATCH) * (update % period) // (period - 1)
        return Examples(batch.inputs[:size], batch.targets[:size])

    return Design(_SummedTask(**vars(task) | {"batch": LARGEST_BATCH}), change)


class _VariationalTask(Task):
    def loss(self, outputs: models.Reconstruction, targets: Tensor) -> Tensor:
        return (outputs.pixels - targets).square().sum(1).mean() + outputs.weighted_kl


def annealed_kl(task: Task) -> Design:
    def change(update: int, model: nn.Module, batch: Examples) -> Examples:
        model.kl_weight = LAST_KL_WEIGHT * (update + 1) / task.steps
        return batch

    return Design(_VariationalTask(**vars(task) | {"model": models.VariationalAutoencoder}), change)


class Kind(NamedTuple):
    design: Callable[[Task], Design]
    tuning_tasks: Sequence[str]  # The guard's constants were chosen on these,
    kept_out_tasks: Sequence[str]  # and not on these.


KINDS = {
    "A second domain from 80%": Kind(
        partial(second_domain, start=0.8),
        ["signal MLP", "code MLP"],
        ["digit convnet", "code LSTM"],
    ),
    "A second domain from 95%": Kind(
        partial(second_domain, start=0.95),
        ["signal MLP", "code MLP"],
        ["digit convnet", "code LSTM"],
    ),
    "Growing noise": Kind(growing_noise, ["signal MLP"], ["digit convnet", "cut MLP"]),
    "An annealed KL weight": Kind(annealed_kl, ["digit autoencoder"], []),
    "A summed loss, growing batches": Kind(
        summed_loss, ["code MLP", "digit autoencoder"], ["digit convnet", "photo regression"]
    ),
    "A summed loss, sorted batches": Kind(
        partial(summed_loss, period=SORTED_EPOCH),
        ["code MLP", "digit autoencoder"],
        ["digit convnet", "photo regression"],
    ),
    **{
        f"Two domains, in turns of {turn}": Kind(
            partial(domains_in_turns, turn=turn), ["signal MLP", "code MLP"], ["code LSTM"]
        )
        for turn in TURNS
    },
    **{
        f"Pairs of classes, in turns of {turn}": Kind(
            partial(classes_in_turns, turn=turn), ["signal MLP"], ["signal GRU"]
        )
        for turn in TURNS
    },
}


def run(kind: str, base: Task, seed: int, *, is_guarded: bool) -> Result:
    """One run, under the cosine that was tuned for the unchanged task."""
    task, change = KINDS[kind].design(base)
    peak = methods.tuned_peak(base)
    rules = [pace.Rule(pace.Divergence(), pace.Rollback())] if is_guarded else []

    def make_rate_setter(model: nn.Module) -> RateSetter:
        optimizer = task.optimizer.build(model.parameters(), lr=peak)
        plan = pace.Controller(methods.cosine_schedule(task, peak), *rules)
        return Scheduled(optimizer, plan, model=model, total=task.steps)

    name = f"{kind} at {peak:g} {methods.core_hash() if is_guarded else 'unguarded'}"
    return cached(base, name, seed, partial(train, task, make_rate_setter, seed, change))


def rises_table(seeds: range, *, with_kept_out: bool) -> Iterator[str]:
    yield heading("Rise", "Task", "Above the unguarded run", "Its seeds' deviation", "Stopped")
    excesses = []
    for kind_name, kind in KINDS.items():
        for name in [*kind.tuning_tasks, *(kind.kept_out_tasks if with_kept_out else [])]:
            task = TASKS_BY_NAME[name]
            guarded = [run(kind_name, task, seed, is_guarded=True) for seed in seeds]
            plain = torch.tensor([run(kind_name, task, s, is_guarded=False).test for s in seeds])
            excesses.append(mean(result.test for result in guarded) / plain.mean().item() - 1)
            stopped = sum(len(result.losses) < task.steps for result in guarded)
            label = f"{name} (kept out)" if name in kind.kept_out_tasks else name
            deviation = f"{plain.std() / plain.mean():.1%}"
            yield row(kind_name, label, f"{excesses[-1]:+.1%}", deviation, str(stopped))
    yield row("Median; worst", "", f"{median(excesses):+.1%}; {max(excesses):+.1%}", "", "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m decisions.healthy", description=__doc__)
    parser.add_argument("--seeds", type=int, default=len(methods.SEEDS))
    parser.add_argument("--tuning", action="store_true", help="leave out the kept-out tasks")
    arguments = parser.parse_args()
    seeds = range(arguments.seeds)

    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    logging.getLogger("paceline").disabled = True
    for table in rises_table, gan.table:
        for line in table(seeds, with_kept_out=not arguments.tuning):
            print(line, flush=True)
        print()


if __name__ == "__main__":
    main()
