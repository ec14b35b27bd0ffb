import itertools
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from pytest import approx
from support import run_python
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch_support import HALVING, cutting, sgd, through_disk, train, used_rates, weight

import paceline as pace
from paceline.torch import Scheduler

ORDERS = [
    order
    for order in itertools.permutations(["build", "load optimizer", "load scheduler"])
    if order.index("build") < order.index("load scheduler")
]


def resume(order, optimizer, saved, plan, **options):
    for move in order:
        if move == "build":
            scheduler = Scheduler(optimizer, plan, **options)
        elif move == "load optimizer":
            optimizer.load_state_dict(saved[0])
        else:
            scheduler.load_state_dict(saved[1])
    return scheduler


def checkpoint(optimizer, scheduler):
    return through_disk([optimizer.state_dict(), scheduler.state_dict()])


@pytest.mark.parametrize("sync_every", [1, 4])
@pytest.mark.parametrize("order", ORDERS)
def test_resume_gives_the_same_rates_in_any_load_order_at_any_step(order, sync_every):
    losses = torch.randn(60, generator=torch.Generator().manual_seed(1))
    losses[13] = torch.nan
    schedule = pace.warmup(pace.sgdr(np.float64(0.1), 0.01, 20), 5)
    optimizer = sgd(0.5, 1.0)
    unbroken = Scheduler(optimizer, cutting(schedule), sync_every=sync_every)
    checkpoints, rates = [], []
    for loss in losses:
        checkpoints.append(checkpoint(optimizer, unbroken))
        rates += train(optimizer, unbroken, [loss])
    assert unbroken.controller.scale < 0.3
    for stop, saved in enumerate(checkpoints):
        optimizer = sgd(0.5, 1.0)
        scheduler = resume(order, optimizer, saved, cutting(schedule), sync_every=sync_every)
        assert train(optimizer, scheduler, losses[stop:]) == rates[stop:]
        assert repr(scheduler.state_dict()) == repr(unbroken.state_dict())


@pytest.mark.parametrize("order", ORDERS)
def test_the_rates_that_torch_gets_wrong_on_resuming(order):
    schedule = pace.warmup(pace.cosine(0.1, 0, 90), 10, 0.001)
    optimizer = sgd()
    scheduler = Scheduler(optimizer, schedule)
    train(optimizer, scheduler, [None] * 50)
    resume(order, fresh := sgd(), checkpoint(optimizer, scheduler), schedule)
    assert used_rates(fresh) == [approx(0.0586824, abs=5e-8)]

    scheduler = Scheduler(optimizer, pace.cosine(0.1, 0, 100))
    train(optimizer, scheduler, [None] * 100)
    with pytest.warns(UserWarning, match="saved plan differs"):
        scheduler = resume(order, fresh, checkpoint(optimizer, scheduler), "cosine(0.1, 0, 200)")
    assert used_rates(fresh) == [0.05]


@pytest.mark.parametrize("order", ORDERS)
def test_a_larger_group_that_was_added_later_keeps_its_ratio(order):
    optimizer = sgd(0.1)
    scheduler = Scheduler(optimizer, HALVING)
    scheduler.step()
    optimizer.add_param_group({"params": [weight()], "lr": 0.4})
    scheduler = resume(order, fresh := sgd(0.1, 0.4), checkpoint(optimizer, scheduler), HALVING)
    assert used_rates(fresh) == [0.05, 0.2]


def test_an_optimizer_built_with_another_rate_still_follows_the_plan():
    scheduler = Scheduler(fresh := sgd(3.0), HALVING)
    scheduler.load_state_dict(Scheduler(sgd(0.1), HALVING).state_dict())
    assert used_rates(fresh) == [0.1]


@pytest.mark.parametrize("sync_every", [1, 3, 16, None])
def test_no_loss_is_lost_when_sync_every_changes(sync_every):
    def build(period):
        return Scheduler(sgd(), pace.Controller(1, pace.Rule(pace.LastK(1))), sync_every=period)

    before, after = build(8), build(sync_every)
    for step in range(90):
        if step == 21:
            after.load_state_dict(before.state_dict())
        (before if step < 21 else after).step(float(step))
    assert [event.value for event in after.controller.events][:32] == list(range(32))


def test_damaged_state_changes_nothing():
    source, scheduler = (Scheduler(sgd(), cutting(), sync_every=4) for _ in range(2))
    train(source.optimizer, source, [1.0] * 6)
    good, before = source.state_dict(), scheduler.state_dict()
    damaged = [{key: good[key] for key in good if key != gone} for gone in good]
    damaged += [{**good, key: "x"} for key in good]
    damaged += [
        {**good, "version": 5},
        {**good, "pending": [[0, 0, 0.1, False, False, "x", 1, False]]},
        [],
    ]
    for state in damaged:
        with pytest.raises(ValueError, match="state"):
            scheduler.load_state_dict(state)
        assert scheduler.state_dict() == before


def test_a_killed_process_resumes_to_the_same_rates_and_weights(tmp_path):
    job = Path(__file__).parent / "jobs" / "killable.py"
    run_python(job, tmp_path / "unbroken")
    with subprocess.Popen(
        [sys.executable, job, tmp_path / "broken", "wait"], stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "waiting\n"
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert len(torch.load(tmp_path / "broken")["rates"]) == 150
    run_python(job, tmp_path / "broken")
    unbroken, resumed = (torch.load(tmp_path / name) for name in ("unbroken", "broken"))
    assert resumed["rates"] == unbroken["rates"]
    assert resumed["scheduler"] == unbroken["scheduler"]
    assert len(set(unbroken["rates"][150:])) > 2
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("done", [3, 10])
def test_lr_is_the_optimizers_own_rate_in_any_load_order(order, done):
    optimizer = sgd(0.2, 0.4)
    scheduler = Scheduler(optimizer, "linear(lr, 0, total)", total=10)
    train(optimizer, scheduler, [None] * done)
    saved, fresh = checkpoint(optimizer, scheduler), sgd(0.2, 0.4)
    with pytest.warns(UserWarning, match="saved plan differs"):
        resume(order, fresh, saved, "linear(lr, 0, total)", total=20)
    assert used_rates(fresh) == approx([0.2 - done / 100, 0.4 - done / 50])


def through_dcp(folder, saved, fresh):
    dcp.save(saved, checkpoint_id=folder)
    dcp.load(fresh, checkpoint_id=folder)


@pytest.mark.parametrize(
    "change", [lambda c: None, lambda c: c.pin(0.3), lambda c: c.apply(pace.Anneal(30))]
)
def test_a_distributed_checkpoint_resumes_exactly_after_any_decision(tmp_path, change):
    first, second = (Scheduler(sgd(), cutting(), sync_every=4) for _ in range(2))
    train(first.optimizer, first, [1.0] * 21 + [float("nan")])
    change(first.controller)
    through_dcp(tmp_path, {"scheduler": first}, {"scheduler": second})
    assert second.state_dict() == first.state_dict()
    assert first.controller.scale < 1


def test_a_distributed_checkpoint_loads_under_more_rules_and_its_events_are_small(tmp_path):
    first = Scheduler(sgd(), pace.Controller(0.1, pace.Rule(pace.LastK(1))))
    second = Scheduler(
        sgd(), pace.Controller(0.1, pace.Rule(pace.LastK(1)), pace.Rule(pace.Trend(9)))
    )
    train(first.optimizer, first, [1.0] * 1000)
    with pytest.warns(UserWarning, match="saved plan differs"):
        through_dcp(tmp_path, {"scheduler": first}, {"scheduler": second})
    assert len(second.controller.events) == 1000
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 200_000


@pytest.mark.parametrize("flatten", [False, True])
def test_a_distributed_checkpoint_from_before_paceline_loads(tmp_path, flatten):
    def parts():
        model = torch.nn.Linear(1, 1)
        return model, torch.optim.AdamW(model.parameters(), lr=0.5)

    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    old, new = parts(), parts()
    scheduler = Scheduler(new[1], HALVING)
    state = get_optimizer_state_dict(*new, options=options)
    through_dcp(tmp_path, get_optimizer_state_dict(*old, options=options), state)
    set_optimizer_state_dict(*new, state, options=options)
    scheduler.last_epoch = 0
    scheduler.step()
    assert new[1].param_groups[0]["lr"] == 0.05


def test_a_checkpoint_from_one_of_torchs_schedulers_is_joined_as_the_error_says():
    old = sgd(0.1)
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(old, 10)
    for _ in range(4):
        old.step()
        theirs.step()
    optimizer = sgd(0.1)
    optimizer.load_state_dict(old.state_dict())
    scheduler = Scheduler(optimizer, "cosine(lr, 0, total)", total=10)
    with pytest.raises(ValueError, match=r"torch's own schedulers.*scheduler\.last_epoch"):
        scheduler.load_state_dict(theirs.state_dict())
    scheduler.last_epoch = theirs.last_epoch
    assert train(optimizer, scheduler, [1.0]) == pytest.approx(theirs.get_last_lr())
