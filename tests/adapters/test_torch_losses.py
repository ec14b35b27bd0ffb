import gc
import math
import weakref
from collections import Counter

import pytest
import torch
from pytest import approx
from support import rates_of
from torch_support import HALVING, Operations, cutting, lazy_device, sgd, train

import paceline as pace
from paceline.torch import Scheduler


def steps_of(scheduler, kind):
    return [event.step for event in scheduler.controller.events if event.kind == kind]


@pytest.mark.parametrize(
    ("plan", "sync_every", "expected"),
    [
        (cutting, 32, {"copy_": 330}),  # One for each loss, and one to the host for each period.
        (cutting, 1, {"_local_scalar_dense": 320}),
        (cutting, None, {"_local_scalar_dense": 320}),
        (lambda: HALVING, 1, {}),
    ],
)
def test_a_deferred_step_is_one_copy_and_reads_no_loss(plan, sync_every, expected):
    scheduler = Scheduler(sgd(), plan(), sync_every=sync_every)
    loss = torch.ones((), requires_grad=True) * 2
    for _ in range(32):
        scheduler.step(loss)
    with Operations() as seen:
        for _ in range(320):
            scheduler.step(loss)
    assert Counter(seen.names) == expected
    assert torch.is_grad_enabled()


def test_a_copy_that_fails_leaves_gradients_on_and_the_step_where_it_was():
    scheduler = Scheduler(sgd(), cutting(), sync_every=32)
    scheduler.step(torch.ones(()))
    with pytest.raises(RuntimeError, match="sparse"):
        scheduler.step(torch.ones(()).to_sparse().requires_grad_())
    assert torch.is_grad_enabled()
    assert scheduler.controller.step == 1


@pytest.mark.parametrize("sync_every", [1, 32])
@pytest.mark.parametrize(
    ("loss", "message"),
    [(torch.ones(2), r"shape \(2,\)"), (torch.ones(1) * 1j, "complex"), ("1", "got str")],
)
def test_a_loss_that_is_not_one_number_is_refused_mid_run(loss, message, sync_every):
    scheduler = Scheduler(sgd(), cutting(), sync_every=sync_every)
    for _ in range(3):
        scheduler.step(torch.ones(()))
    with pytest.raises((TypeError, ValueError), match=f"loss must be.*{message}"):
        scheduler.step(loss)
    assert scheduler.controller.step == 3


def test_a_running_scheduler_that_its_optimizer_holds_is_still_collected():
    optimizer = sgd()
    optimizer.scheduler = Scheduler(optimizer, cutting())
    for _ in range(3):
        optimizer.scheduler.step(1.0)
    alive = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert alive() is None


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


def test_a_seek_keeps_the_losses_on_their_way_and_a_load_drops_them():
    for move, expected in (
        (lambda c: c.seek(2), [1] * 6 + [2] * 2),
        (pace.Controller.reset, [2] * 4),
    ):
        plan = pace.Controller(0.1, pace.Rule(pace.LastK(1)))
        scheduler = Scheduler(sgd(), plan, sync_every=4)
        for loss in torch.ones(6):
            scheduler.step(loss)
        move(plan)
        for loss in 2 * torch.ones(8):
            scheduler.step(loss)
        assert [event.value for event in plan.events] == expected


def test_a_seek_after_each_update_loses_no_nan():
    plan = pace.Controller(pace.linear(0.1, 0, 1e9), pace.Rule(pace.NonFinite(5), pace.Stop()))
    scheduler = Scheduler(sgd(), plan, sync_every=32)
    while not scheduler.stopped and plan.updates < 500:
        scheduler.step(torch.tensor(math.nan))
        plan.seek(plan.updates * 4096)
    assert (plan.updates, plan.step) == (64, 64 * 4096)


@pytest.mark.parametrize("sync_every", [1, 4])
def test_tokens_can_be_the_clock(sync_every):
    plan = pace.Controller(pace.linear(1, 0, 1000), pace.Rule(pace.Trend(4), pace.Anneal(100)))
    optimizer = sgd()
    scheduler, rates = Scheduler(optimizer, plan, sync_every=sync_every), []
    while not scheduler.stopped:
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step(torch.ones(()), by=25)
    start = 4 if sync_every == 1 else 8
    cooldown = [(1 - start / 40) * share for share in (1, 0.75, 0.5, 0.25)]
    assert rates == approx([1 - update / 40 for update in range(start)] + cooldown)
    assert (plan.updates, plan.step) == (start + 4, 25 * (start + 4))


def train_with_a_scaler(plan, slopes, **options):
    parameter = torch.nn.Parameter(torch.zeros(1))
    optimizer, scaler = torch.optim.SGD([parameter]), torch.amp.GradScaler("cpu")
    scheduler = Scheduler(optimizer, plan, scaler=scaler, **options)
    for calls, slope in enumerate(slopes, 1):
        optimizer.zero_grad()
        scaler.scale(loss := parameter.sum() * slope).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step(loss)
        if scheduler.stopped:
            return calls
    return None


@pytest.mark.parametrize(("sync_every", "calls"), [(1, 8), (4, 12)])
def test_non_finite_sees_the_losses_of_skipped_updates(sync_every, calls):
    plan = pace.Controller(0.1, pace.Rule(pace.NonFinite(5), pace.Stop()))
    assert train_with_a_scaler(plan, [1] * 3 + [math.nan] * 99, sync_every=sync_every) == calls
    assert [event[:2] for event in plan.events] == [(3, "nonfinite"), (3, "stop")]


def test_without_such_a_rule_a_run_that_only_skips_warns_once():
    with pytest.warns(UserWarning, match="skipped 25 updates in a row.*stuck at step 3") as caught:
        train_with_a_scaler(0.1, [1] * 3 + [math.nan] * 200)
    assert len(caught) == 1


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


def test_every_loss_has_arrived_by_total_and_none_comes_twice_after_it():
    plan = pace.Controller(0.1, pace.Rule(pace.LastK(1)))
    scheduler = Scheduler(sgd(), plan, sync_every=8, total=101)
    for loss in torch.arange(128.0):
        scheduler.step(loss)
        assert len(plan.events) == 101 or plan.step != 101
    assert [event.value for event in plan.events] == list(range(120))


def scaled_run(fused, sync_every, plan):
    """The final step and updates, the losses that rules saw, and the reads of a tensor."""
    parameter = torch.nn.Parameter(torch.zeros(1))
    optimizer, scaler = torch.optim.AdamW([parameter], fused=fused), torch.amp.GradScaler("cpu")
    scheduler = plan and Scheduler(optimizer, plan, scaler=scaler, sync_every=sync_every)
    with Operations() as seen:
        for call in range(40):
            optimizer.zero_grad()
            slope = math.inf if call in (0, 1, 9, 37) else 1
            scaler.scale(parameter.sum() * slope).backward()
            scaler.step(optimizer)
            scaler.update()
            if scheduler:
                scheduler.step(torch.tensor(float(call)))
            if scheduler and call == 10:
                scheduler.load_state_dict(scheduler.state_dict())
    reads = seen.names.count("_local_scalar_dense")
    if not scheduler:
        return reads
    scheduler.flush()
    controller = scheduler.controller
    return controller.step, controller.updates, [each.value for each in controller.events], reads


@pytest.mark.parametrize("fused", [False, True])
def test_a_skip_counts_alike_for_a_fused_optimizer_and_costs_no_read(fused):
    made, alone = (
        [call for call in range(40) if call not in (0, 1, 9, 37)],
        scaled_run(fused, 8, None),
    )
    assert scaled_run(fused, 8, "Controller(0.9 ** step, Rule(LastK(1)))") == (36, 36, made, alone)
    assert scaled_run(fused, 8, "0.9 ** step") == (36, 36, [], alone)


@pytest.mark.parametrize("action", ["Stop", "Rollback"])
def test_under_accelerates_wrapper_and_fp16_a_loss_that_is_nan_for_good_is_seen(action):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4)  # It makes one only on a GPU.
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ours = Scheduler(optimizer, rules=f"Rule(Divergence(), {action}())", model=model)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, ours)
    for step in range(20):
        model.weight.data.mul_(math.nan if step == 5 else 1)
        optimizer.zero_grad()
        accelerator.backward(loss := model(torch.ones(1)).square().sum())
        optimizer.step()
        scheduler.step(loss)
    assert [event[:2] for event in ours.controller.events][:2] == [
        (5, "nonfinite"),
        (5, action.lower()),
    ]
    assert ours.last_epoch == (5 if action == "Stop" else 15)


def test_on_a_lazy_device_the_steps_share_a_few_traces():
    import torch._lazy.metrics

    device = lazy_device()
    torch._lazy.metrics.reset()
    plan = pace.Controller(0.1, pace.Rule(pace.LastK(1)))
    scheduler, loss = Scheduler(sgd(), plan), torch.zeros((), device=device)
    for _ in range(96):
        scheduler.step(loss := loss + torch.ones((), device=device))
        torch._lazy.mark_step()
    assert [event.value for event in plan.events] == list(range(1, 65))
    assert torch._lazy.metrics.counter_value("UncachedCompile") <= 5
