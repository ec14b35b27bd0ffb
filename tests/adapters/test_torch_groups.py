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


def muon_and_adamw(**options):
    matrix, bias = torch.nn.Parameter(torch.ones(2, 2)), weight()
    muon = getattr(torch.optim, "Muon", torch.optim.SGD)  # The oldest torch allowed has none.
    optimizers = [muon([matrix], lr=0.02), torch.optim.AdamW([bias], lr=1e-3)]
    plan = "Controller(linear(lr, 0, total, warmup=2), Rule(Trend(4), Cut(0.5), cooldown=99))"
    return Scheduler(optimizers, plan, total=22, schedules={0: "multistep(lr, [10])"}, **options)


def rates_through(scheduler, steps):
    rates, optimizers = [], scheduler._groups.optimizers
    for _ in range(steps):
        rates.append([group["lr"] for each in optimizers for group in each.param_groups])
        assert rates[-1] == scheduler.get_last_lr()
        scheduler.step(1.0)
    return [approx(list(column)) for column in zip(*rates, strict=True)]


def test_a_group_has_its_own_shape_and_is_cut_annealed_and_resumed_with_the_plan():
    scheduler = muon_and_adamw()
    muon, adamw = rates_through(scheduler, 8)
    assert muon == [0.02] * 6 + [0.01] * 2
    assert adamw == [0, 5e-4] + [5e-5 * (22 - step) / (1 + (step > 5)) for step in range(2, 8)]
    scheduler.controller.apply(pace.Anneal(4))
    resumed = muon_and_adamw()
    resumed.load_state_dict(through_disk(scheduler.state_dict()))
    shares = [1, 0.75, 0.5, 0.25, 0]
    assert rates_through(resumed, 5) == [[0.01 * s for s in shares], [3.5e-4 * s for s in shares]]
    assert resumed.stopped


def test_a_rewarm_acts_on_a_groups_own_schedule_even_where_the_plans_rate_is_zero():
    scheduler = muon_and_adamw()
    scheduler.controller.apply(pace.Rewarm(4))
    scheduler.load_state_dict(scheduler.state_dict())
    assert rates_through(scheduler, 5)[0] == [0, 0.005, 0.01, 0.015, 0.02]


def test_a_schedule_for_a_group_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="each group's index must be at most 0, got 1"):
        Scheduler(sgd(), 0.1, schedules={1: 0.2})


def test_the_groups_gain_no_keys():
    optimizer = sgd(weight_decay=0.1)
    keys = set(optimizer.param_groups[0])
    train(optimizer, Scheduler(optimizer, 0.1, extra={"weight_decay": 0.2}), [None])
    assert set(optimizer.param_groups[0]) == keys


def test_a_later_scheduler_on_the_same_optimizer_knows_its_ratios_and_carries_its_plan_on():
    optimizer, plan = sgd(0.1, 0.2), pace.Controller(pace.linear(1, 0, 2))
    train(optimizer, Scheduler(optimizer, plan), [None] * 2)
    assert Scheduler(optimizer, plan).last_epoch == 2
    assert Scheduler(optimizer, "lr").get_last_lr() == [0.1, 0.2]


@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1)])
def test_another_scheduler_that_writes_the_rate_warns_once(rate):
    optimizer = torch.optim.SGD([weight()], lr=rate)
    theirs = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    chained = torch.optim.lr_scheduler.ChainedScheduler([theirs, Scheduler(optimizer, 0.25)])
    with pytest.warns(UserWarning, match="Something else has written") as caught:
        for _ in range(5):
            assert used_rates(optimizer) == [0.25]
            chained.step()
    assert len(caught) == 1


def test_sequential_lr_gets_an_error_that_points_to_chain():
    optimizer = sgd()
    parts = [torch.optim.lr_scheduler.LinearLR(optimizer), Scheduler(optimizer, 0.1)]
    with pytest.raises(TypeError, match=r"paceline\.chain"):
        torch.optim.lr_scheduler.SequentialLR(optimizer, parts, [5])


def test_a_compiled_adamw_stays_finite_in_a_warmup_from_zero():
    parameter = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.AdamW([parameter], lr=torch.tensor(0.1))
    scheduler = Scheduler(optimizer, "warmup(lr, 4)")
    parameter.grad = torch.tensor([0.0, 1.0])
    torch.compile(optimizer.step, backend="aot_eager")()
    assert (parameter.tolist(), scheduler.get_last_lr()) == ([1, 1], [0])
