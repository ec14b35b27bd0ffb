import math

import pytest
import torch
from pytest import approx
from support import rates_of
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch_support import HALVING, cutting, sgd, train

import paceline as pace
from paceline.torch import Scheduler


def steps_of(scheduler, kind):
    return [event.step for event in scheduler.controller.events if event.kind == kind]


class HostReads:
    """Counts what would make a host wait for a GPU. `tolist` is not dispatched, hence two modes."""

    def __init__(self):
        self.scalars = self.lists = 0
        reads = self

        class Scalars(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                reads.scalars += func is torch.ops.aten._local_scalar_dense.default
                return func(*args, **(kwargs or {}))

        class Lists(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                reads.lists += func in (torch.Tensor.tolist, torch.Tensor.numpy)
                return func(*args, **(kwargs or {}))

        self.modes = Scalars(), Lists()


@pytest.mark.parametrize(
    ("plan", "sync_every", "scalars", "lists"),
    [(cutting, 8, 0, 9), (cutting, 1, 80, 0), (cutting, None, 80, 0), (lambda: HALVING, 1, 0, 0)],
)
def test_the_host_reads_once_per_period(plan, sync_every, scalars, lists):
    scheduler = Scheduler(sgd(), plan(), sync_every=sync_every)
    loss, reads = torch.ones((), requires_grad=True), HostReads()
    with reads.modes[0], reads.modes[1]:
        for _ in range(80):
            scheduler.step(loss * 2)
    assert (reads.scalars, reads.lists) == (scalars, lists)


def test_reading_at_once_gives_the_controllers_own_rates():
    losses = torch.randn(300, generator=torch.Generator().manual_seed(0))
    optimizer, schedule = sgd(), pace.sgdr(0.1, 0.01, 40)
    rates = train(optimizer, Scheduler(optimizer, cutting(schedule)), losses)
    assert rates == rates_of(cutting(schedule), losses.tolist())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_rules_see_every_loss_in_order_even_if_the_tensor_is_reused(dtype):
    plan = pace.Controller(0.1, pace.Rule(pace.LastK(1)))
    scheduler = Scheduler(sgd(), plan, sync_every=4)
    reused = torch.zeros(1, 1, dtype=dtype)
    for step in range(24):
        scheduler.step([reused.fill_(step), float(step), None][step % 3])
    assert [event.value for event in plan.events] == [t for t in range(20) if t % 3 < 2]
    assert all(event.step == (event.value // 4 + 2) * 4 for event in plan.events)


def test_a_rule_skips_the_losses_from_before_its_cut():
    optimizer = sgd()
    scheduler = Scheduler(optimizer, cutting(window=3), sync_every=8)
    rates = train(optimizer, scheduler, torch.ones(50))
    assert steps_of(scheduler, "cut") == [16, 32, 48]
    assert rates == [0.1] * 16 + [0.05] * 16 + [0.025] * 16 + [0.0125] * 2


def test_a_rise_is_judged_at_the_losss_own_step():
    losses = torch.arange(120.0)
    fired = []
    for sync_every in 1, 7:
        schedule = pace.warmup(pace.sgdr(1, 0, 25, growth=1), 30)
        plan = pace.Controller(schedule, pace.Rule(pace.Trend(10)))
        optimizer = sgd()
        train(optimizer, Scheduler(optimizer, plan, sync_every=sync_every), losses)
        fired.append([event.value for event in plan.events][:6])
    assert fired == [[39, 49, 64, 74, 89, 99]] * 2


def test_a_run_of_nans_stops_the_run_at_a_periods_end():
    plan = pace.Controller(0.1, pace.Rule(pace.NonFinite(3), pace.Stop()))
    scheduler = Scheduler(sgd(), plan, sync_every=4)
    while not scheduler.stopped:
        scheduler.step(torch.tensor(math.nan if plan.step >= 2 else 1.0))
    assert (steps_of(scheduler, "nonfinite"), plan.step) == ([8], 12)


def test_an_observed_metric_acts_at_once():
    optimizer = sgd()
    plan = pace.Controller(0.1, pace.Rule(pace.Patience(1), pace.Cut(0.5), metric="val"))
    scheduler = Scheduler(optimizer, plan, sync_every=32)
    scheduler.observe("val", torch.ones(1, requires_grad=True))
    scheduler.observe("val", 1)
    assert optimizer.param_groups[0]["lr"] == 0.05


def test_moving_the_controller_by_hand_drops_the_losses_on_their_way():
    plan = pace.Controller(0.1, pace.Rule(pace.LastK(1)))
    scheduler = Scheduler(sgd(), plan, sync_every=4)
    for loss in [1.0] * 6:
        scheduler.step(loss)
    plan.seek(2)
    for loss in [2.0] * 6:
        scheduler.step(loss)
    assert [event.value for event in plan.events] == [2, 2]


@pytest.mark.parametrize("fused", [False, True])
def test_updates_that_the_scaler_skips_neither_advance_nor_feed(fused):
    parameter = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.Adam([parameter], fused=fused)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    plan = pace.Controller(HALVING, pace.Rule(pace.LastK(1)))
    scheduler = Scheduler(optimizer, plan, scaler=scaler)
    scaler.load_state_dict({**scaler.state_dict(), "scale": 1024.0})
    rates = []
    for slope in [1, math.inf, math.inf, math.inf, 1, 1, math.nan, 1]:
        optimizer.zero_grad()
        scaler.scale(parameter.sum() * slope).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step(slope)
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates == [0.05] * 4 + [0.025, 0.0125, 0.0125, 0.00625]
    assert [event.value for event in plan.events] == [1] * 4
    assert parameter.item() == approx(-0.1875, rel=1e-4)
