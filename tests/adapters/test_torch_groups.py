import copy
import logging
import pickle

import pytest
import torch
from pytest import approx
from torch._dynamo.testing import CompileCounterWithBackend
from torch_support import HALVING, cutting, sgd, through_disk, train, used_rates, weight

import paceline as pace
from paceline.torch import Scheduler


@pytest.mark.parametrize("plan", [HALVING, repr(HALVING), pace.Controller(HALVING)])
def test_it_is_an_lr_scheduler_that_takes_any_kind_of_plan(plan):
    optimizer = sgd(7.0)
    scheduler = Scheduler(optimizer, plan)
    assert isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
    assert train(optimizer, scheduler, [None] * 3) == [0.1, 0.05, 0.025]
    assert (scheduler.last_epoch, scheduler.get_last_lr()) == (3, [0.0125])
    assert scheduler.optimizer is optimizer


def test_groups_and_optimizers_keep_their_ratio_to_the_largest():
    first, second = sgd(1.0, 0.0), sgd(4.0)
    scheduler = Scheduler([first, second], HALVING)
    scheduler.step()
    assert used_rates(first) + used_rates(second) == scheduler.get_last_lr() == [0.0125, 0, 0.05]


def test_groups_that_all_start_at_zero_follow_the_plan():
    optimizer = sgd(0.0, 0.0)
    Scheduler(optimizer, 0.3)
    assert used_rates(optimizer) == [0.3, 0.3]


def test_groups_may_be_added_and_removed():
    optimizer = sgd(0.1)
    scheduler = Scheduler(optimizer, HALVING)
    train(optimizer, scheduler, [None] * 2)
    optimizer.add_param_group({"params": [weight()], "lr": 0.01})
    assert used_rates(optimizer) == approx([0.025, 0.0025])
    train(optimizer, scheduler, [None] * 3)
    assert used_rates(optimizer) == approx([0.003125, 0.0003125])
    del optimizer.param_groups[0]
    optimizer.param_groups += sgd(0.2).param_groups
    scheduler.step()
    assert used_rates(optimizer) == approx([0.00015625, 0.003125])


def test_attach_carries_the_step_and_the_cuts_to_new_optimizers():
    old = [sgd(0.1), sgd(0.1)]
    scheduler = Scheduler(old, cutting(pace.linear(1, 0, 100)))
    train(old[0], scheduler, [1.0] * 9)
    generator, discriminator = sgd(1e-3), sgd(4e-3)
    scheduler.attach([generator, discriminator])
    assert used_rates(generator) + used_rates(discriminator) == approx([0.455 / 4, 0.455])
    scheduler.step(1.0)
    assert used_rates(discriminator) + used_rates(old[1]) == approx([0.225, 0.455])


def test_extra_schedules_set_other_keys_and_spare_groups_without_decay():
    groups = [{"params": [weight()]}, {"params": [weight()], "weight_decay": 0}]
    adam, plain = torch.optim.AdamW(groups), sgd(1e-3, momentum=0.9)
    ramp = pace.linear(0, 1, 10)
    extra = {"weight_decay": ramp, "betas[0]": "0.9 - step / 10", "momentum": 0.5}
    scheduler = Scheduler([adam, plain], 0.1, extra=extra)
    train(adam, scheduler, [None] * 4)
    assert [group["weight_decay"] for group in adam.param_groups] == [0.4, 0]
    assert [group["betas"] for group in adam.param_groups] == [(0.5, 0.999)] * 2
    assert plain.param_groups[0]["momentum"] == 0.5
    Scheduler(plain, 0.1, extra={"weight_decay": 0.25})
    assert plain.param_groups[0]["weight_decay"] == 0.25


def test_tensor_rates_are_filled_in_place_and_never_shared():
    rate = torch.tensor(0.1, dtype=torch.float64)
    optimizer = torch.optim.SGD([{"params": [weight()]}, {"params": [weight()]}], lr=rate)
    saved = through_disk(sgd(0.1, 0.1).state_dict())
    scheduler = Scheduler(optimizer, HALVING)
    tensors = [group["lr"] for group in optimizer.param_groups]
    assert tensors[0] is rate is not tensors[1]
    scheduler.step()
    optimizer.load_state_dict(saved)
    scheduler.step()
    assert all(g["lr"] is t for g, t in zip(optimizer.param_groups, tensors, strict=True))
    optimizer.add_param_group({"params": [weight()]})
    assert used_rates(optimizer) == [0.025] * 3


def test_a_compiled_step_compiles_once_and_follows_the_schedule():
    parameter = weight()
    optimizer = torch.optim.Adam([parameter], lr=torch.tensor(0.1))
    scheduler = Scheduler(optimizer, HALVING)
    counter = CompileCounterWithBackend("aot_eager")
    update = torch.compile(optimizer.step, backend=counter)
    parameter.grad = torch.ones_like(parameter)
    for _ in range(5):
        update()
        scheduler.step()
    assert counter.frame_count == 1
    assert parameter.item() == approx(-sum(HALVING(range(5))), rel=1e-4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_carries_on_by_itself(duplicate):
    optimizer = sgd()
    scheduler = Scheduler(optimizer, cutting(), sync_every=4)
    train(optimizer, scheduler, [1.0] * 6)
    twins = duplicate((optimizer, scheduler))
    assert train(*twins, [1.0] * 20) == train(optimizer, scheduler, [1.0] * 20)


def test_events_are_logged_once_each(caplog):
    optimizer = sgd()
    with caplog.at_level(logging.INFO, "paceline"):
        train(optimizer, Scheduler(optimizer, cutting()), [1.0] * 6 + [float("inf")])
    assert caplog.messages == [
        "step 5: cut (loss = 1), rate 0.1 -> 0.05",
        "step 7: nonfinite (loss = inf)",
    ]


def test_a_control_file_pins_the_rate(tmp_path):
    (tmp_path / "orders").write_text("learning_rate: 0.25\n")
    optimizer = sgd()
    scheduler = Scheduler(optimizer, HALVING, control_file=tmp_path / "orders")
    assert train(optimizer, scheduler, [None] * 2) == [0.25, 0.25]


def test_misuse_gets_an_error_that_says_what_to_do():
    optimizer = torch.optim.Adam([weight()])
    for key in "betas", "betas[2]", "momentum", "lr", "amsgrad":
        with pytest.raises(ValueError, match=r"Use: betas\[0\], betas\[1\], eps, weight_decay"):
            Scheduler(optimizer, 0.1, extra={key: 0.5})
    assert optimizer.param_groups[0]["lr"] == 1e-3
    with pytest.raises(TypeError, match="must be an Optimizer"):
        Scheduler([weight()], 0.1)
    with pytest.raises(ValueError, match="sync_every must be at least 1"):
        Scheduler(optimizer, 0.1, sync_every=0)
    scheduler = Scheduler(optimizer, cutting())
    with pytest.raises(ValueError, match=r"shape \(2,\). Reduce it first"):
        scheduler.step(torch.ones(2))
    with pytest.raises(ValueError, match=r"no rule watches 'val' \(the rules watch: loss\)"):
        scheduler.observe("val", 1.0)
    assert scheduler.last_epoch == 0
    with pytest.warns(UserWarning, match=r"Call step\(loss\)"):
        train(optimizer, scheduler, [None] * 99)
    with pytest.raises(ValueError, match=r"100 steps gave none. Call step\(loss\)"):
        scheduler.step()
