"""The ranks of a distributed run."""

import sys

import torch
import torch.distributed as dist


class Ranks:
    """A process group, and the device that its collectives use."""

    def __init__(self, group: "dist.ProcessGroup | None", model_device: torch.device) -> None:
        self._group = group
        self.size, self.index = dist.get_world_size(group), dist.get_rank(group)
        # The configuration reads "cpu:gloo,cuda:nccl". Every rank must choose alike.
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        self.device = model_device if model_device.type in kinds else torch.device(kinds[0])

    def add_up_in_place(self, values: torch.Tensor) -> None:
        dist.all_reduce(values, group=self._group)

    def add_up(self, values: list[float]) -> list[float]:
        total = torch.tensor(values, dtype=torch.float64, device=self.device)
        self.add_up_in_place(total)
        return total.tolist()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_under_accelerate() -> bool:
    return "accelerate.state" in sys.modules and sys.modules["accelerate.state"].is_initialized()


def calls_per_update() -> int:
    """How often the caller steps a scheduler for each update.

    accelerate's wrapper steps once per process, with the same loss, and gives no sign of it but its
    place in the call stack. If its names change, this raises AttributeError.
    """
    if not is_under_accelerate():
        return 1
    module = sys.modules["accelerate.scheduler"]
    wrapper_code, frame = module.AcceleratedScheduler.step.__code__, sys._getframe(2)
    for _ in range(4):
        if frame.f_code is wrapper_code:
            wrapper = frame.f_locals["self"]
            repeats = wrapper.step_with_optimizer and not wrapper.split_batches
            return int(module.AcceleratorState().num_processes) if repeats else 1
        frame = frame.f_back or frame
    return 1
