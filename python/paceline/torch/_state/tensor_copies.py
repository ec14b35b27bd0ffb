"""Copies of tensors in host memory, and putting those back in place.

A copy holds no tensor of the device, so it keeps none alive that an optimizer has since replaced.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline._state.copies import Copy, restored
from paceline.torch._ranks import TorchRanks
from paceline.torch._state.host_memory import Blocks, Cutter, HostMemory, Sizes
from paceline.torch._state.replicas import Part, Replicas, own_slice, slice_length
from paceline.torch._tensors import is_dense, is_made_of_tensors, stored_values

_BYTES_PER_INDEX = 8


@dataclass
class DenseCopy(Copy):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    ranks: TorchRanks | None  # If any, each of them has one slice, and all restore it together.
    pieces: list[Tensor] = field(default_factory=list)  # This rank's values, flat and in order.

    def restore(self, current: object) -> Tensor:
        values = self._values().view(self.shape)
        if isinstance(current, Tensor) and _can_be_filled(current, values):
            current.detach().copy_(values, non_blocking=current.is_cuda)
            return current
        return values.to(self.device, copy=True)

    def _values(self) -> Tensor:
        if self.ranks is None and len(self.pieces) == 1:
            return self.pieces[0]
        length = self.shape.numel()
        own_length = length if self.ranks is None else slice_length(length, self.ranks.size)
        own = torch.empty(own_length, dtype=self.dtype, device=self.device)
        start = 0
        for piece in self.pieces:
            own[start : start + len(piece)].copy_(piece, non_blocking=own.is_cuda)
            start += len(piece)
        if self.ranks is None:
            return own
        return self.ranks.all_gather(own.to(self.ranks.device))[:length]


@dataclass
class WholeCopy(Copy):
    """Of a sparse or a quantized tensor."""

    values: Tensor
    device: torch.device

    def restore(self, current: object) -> Tensor:
        return self.values.to(self.device, copy=True)


@dataclass
class SubclassCopy(Copy):
    """Of a tensor that is made of others."""

    parts: dict[str, object]
    rebuild: Callable[[dict[str, Any]], Tensor]

    def restore(self, current: object) -> object:
        current_parts = {name: getattr(current, name, None) for name in self.parts}
        parts = {name: restored(saved, current_parts[name]) for name, saved in self.parts.items()}
        is_in_place = all(parts[name] is current_parts[name] for name in parts)
        return current if is_in_place else self.rebuild(parts)


class _Need(NamedTuple):
    """The host memory for one dense copy."""

    nbytes: int  # On this rank.
    dtype: torch.dtype
    is_pinned: bool


class Storage(NamedTuple):
    """The memory of a snapshot's dense copies, which a later snapshot may take over."""

    blocks: Blocks
    needs: list[_Need]
    pieces: list[list[Tensor]]  # For each need. The copies hold these very lists.


class Copier:
    """Copies the tensors of one snapshot. `copy` only plans a dense one, and `finish` fills all.

    So a walk that is never finished measures a snapshot, and takes no memory.
    """

    def __init__(self, memory: HostMemory | None = None, replicas: Replicas | None = None) -> None:
        self.part: Part | None = None  # What is being copied, if it may be split among the ranks.
        self.split_tensors: dict[Part, list[Tensor]] = {}
        self.replicas = replicas
        self._memory = memory or HostMemory()
        self._dense: list[tuple[DenseCopy, Tensor]] = []  # Each with the tensor that it will copy.
        self._needs: list[_Need] = []
        self._whole: list[WholeCopy] = []
        self._pinned_bytes = 0
        self._plain_bytes = 0
        self._whole_bytes = 0

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes_for(self._sizes) + self._whole_bytes

    @property
    def _sizes(self) -> Sizes:
        return Sizes(self._pinned_bytes, self._plain_bytes)

    def copy(self, tensor: Tensor) -> Copy:
        if is_made_of_tensors(tensor):
            return self._copy_subclass(tensor)
        source = tensor.detach()
        if is_dense(source):
            return self._copy_dense(source)
        if source.is_quantized:
            self._whole_bytes += source.nbytes
        else:
            values = stored_values(source)
            self._whole_bytes += values.nbytes + _BYTES_PER_INDEX * source.ndim * len(values)
        self._whole.append(WholeCopy(source, source.device))
        return self._whole[-1]

    def expect(self, length: int, item_size: int, like: Tensor) -> None:
        """Count a tensor that will be made beside that one, and will be split if that is."""
        is_large = length >= like.numel()
        self._count(length, item_size, like, self._ranks_that_split(like) if is_large else None)

    def finish(self, reuse: Storage | None = None, most_bytes: float = math.inf) -> Storage:
        """On CUDA it only queues copies to pinned memory, which precede any later change."""
        if self.nbytes > most_bytes:
            raise MemoryError(f"a snapshot would take more than {most_bytes:,.0f} bytes")
        storage = reuse
        if storage is None or storage.needs != self._needs:
            storage = self._new_storage(reuse)
        for (copy, source), pieces in zip(self._dense, storage.pieces, strict=True):
            copy.pieces = pieces
            _fill(copy, source)
        for whole in self._whole:
            whole.values = whole.values.to("cpu", copy=True)
        return storage

    def _new_storage(self, old: Storage | None) -> Storage:
        blocks = Blocks()
        if old is not None:
            blocks = old.blocks
            for old_pieces in old.pieces:  # They would keep the blocks alive that are not reused.
                old_pieces.clear()
        self._memory.resize(blocks, self._sizes)

        pinned = Cutter(blocks.pinned)
        plain = Cutter(blocks.plain)
        pieces: list[list[Tensor]] = [[] for _ in self._needs]
        for index, need in sorted(enumerate(self._needs), key=_widest_and_largest_first):
            pieces[index] = (pinned if need.is_pinned else plain).cut(need.nbytes, need.dtype)
        return Storage(blocks, self._needs, pieces)

    def _copy_dense(self, source: Tensor) -> DenseCopy:
        ranks = self._ranks_that_split(source)
        if ranks is not None and self.part is not None:
            self.split_tensors.setdefault(self.part, []).append(source)
        copy = DenseCopy(source.shape, source.dtype, source.device, ranks)
        nbytes = self._count(source.numel(), source.element_size(), source, ranks)
        self._dense.append((copy, source))
        self._needs.append(_Need(nbytes, copy.dtype, source.is_cuda))
        return copy

    def _ranks_that_split(self, tensor: Tensor) -> TorchRanks | None:
        if self.replicas is None or self.part is None:
            return None
        return self.replicas.ranks_that_split(self.part, tensor)

    def _count(self, length: int, item_size: int, like: Tensor, ranks: TorchRanks | None) -> int:
        if ranks is not None:
            own = own_slice(length, ranks)
            length = own.stop - own.start
        nbytes = length * item_size
        if like.is_cuda:
            self._pinned_bytes += nbytes
        else:
            self._plain_bytes += nbytes
        return nbytes

    def _copy_subclass(self, tensor: Any) -> SubclassCopy:
        names, context = tensor.__tensor_flatten__()
        parts = {}
        for name in names:
            part = getattr(tensor, name)
            parts[name] = self.copy(part) if isinstance(part, Tensor) else part
        unflatten = type(tensor).__tensor_unflatten__
        size = tensor.size()
        stride = tensor.stride()
        return SubclassCopy(parts, lambda new_parts: unflatten(new_parts, context, size, stride))


def copy_at_once(tensor: Tensor) -> Copy:
    copier = Copier()
    copy = copier.copy(tensor)
    copier.finish()
    return copy


def _widest_and_largest_first(numbered: tuple[int, _Need]) -> tuple[int, int]:
    """In this order every copy is aligned for its dtype, and the large ones for a fast transfer."""
    _, need = numbered
    return -need.dtype.itemsize, -need.nbytes


def _fill(copy: DenseCopy, source: Tensor) -> None:
    if copy.ranks is None and len(copy.pieces) == 1:
        copy.pieces[0].view_as(source).copy_(source, non_blocking=source.is_cuda)
        return
    flat = source.reshape(-1)
    start = 0 if copy.ranks is None else own_slice(flat.numel(), copy.ranks).start
    for piece in copy.pieces:
        end = start + piece.numel()
        piece.copy_(flat[start:end], non_blocking=source.is_cuda)
        start = end


def _can_be_filled(tensor: Tensor, values: Tensor) -> bool:
    if tensor.is_inference() or not is_dense(tensor):
        return False
    if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
        return False
    # The elements of an expanded tensor share their memory.
    dimensions = zip(tensor.stride(), tensor.shape, strict=True)
    return not any(stride == 0 and size > 1 for stride, size in dimensions)
