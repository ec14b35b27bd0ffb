"""What only a GPU can show. `make gpu` runs these."""

import contextlib
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch_support import HALVING, cutting, weight

import paceline as pace
from paceline.torch import Scheduler

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@contextlib.contextmanager
def no_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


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
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        dist.all_reduce(torch.ones(1, device="cuda"))  # The first collective sets NCCL up.
        assert cut_steps(torch.float32) == [(64, 2), (128, 2), (192, 2)]
    finally:
        dist.destroy_process_group()


def test_losses_arrive_whole_when_the_host_is_far_ahead_of_the_device():
    plan = pace.Controller(0.1, pace.Rule(pace.LastK(1)))
    scheduler, busy = (
        Scheduler(torch.optim.SGD([weight("cuda")]), plan, sync_every=4),
        torch.ones(4096, 4096).cuda(),
    )
    for loss in torch.arange(44.0, device="cuda"):
        scheduler.step(loss + 0 * (busy @ busy)[0, 0])
    assert [event.value for event in plan.events] == list(range(40))


def test_snapshots_do_not_wait_and_a_rollback_restores_one():
    parameter, history = torch.nn.Parameter(torch.zeros(10**6, device="cuda")), []
    optimizer = torch.optim.AdamW([parameter], fused=True)
    plan = "Controller(0.1, Rule(NonFinite(2), Rollback(0.5)))"
    scheduler = Scheduler(optimizer, plan, sync_every=8, snapshots=pace.Snapshots(9, every=4))
    with no_wait():
        for step in range(24):
            history.append(parameter.detach().clone())
            optimizer.zero_grad()
            (loss := parameter.sum() * (math.nan if step == 9 else 1)).backward()
            optimizer.step()
            scheduler.step(loss)
    assert torch.equal(parameter, history[8])


def test_under_fp16_lightning_waits_no_more_with_the_callback(tmp_path, recwarn):
    pytest.importorskip("lightning")
    import test_lightning

    class Quiet(test_lightning.Probe):
        def on_train_batch_end(self, *_):
            """The probe's own reads its weight."""

    def waits(plan):
        recwarn.clear()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            options = {"accelerator": "cuda", "devices": 1, "precision": "16-mixed"}
            test_lightning.fit(plan, [1] * 100, tmp_path, model=Quiet(), **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(each.message) for each in recwarn)

    warnings.simplefilter("always")
    assert waits(cutting()) <= waits(None) != 0


def test_jax_reads_a_loss_only_once_a_period():
    jax = pytest.importorskip("jax")

    import paceline.jax

    if jax.default_backend() != "gpu":
        pytest.skip("needs a JAX that sees the GPU")
    scheduler, loss = paceline.jax.Scheduler(cutting()), jax.numpy.ones(())
    for step in range(1, 129):
        with jax.transfer_guard_device_to_host("allow" if step % 32 == 0 else "disallow"):
            scheduler.step(loss * 2)
    assert [event.step for event in scheduler.controller.events] == [64, 128]


def test_a_captured_graph_follows_the_schedule():
    parameter = torch.nn.Parameter(torch.zeros(1, device="cuda"))
    parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.Adam([parameter], lr=torch.tensor(0.1, device="cuda"), capturable=True)
    scheduler = Scheduler(optimizer, HALVING)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        optimizer.step()  # Creates Adam's state, which a capture must not.
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for step in range(5):
        parameter.data.zero_()
        graph.replay()
        scheduler.step()
        assert -parameter.item() == pytest.approx(HALVING(step), rel=1e-3)
