"""The code for devices. `python3 tests/gpu.py` runs these on a GPU.

test_simulated_cuda.py runs them on the simulated device, at smaller sizes.
"""

import contextlib
import math

import pytest
import torch
from gpu_support import SHRINK, captured, nccl, needs_gpu, no_wait
from torch_support import HALVING, cutting, weight

import paceline as pace
from paceline.torch import Scheduler

pytestmark = needs_gpu


def cut_steps(dtype):
    optimizer = torch.optim.Adam([weight("cuda")], lr=torch.tensor(0.1, device="cuda"), fused=True)
    scheduler = Scheduler(optimizer, cutting())
    loss = torch.ones((), device="cuda", dtype=dtype, requires_grad=True)
    with no_wait():
        for step in range(200):
            scheduler.step(None if step == 40 else loss * 2)
    return [(event.step, event.value) for event in scheduler.controller.events]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_step_never_synchronises(dtype):
    assert cut_steps(dtype) == [(64, 2), (128, 2), (192, 2)]


def test_nor_does_it_under_nccl(tmp_path):
    with nccl(tmp_path):
        assert cut_steps(torch.float32) == [(64, 2), (128, 2), (192, 2)]


@pytest.mark.parametrize(("loss", "cuts"), [(2.0, 3), (None, 0)])
def test_nor_does_a_rank_whose_loss_is_on_the_host_or_missing(loss, cuts, tmp_path):
    """Such are all but the last stage of a pipeline."""
    with nccl(tmp_path):
        scheduler = Scheduler(torch.optim.SGD([weight("cuda")]), cutting())
        with no_wait():
            for _ in range(200 if cuts else 99):  # A hundred missing losses are an error.
                scheduler.step(loss)
        assert len(scheduler.controller.events) == cuts


def test_losses_arrive_whole_when_the_host_is_far_ahead_of_the_device():
    plan = pace.Controller(0.1, pace.Rule(pace.LastK(1)))
    scheduler = Scheduler(torch.optim.SGD([weight("cuda")]), plan, sync_every=4)
    busy = torch.ones(4096 // SHRINK, 4096 // SHRINK).cuda()
    for loss in torch.arange(44.0, device="cuda"):
        scheduler.step(loss + 0 * (busy @ busy)[0, 0])
    assert [event.value for event in plan.events] == list(range(40))


def guarded(size, snapshots, **options):
    """A weight of this size under Rollback, its scheduler, and a function that makes an update."""
    model = torch.nn.ParameterList([torch.zeros(size, device="cuda")])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    plan = "Controller(0.1, Rule(NonFinite(2), Rollback(0.5)))"
    options = {"snapshots": snapshots, "skip_non_finite": False, **options}
    scheduler = Scheduler(optimizer, plan, model=model, **options)

    def update(factor=1.0):
        optimizer.zero_grad()
        (loss := model[0].sum() * factor).backward()
        optimizer.step()
        scheduler.step(loss)

    return model[0], scheduler, update


def test_snapshots_do_not_wait_and_a_rollback_restores_one():
    parameter, _, update = guarded(10**6 // SHRINK, pace.Snapshots(9, every=4), sync_every=8)
    history = []
    for step in range(24):
        history.append(parameter.detach().clone())
        # The first update reads the weights' norm, and so does the rollback, in the last.
        with no_wait() if 0 < step < 23 else contextlib.nullcontext():
            update(math.nan if step == 9 else 1.0)
    assert torch.equal(parameter, history[8])


def test_a_snapshot_does_not_stall_the_host_behind_a_busy_device():
    parameter, scheduler, update = guarded(
        10**6 // SHRINK, pace.Snapshots(3, every=4), sync_every=32
    )
    for _ in range(15):  # From the fourth on, a snapshot takes the pinned memory of an older one.
        update()
    torch.cuda._sleep(4 * 10**9)  # In clock cycles: about two seconds.
    asleep = torch.cuda.current_stream().record_event()
    update()
    assert not asleep.query()
    after_16 = parameter.detach().clone()
    for factor in 1.0, math.nan, math.nan:
        update(factor)
    scheduler.flush()
    assert torch.equal(parameter, after_16)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("rules", [None, "Rule(Divergence(), Rollback())"])
def test_updates_are_dropped_and_counted_with_no_wait(rules, fused):
    model = torch.nn.Linear(2, 1).cuda()
    model.register_buffer("running_mean", torch.zeros(2, device="cuda"))
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused, foreach=not fused)
    scheduler = Scheduler(optimizer, rules=rules, model=model, skip_non_finite=True, sync_every=8)
    for step in range(40):
        with no_wait() if step else contextlib.nullcontext():
            batch = torch.full((2,), math.nan if step in (5, 20) else 1.0, device="cuda")
            model.running_mean += batch
            optimizer.zero_grad()
            (loss := model(batch).sum()).backward()
            optimizer.step()
            scheduler.step(loss)
    assert (scheduler.skipped, scheduler.last_epoch) == (2, 40)
    assert model.running_mean.tolist() == [38, 38]
    assert model.weight.isfinite().all()


@pytest.mark.parametrize("is_harm", [False, True])
def test_a_trial_reads_its_late_losses_and_swaps_the_weights(is_harm):
    model = torch.nn.ParameterList([torch.zeros((), device="cuda")])
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    scheduler = Scheduler(optimizer, rules="Rule(Divergence(), Rollback())", model=model)
    for step in range(200):
        if step == 70:
            model[0].data.add_(5 if is_harm else -0.5)
        data = 5 if step >= 70 and not is_harm else 1
        scheduler.step(model[0] + data)
    kinds = [event.kind for event in scheduler.controller.events]
    assert (kinds, model[0].item()) == ((["rollback"], 0) if is_harm else (["shift"], -0.5))


def test_a_branch_puts_back_the_weights_and_the_gradients():
    parameter, scheduler, update = guarded(10**6 // SHRINK, None)
    for _ in range(3):
        update()
    before = [parameter.detach().clone(), parameter.grad.clone()]
    with scheduler.branch(pace.Anneal(5)):
        while not scheduler.stopped:
            update(-2.0)
    assert torch.equal(parameter, before[0])
    assert torch.equal(parameter.grad, before[1])


def test_a_state_holds_the_losses_that_are_still_on_the_device():
    def scheduler_of(plan):
        return Scheduler(torch.optim.SGD([weight("cuda")]), plan, sync_every=4)

    first = scheduler_of("Controller(0.1, Rule(LastK(1)))")
    for loss in torch.arange(10.0, device="cuda"):
        first.step(loss)
    second = scheduler_of("Controller(0.1, Rule(LastK(1)))")
    second.load_state_dict(first.state_dict())
    second.flush()
    assert [event.value for event in second.controller.events] == list(range(10))


def test_a_save_is_refused_while_the_weights_on_the_device_are_nan():
    model = torch.nn.Linear(1, 1).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = Scheduler(optimizer, rules="Rule(NonFinite(), Stop())", model=model)
    scheduler.step(torch.ones((), device="cuda"))
    assert scheduler.safe_to_save()
    model.weight.detach().mul_(math.nan)
    assert not scheduler.safe_to_save()


def pinned_bytes():
    if not hasattr(torch.cuda, "host_memory_stats"):
        pytest.skip("needs a newer torch")
    stats = torch.cuda.host_memory_stats()
    return max(stats.get(f"{name}_bytes.current", 0) for name in ("allocated", "reserved"))


def test_pinned_memory_stays_within_its_bound():
    """Each tensor has 34 MiB, and would take 64 if it were pinned by itself."""
    length = 9 * 10**6 // SHRINK
    bound = int(4 * 1.04 * 12 * length)
    _, _, update = guarded(length, pace.Snapshots(5, every=4, max_bytes=bound))
    before = pinned_bytes()
    with pytest.warns(UserWarning, match="only 4 of 5 are kept"):
        for _ in range(350):  # The oldest is replaced.
            update()
    assert 4 * 12 * length < pinned_bytes() - before <= bound


def test_a_branch_that_does_not_fit_pins_nothing():
    model = torch.nn.Linear(1000, 1000).cuda()
    snapshots = pace.Snapshots(max_bytes=10**6)
    scheduler = Scheduler(torch.optim.SGD(model.parameters()), model=model, snapshots=snapshots)
    before = pinned_bytes()
    with pytest.raises(ValueError, match="branch: "), scheduler.branch(pace.Anneal(2)):
        pass
    assert pinned_bytes() == before


def test_under_fp16_a_fused_optimizers_skips_are_counted_with_no_wait():
    parameter = torch.nn.Parameter(torch.zeros(1, device="cuda"))
    optimizer = torch.optim.Adam([parameter], fused=True)
    scaler = torch.amp.GradScaler("cuda")
    scheduler = Scheduler(optimizer, cutting(pace.linear(1, 0, 200), window=500), scaler=scaler)
    for step in range(100):
        with no_wait() if step else contextlib.nullcontext():
            optimizer.zero_grad()
            scaler.scale(loss := parameter.sum() * (math.inf if step in (5, 40) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step(loss)
    assert scheduler.controller.step == optimizer.state[parameter]["step"].item() == 98
    assert optimizer.param_groups[0]["lr"] == pytest.approx(1 - 98 / 200)


def test_jax_works_where_reads_are_forbidden_and_the_loss_is_donated():
    jax = pytest.importorskip("jax")

    import paceline.jax

    if jax.default_backend() != "gpu":
        pytest.skip("needs a JAX that sees the GPU")
    scheduler, loss = paceline.jax.Scheduler(cutting()), jax.numpy.ones(())
    update = jax.jit(lambda loss: 2 - loss, donate_argnums=0)
    with jax.transfer_guard_device_to_host("disallow"):
        for _ in range(128):
            scheduler.step(loss := update(loss))
    assert [event.step for event in scheduler.controller.events] == [64, 128]


def test_jax_rolls_back_a_donated_state_on_the_device():
    jax = pytest.importorskip("jax")

    import paceline.jax

    if jax.default_backend() != "gpu":
        pytest.skip("needs a JAX that sees the GPU")
    options = {"snapshots": pace.Snapshots(9, every=8), "sync_every": 4}
    scheduler = paceline.jax.Scheduler(1, rules="Rule(Divergence(), Rollback())", **options)
    update = jax.jit(lambda state, move: (state + move, 0 * state.sum() + 1), donate_argnums=0)
    state = scheduler.guard(jax.numpy.zeros(1000))
    with jax.transfer_guard_device_to_host("disallow"):
        for step in range(40):
            state, loss = update(state, math.nan if step == 20 else 1.0)
            scheduler.step(loss)
            state = scheduler.guard(state)
    assert state.tolist() == [16 + 8] * 1000


def capturable_adam():
    model = torch.nn.ParameterList([torch.zeros(1, device="cuda")])
    model[0].grad = torch.ones(1, device="cuda")
    rate = torch.tensor(0.1, device="cuda")
    return model, torch.optim.Adam(model.parameters(), lr=rate, capturable=True)


def test_a_captured_graph_follows_the_schedule():
    model, optimizer = capturable_adam()
    scheduler, replay = Scheduler(optimizer, HALVING), captured(optimizer.step)
    for step in range(5):
        model[0].data.zero_()
        replay()
        scheduler.step()
        assert -model[0].item() == pytest.approx(HALVING(step), rel=1e-3)


@pytest.mark.parametrize(("every", "back_to"), [(4, 8), (64, 0)])
def test_a_captured_graph_trains_on_after_a_rollback(every, back_to):
    """The first snapshot is older than Adam's state, whose tensors the graph has captured."""
    model, optimizer = capturable_adam()
    plan = "Controller(0.1, Rule(NonFinite(), Rollback(0.5)))"
    snapshots = pace.Snapshots(9, every=every)
    options = {"snapshots": snapshots, "sync_every": 8, "skip_non_finite": False}
    scheduler = Scheduler(optimizer, plan, model=model, **options)
    loss, replay = torch.ones((), device="cuda"), captured(optimizer.step)
    scheduler.step(loss)
    for step in range(1, 30):
        for each in loss, model[0].grad:
            each.fill_(math.nan if step == 10 else 1)
        replay()
        scheduler.step(loss)
    # It goes back at step 24. With a constant gradient, each of Adam's updates is the rate.
    assert optimizer.state[model[0]]["step"].item() == back_to + 6
    assert -model[0].item() == pytest.approx(0.1 * back_to + 0.05 * 6, rel=1e-3)


def test_a_captured_graph_drops_updates_and_they_are_counted():
    model, optimizer = capturable_adam()
    scheduler = Scheduler(optimizer, 0.1, skip_non_finite=True, sync_every=4)
    replay = captured(optimizer.step)
    for step in range(12):
        model[0].grad.fill_(math.nan if step in (3, 7) else 1)
        replay()
        scheduler.step()
    scheduler.flush()
    assert (scheduler.skipped, model[0].isfinite().item()) == (2, True)


def test_a_captured_graph_with_a_scaler_follows_the_plan_and_its_skips_are_counted():
    model = torch.nn.ParameterList([torch.zeros(1, device="cuda")])
    rate = torch.tensor(1.0, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), lr=rate, fused=True, capturable=True)
    scaler = torch.amp.GradScaler("cuda")
    options = {"scaler": scaler, "model": model, "rules": "Rule(Divergence(), Rollback())"}
    scheduler = Scheduler(optimizer, pace.linear(1, 0, 400), **options)
    factor, loss = torch.ones((), device="cuda"), torch.ones((), device="cuda")

    def update():
        model[0].grad = scaler.scale(factor).reshape(1)
        scaler.step(optimizer)
        scaler.update()

    replay = captured(update)
    with no_wait():
        for step in range(300):
            factor.fill_(math.inf if step in (50, 51, 200) else 1)
            replay()
            scheduler.step(loss)
    assert scheduler.last_epoch == 297
    assert optimizer.state[model[0]]["step"].item() == 1 + 297  # One came before the capture.
    assert rate.item() == pytest.approx(1 - 297 / 400)
