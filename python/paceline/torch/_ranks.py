"""The ranks of a distributed run."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from paceline.torch import _internals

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
        self.talk_on_device = self.device.type != "cpu"

    def all_reduce_in_place(self, values: torch.Tensor) -> None:
        dist.all_reduce(values, group=self._group)

    def all_reduce_max_in_place(self, values: torch.Tensor) -> None:
        dist.all_reduce(values, dist.ReduceOp.MAX, group=self._group)

    def all_gather(self, values: torch.Tensor) -> torch.Tensor:
        """Each rank's flat tensor, one after another. They travel as bytes, to suit any dtype."""
        own_bytes = values.view(torch.uint8)
        gathered = own_bytes.new_empty(self.size, len(own_bytes))
        dist.all_gather(list(gathered.unbind()), own_bytes, group=self._group)
        return gathered.view(-1).view(values.dtype)

    def subgroup(self, group: "dist.ProcessGroup") -> "TorchRanks | None":
        """None unless it is a part of these ranks."""
        own_group = self._group or dist.group.WORLD
        assert own_group is not None
        members = set(dist.get_process_group_ranks(group))
        is_part = members <= set(dist.get_process_group_ranks(own_group))
        return TorchRanks(group, self.device) if is_part else None

    def all_reduce_sum(self, values: list[float]) -> list[float]:
        total = torch.tensor(values, dtype=torch.float64, device=self.device)
        self.all_reduce_in_place(total)
        return total.tolist()


def is_distributed() -> bool:
    return _HAS_DISTRIBUTED and dist.is_initialized()


def flag_on_any_shard(
    flag: torch.Tensor, weights: Sequence[torch.Tensor], ranks: TorchRanks
) -> torch.Tensor:
    """Whether it is set on any rank that holds a part of these weights.

    Under DDP each rank has the whole of the same gradients, and so no collective is made.
    """
    meshes = dict.fromkeys(getattr(weight, "device_mesh", None) for weight in weights)
    groups = [group for mesh in meshes if mesh is not None for group in mesh.get_all_groups()]
    is_fsdp1 = any(map(_internals.is_sharded_by_fsdp1, weights))
    if not groups and not is_fsdp1:
        return flag
    count = flag.to(ranks.device, torch.float32)  # The weights may be offloaded to the host.
    for group in groups:
        dist.all_reduce(count, group=group)
    if is_fsdp1:
        ranks.all_reduce_in_place(count)
    return (count > 0).to(flag.device)
