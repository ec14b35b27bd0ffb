"""The ranks of a distributed run."""

import sys

import torch
import torch.distributed as dist

from paceline._callers import calling_instance


class Ranks:
    """A process group, and the device that its collectives use."""

    def __init__(self, group: "dist.ProcessGroup | None", model_device: torch.device) -> None:
        self._group = group
        self.size = dist.get_world_size(group)
        self.is_first = dist.get_rank(group) == 0
        # The configuration reads "cpu:gloo,cuda:nccl". Every rank must choose alike.
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        self.device = model_device if model_device.type in kinds else torch.device(kinds[0])

    def add_up(self, values: torch.Tensor) -> None:
        dist.all_reduce(values, group=self._group)

    def mean(self, value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64, device=self.device)
        self.add_up(total)
        return total.item() / self.size


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def calls_per_update() -> int:
    """How often the caller steps a scheduler for each update.

    accelerate's wrapper steps once per process, with the same loss, and gives no other sign of it.
    """
    if (module := sys.modules.get("accelerate.scheduler")) is None:
        return 1
    wrapper = calling_instance(module.AcceleratedScheduler, within=6)
    if wrapper is None or wrapper.split_batches or not wrapper.step_with_optimizer:
        return 1
    return int(module.AcceleratorState().num_processes)
