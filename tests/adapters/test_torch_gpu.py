import pytest
import torch
from torch_support import HALVING, cutting, weight

from paceline.torch import Scheduler

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_never_synchronises(dtype):
    optimizer = torch.optim.Adam([weight("cuda")], lr=torch.tensor(0.1, device="cuda"), fused=True)
    scheduler = Scheduler(optimizer, cutting())
    loss = torch.ones((), device="cuda", dtype=dtype, requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in range(200):
            scheduler.step(None if step == 40 else loss * 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [event.step for event in scheduler.controller.events] == [64, 128, 192]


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
