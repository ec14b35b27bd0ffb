"""Finding what several ranks hold alike, so that each need copy only a slice of it.

No wrapper is asked, since a program may average its gradients by hand, or let its ranks drift
apart. The ranks compare checksums instead, on their devices and at every snapshot. If some
differ, that snapshot is taken again, and each rank keeps those tensors whole from then on. Replicas
in a pipeline, or in FSDP1's hybrid sharding, are not found, and so each rank keeps its own copy.
"""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline._support.ranks import all_gather
from paceline.torch._optimizers import weights_in
from paceline.torch._ranks import TorchRanks
from paceline.torch._tensors import is_dense, is_made_of_tensors, norm_of, norm_of_norms

LEAST_BYTES_SPLIT = 2**14  # A smaller tensor is not worth a collective.
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)


class Part(NamedTuple):
    """What is compared as one: a weight, or all that the optimizers keep for it."""

    weight_id: int
    is_optimizer_state: bool


TensorsByPart = Mapping[Part, Sequence[Tensor]]


def slice_length(length: int, rank_count: int) -> int:
    """That of each rank's slice of a flat tensor. The last ranks' may be cut short."""
    return math.ceil(length / rank_count)


def own_slice(length: int, ranks: TorchRanks) -> slice:
    step = slice_length(length, ranks.size)
    return slice(min(ranks.index * step, length), min((ranks.index + 1) * step, length))


class _Group(NamedTuple):
    ranks: TorchRanks
    parts: list[Part]  # Those that they hold alike, in the same order on each.


class Replicas:
    """Every rank must make the same calls, but for `ranks_that_split`."""

    def __init__(
        self, weights: Iterable[Tensor], optimizers: Sequence[Optimizer], ranks: TorchRanks
    ) -> None:
        """It takes these weights to be alike, until `forget_differing`."""
        self._groups = _candidate_groups(weights, ranks)
        self._ranks_by_part: dict[Part, TorchRanks] = {}
        # Under ZeRO, only one rank's inner optimizer has a weight, and so will have its state.
        optimizer_counts = collections.Counter(map(id, weights_in(optimizers)))
        for group in self._groups:
            counts = [
                optimizer_counts[part.weight_id] if part.is_optimizer_state else 0
                for part in group.parts
            ]
            _forget(group, _differences(_to_device(counts, group.ranks), group.ranks))
        self._index_parts()

    def ranks_that_split(self, part: Part, tensor: Tensor) -> TorchRanks | None:
        """Those among which this tensor of that part is split, or None if each rank copies it."""
        ranks = self._ranks_by_part.get(part)
        if ranks is None or is_made_of_tensors(tensor) or not is_dense(tensor):
            return None
        is_large = tensor.nbytes >= LEAST_BYTES_SPLIT
        return ranks if is_large and tensor.device == ranks.device else None

    def forget_differing(self, tensors: TensorsByPart) -> None:
        """It waits for the device. A part that has differed once is never split again."""
        for group in self._groups:
            _forget(group, _differences(_checksums(group, tensors), group.ranks))
        self._index_parts()

    def differ(self, tensors: TensorsByPart) -> list[Tensor]:
        """Flags on the device, of which one is set if a snapshot's tensors differ between ranks.

        Every value is read, since a restore would give all ranks the same value where one differs.
        """
        return [
            _differences(_checksums(group, tensors), group.ranks).any() for group in self._groups
        ]

    def norms_of(self, weights: Mapping[int, Tensor]) -> list[Tensor]:
        """Norms whose own norm is that of these weights, by id. Each rank reads only its slices."""
        whole = []
        slices: dict[TorchRanks, list[Tensor]] = {group.ranks: [] for group in self._groups}
        for key, weight in weights.items():
            ranks = self.ranks_that_split(Part(key, False), weight)
            if ranks is None:
                whole.append(norm_of(weight))
            else:
                slices[ranks].append(norm_of(weight.reshape(-1)[own_slice(weight.numel(), ranks)]))
        for ranks, norms in slices.items():
            square = norm_of_norms(norms, ranks.device).square().reshape(1)
            ranks.all_reduce_in_place(square)
            whole.append(square.sqrt().reshape(()))
        return whole

    def _index_parts(self) -> None:
        self._groups = [group for group in self._groups if group.parts]
        self._ranks_by_part = {part: group.ranks for group in self._groups for part in group.parts}


def _candidate_groups(weights: Iterable[Tensor], ranks: TorchRanks) -> list[_Group]:
    """A plain weight may be alike on all ranks, and a DTensor along one dimension of its mesh."""
    everyone = _Group(ranks, [])
    by_process_group: dict[object, _Group | None] = {}
    for weight in weights:
        group: _Group | None = everyone
        if hasattr(weight, "device_mesh"):
            process_group = _replicating_group(weight)
            if process_group not in by_process_group:
                subgroup = None if process_group is None else ranks.subgroup(process_group)
                by_process_group[process_group] = None if subgroup is None else _Group(subgroup, [])
            group = by_process_group[process_group]
        if group is not None:
            group.parts.extend([Part(id(weight), False), Part(id(weight), True)])
    groups = [everyone, *filter(None, by_process_group.values())]
    # The stages of a pipeline have different numbers of weights.
    return [group for group in groups if _may_be_alike(group)]


def _may_be_alike(group: _Group) -> bool:
    if group.ranks.size == 1:
        return False
    return len(set(all_gather(group.ranks, len(group.parts)))) == 1 and bool(group.parts)


def _replicating_group(weight: Any) -> "torch.distributed.ProcessGroup | None":
    """The largest group of ranks that hold the same shard of a DTensor."""
    mesh = weight.device_mesh
    dimensions = [index for index, place in enumerate(weight.placements) if place.is_replicate()]
    return mesh.get_group(max(dimensions, key=mesh.size)) if dimensions else None


def _forget(group: _Group, differences: Tensor) -> None:
    flags = zip(group.parts, differences.tolist(), strict=True)
    group.parts[:] = [part for part, differs in flags if not differs]


def _differences(numbers: Tensor, ranks: TorchRanks) -> Tensor:
    """For each integer, whether it differs between the ranks."""
    # The largest of the complements is the complement of the smallest.
    extremes = torch.stack([numbers, ~numbers])
    ranks.all_reduce_max_in_place(extremes)
    return extremes[0] != ~extremes[1]


def _checksums(group: _Group, tensors: TensorsByPart) -> Tensor:
    """One for each part: of its tensors' sizes, their bits and their order.

    Integers wrap round, so their sums do not depend on the order in which a device adds them.
    """
    sizes = []
    all_bytes = []
    part_indices = []
    factors: list[int] = []  # Odd, and different for each tensor of a part.
    for index, part in enumerate(group.parts):
        own = tensors.get(part, ())
        sizes.append(hash(tuple(tensor.nbytes for tensor in own)))
        all_bytes += [tensor.reshape(-1).view(torch.uint8) for tensor in own]
        part_indices += [index] * len(own)
        factors += range(1, 2 * len(own), 2)
    ranks = group.ranks
    checksums = _to_device(sizes, ranks)
    if not all_bytes:
        return checksums
    weighted = _sums_of_bits(all_bytes) * _to_device(factors, ranks)
    return checksums.index_add_(0, _to_device(part_indices, ranks), weighted)


def _sums_of_bits(all_bytes: Sequence[Tensor]) -> Tensor:
    sums = []
    for raw in all_bytes:
        alignment = math.gcd(int(raw.storage_offset()), raw.numel())
        integer = next(kind for kind in _INTEGERS if alignment % kind.itemsize == 0)
        sums.append(raw.view(integer).sum(dtype=integer).long())
    return torch.stack(sums)


def _to_device(numbers: list[int], ranks: TorchRanks) -> Tensor:
    on_host = torch.tensor(numbers, device="cpu", pin_memory=ranks.device.type == "cuda")
    return on_host.to(ranks.device, non_blocking=True)
