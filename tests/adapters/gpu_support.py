"""Helpers for the GPU tests, which also run on the simulated device."""

import contextlib

import pytest
import torch
import torch.distributed as dist

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

IS_SIMULATED = torch.cuda.is_available() and "Simulated" in torch.cuda.get_device_name()
# A GPU needs large tensors to fall behind the host. The simulated device is always behind.
SHRINK = 256 if IS_SIMULATED else 1


@contextlib.contextmanager
def no_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def no_wait_for_this_update():
    """`no_wait` allows a wait for an event. This allows one only for an earlier update's work.

    A real device may finish the work by itself, so only the simulated one can show that.
    """
    torch.cuda._sleep(1)
    begun = torch.cuda.current_stream().record_event()
    with no_wait():
        yield
    assert not (IS_SIMULATED and begun.query()), "the host has waited for this update"


@contextlib.contextmanager
def nccl(folder, rank=0, size=1):
    if size == 1:  # An earlier group may have left it.
        (folder / "store").unlink(missing_ok=True)
    dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=size)
    try:
        dist.all_reduce(torch.ones(1, device="cuda"))  # The first collective sets NCCL up.
        yield
        torch.cuda.synchronize()
    finally:
        dist.destroy_process_group()


def captured(update):
    """A function that replays `update`. It has run once, since a capture must not create state."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        update()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        update()
    return graph.replay
