"""The ranks of a distributed run."""

import torch
import torch.distributed as dist

_HAS_DISTRIBUTED = dist.is_available()


class TorchRanks:
    """A process group, and the device that its collectives use."""

    def __init__(self, group: "dist.ProcessGroup | None", model_device: torch.device) -> None:
        self._group = group
        self.size = dist.get_world_size(group)
        self.index = dist.get_rank(group)
        # The configuration reads "cpu:gloo,cuda:nccl". Every rank must choose alike.
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        self.device = model_device if model_device.type in kinds else torch.device(kinds[0])

    def all_reduce_in_place(self, values: torch.Tensor) -> None:
        dist.all_reduce(values, group=self._group)

    def all_reduce_sum(self, values: list[float]) -> list[float]:
        total = torch.tensor(values, dtype=torch.float64, device=self.device)
        self.all_reduce_in_place(total)
        return total.tolist()


def is_distributed() -> bool:
    return _HAS_DISTRIBUTED and dist.is_initialized()
