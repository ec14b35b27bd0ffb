import gc
import sys
import time

import lightning.pytorch as pl
import lightning_support
import numpy as np
import pytest
import torch
import transformers_support
from decisions.tasks import TASKS
from measuring import allocated_bytes, curve, duration
from pytest import approx
from torch.optim.lr_scheduler import (
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    ReduceLROnPlateau,
)
from torch_support import Operations
from transformers import TrainerCallback

import paceline as pace
import paceline.lightning
import paceline.transformers
from paceline.torch import Scheduler

PLAN = "Controller(cosine(0.1, 0, 10**6), Rule(Trend(501), Cut(0.5)))"
STEPS = 3200


def sgd(groups):
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)]} for _ in range(groups)], 0.1)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(("groups", "label"), [(1, "1 group"), (100, "100 groups")])
def test_a_step_with_no_loss_beside_torchs(race, groups, label):
    ours = Scheduler(sgd(groups), pace.sgdr(0.1, 0, 50))
    theirs = CosineAnnealingWarmRestarts(sgd(groups), 50, 2)
    runs, names = 10_000 // groups, {"ours": ours, "theirs": theirs}
    steps = ("ours.step()", runs, 1), ("theirs.step()", runs, 1)
    race(f"torch step(), no rule, {label}", "CosineAnnealingWarmRestarts", *steps, names, faster=5)
    assert ours.optimizer.param_groups[-1]["lr"] == approx(theirs.get_last_lr()[-1])


@pytest.fixture(params=[False, True], ids=["Trend", "guarded"])
def is_guarded(request):
    return request.param


def watching(is_guarded, folder, **options):
    """The scheduler, and the words that its rows end with."""
    if not is_guarded:
        return Scheduler(sgd(1), PLAN, **options), ""
    options |= {"rules": "Rule(Divergence(), Rollback())", "model": torch.nn.Module()}
    options |= {"deadline": pace.Deadline(3600), "control_file": folder / "control.txt"}
    return Scheduler(sgd(1), PLAN, **options), ", with Rollback, a deadline and a control file"


@pytest.mark.parametrize(
    ("shapes", "label"),
    [([(64, 64), (64,)] * 3, "6 small tensors"), ([(512, 512), (512,)] * 40, "10M weights")],
)
def test_the_check_of_the_gradients_beside_clipping(race, shapes, label):
    """The optimizer does nothing, so the rest is the cost of the check and its hooks."""

    class Idle(torch.optim.Optimizer):
        def step(self, closure=None):
            pass

    weights = [torch.nn.Parameter(torch.zeros(shape)) for shape in shapes]
    for weight in weights:
        weight.grad = torch.full_like(weight, 1e-6)
    checked, clipped = Idle(weights, {"lr": 0.1}), Idle(weights, {"lr": 0.1})
    scheduler = Scheduler(checked, skip_non_finite=True)
    names = {"checked": checked, "clipped": clipped, "weights": weights}
    names |= {"clip": torch.nn.utils.clip_grad_norm_}
    runs = 200 if len(shapes) < 10 else 5
    ours = "checked.step()", runs, 1
    theirs = "clip(weights, 1.0); clipped.step()", runs, 1
    race(f"The check of the gradients, {label}", "clip_grad_norm_", ours, theirs, names, at_most=1)
    weights[0].grad.fill_(float("nan"))
    checked.step()
    scheduler.step()
    assert scheduler.skipped == 1


def falling_losses():
    """Each round's losses, as a backward pass leaves them. The fall keeps a Trend quiet."""
    weight = torch.zeros((), requires_grad=True)
    losses = [weight + value for value in curve("falling", 32 * STEPS)]
    return [losses[start : start + STEPS] for start in range(0, len(losses), STEPS)]


def test_a_step_with_a_loss_beside_torchs_two_schedulers(race, is_guarded, tmp_path):
    optimizer, rounds = sgd(1), falling_losses()
    scheduler, guards = watching(is_guarded, tmp_path)
    cosine, plateau = (
        CosineAnnealingLR(optimizer, 10**6),
        ReduceLROnPlateau(optimizer, patience=10**6),
    )
    names = {
        "ours": scheduler,
        "cosine": cosine,
        "plateau": plateau,
        "a": iter(rounds),
        "b": iter(rounds),
    }
    ours = "for loss in next(a): ours.step(loss)", 1, STEPS
    theirs = "for loss in next(b): cosine.step(); plateau.step(loss.item())", 1, STEPS
    race(
        f"torch step(loss), read at once{guards}",
        "a cosine and ReduceLROnPlateau",
        ours,
        theirs,
        names,
        faster=3 if is_guarded else 3.5,
    )
    assert names["ours"].get_last_lr() == approx(cosine.get_last_lr())


def test_a_deferred_step_beside_a_bare_copy(race, note, is_guarded, tmp_path):
    (scheduler, guards), rounds = watching(is_guarded, tmp_path, sync_every=32), falling_losses()
    names = {"ours": scheduler, "slot": torch.zeros(()), "a": iter(rounds), "b": iter(rounds)}
    ours = "for loss in next(a): ours.step(loss)", 1, STEPS
    theirs = "for loss in next(b): slot.copy_(loss.detach())", 1, STEPS
    race(
        f"torch step(loss), sync_every=32{guards}",
        "slot.copy_(loss.detach())",
        ours,
        theirs,
        names,
        at_most=1.8 if is_guarded else 1.6,
    )
    assert len(scheduler.controller.rules[0].detector) == 501
    with Operations() as seen:
        for loss in rounds[-1]:
            scheduler.step(loss)
    each = len(seen.names) / STEPS
    note(
        f"Tensor operations per deferred step{guards}",
        "one copy",
        f"{each:.2f}",
        "1",
        each,
        at_most=1.25,
    )


def hooks_of_a_real_run(train):
    """What `train` was in the middle of, at its third update."""

    class Caught(Exception):
        pass

    def stop(*arguments):
        caught.append(arguments)
        if len(caught) == 3:
            raise Caught

    caught = []
    with pytest.raises(Caught):
        train(stop)
    return caught[-1]


@pytest.mark.parametrize(("sync_every", "label"), [(1, "read at once"), (32, "sync_every=32")])
def test_the_lightning_callback_beside_the_trainers_own_scheduler(
    race, tmp_path, sync_every, label
):
    class Own(lightning_support.Probe):
        def configure_optimizers(self):
            scheduler = CosineAnnealingLR(optimizer := sgd(1), 10**6)
            optimizer.param_groups[0]["params"] = [self.weight]
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def trainer_of(callback, model):
        def train(stop):
            others = [pl.callbacks.LambdaCallback(on_train_batch_end=stop)]
            lightning_support.fit(callback, [200] * 9, tmp_path, model=model, others=others)

        return hooks_of_a_real_run(train)[0]

    callback = paceline.lightning.Scheduler(PLAN, sync_every=sync_every)
    trainer, other = trainer_of(callback, lightning_support.Probe()), trainer_of(None, Own())
    done = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
    rounds = [[{"loss": loss.detach()} for loss in each] for each in falling_losses()]
    names = {
        "ours": callback,
        "trainer": trainer,
        "done": done,
        "a": iter(rounds),
        "b": iter(rounds),
    }
    names["loop"] = other.fit_loop.epoch_loop
    ours = """for out in next(a):
        ours.on_train_batch_start(trainer, None, None, 0)
        done.completed += 1
        ours.on_train_batch_end(trainer, None, out, None, 0)"""
    theirs = 'for _ in next(b): loop.update_lr_schedulers("step", False)'
    work = f"The Lightning callback, {label}"
    race(work, "the trainer's scheduler", (ours, 1, STEPS), (theirs, 1, STEPS), names, at_most=1)
    assert callback.controller.rate == approx(other.optimizers[0].param_groups[0]["lr"], 1e-3)


@pytest.mark.parametrize(("sync_every", "label"), [(1, "read at once"), (32, "sync_every=32")])
def test_the_transformers_callback_beside_the_trainers_own_scheduler(
    race, tmp_path, sync_every, label
):
    def trainer_of(callback):
        def train(stop):
            watcher = type(
                "Watcher", (TrainerCallback,), {"on_step_end": lambda *_, **__: stop(trainer)}
            )
            options = {"max_steps": 10**6, "lr_scheduler_type": "cosine", "learning_rate": 0.1}
            _, trainer = transformers_support.build(callback, [1], tmp_path, [watcher()], **options)
            trainer.training_step = lambda loss, *_: (
                loss if torch.is_tensor(loss) else torch.tensor(200.0)
            )
            trainer.train()

        return hooks_of_a_real_run(train)[0]

    callback = paceline.transformers.Scheduler(PLAN, sync_every=sync_every)
    trainer, other = trainer_of(callback), trainer_of(None)
    rounds = [[loss.detach() for loss in each] for each in falling_losses()]
    last = trainer.callback_handler.callbacks[-1]  # The callback's own, behind all the others.
    names = {
        "ours": callback,
        "last": last,
        "t": trainer,
        "other": other,
        "a": iter(rounds),
        "b": iter(rounds),
    }
    ours = """for loss in next(a):
        ours.on_step_begin(t.args, t.state, t.control)
        t.training_step(loss); t.lr_scheduler.get_last_lr(); t.lr_scheduler.step()
        t.state.global_step += 1
        ours.on_step_end(t.args, t.state, t.control)
        last.on_step_end(t.args, t.state, t.control)"""
    theirs = """for loss in next(b):
        other.training_step(loss); other.lr_scheduler.get_last_lr(); other.lr_scheduler.step()
        other.state.global_step += 1"""
    work = f"The transformers callback, {label}"
    race(work, "the trainer's scheduler", (ours, 1, STEPS), (theirs, 1, STEPS), names, at_most=1)
    assert callback.controller.rate == approx(other.lr_scheduler.get_last_lr()[0], 1e-3)


def test_snapshots_beside_a_transformers_steps(note):
    """At their closest by default, one in 64 updates."""
    task = next(each for each in TASKS if each.name == "code transformer")
    model = task.model()
    optimizer, text = torch.optim.AdamW(model.parameters()), torch.ones(task.batch, 32).long()
    scheduler = Scheduler(
        optimizer, "Controller(1e-3, Rule(Divergence(), Rollback()))", model=model
    )
    times = []
    for _ in range(10 * 64):
        start = time.perf_counter()
        optimizer.zero_grad()
        (loss := task.loss(model(text), text)).backward()
        optimizer.step()
        middle = time.perf_counter()
        scheduler.step(loss)
        times.append((middle - start, time.perf_counter() - middle))
    training, guarding = np.mean(times[64:], axis=0)
    cells = duration(guarding), duration(training), guarding / training
    note("step(loss) with Rollback's snapshots", "a small transformer's step", *cells, at_most=0.02)


def test_memory_is_flat_over_a_million_steps(note):
    plan = pace.Controller(0.1, pace.Rule(pace.Trend(10)))
    scheduler, losses = Scheduler(sgd(1), plan, sync_every=32), list(torch.ones(1000))

    def held_after(steps):
        while plan.step < steps:
            for loss in losses:
                scheduler.step(loss)
        gc.collect()
        return allocated_bytes() + 64 * sys.getallocatedblocks()

    before = held_after(200_000)  # By now the list of events is full.
    growth = held_after(1_200_000) - before
    assert growth < 100_000
    cells = f"{growth:+,} B", f"{before / 1e6:.0f} MB", (before + growth) / before
    note("Memory after 10^6 torch steps", "the process before", *cells, at_most=1.001)
