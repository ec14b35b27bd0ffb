"""Copies of tensors in host memory, and putting those back in place.

A copy holds no tensor of the device, so it keeps none alive that an optimizer has since replaced.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline._state.copies import Copy, restored
from paceline.torch._tensors import is_made_of_tensors, stored_values

_BYTES_PER_INDEX = 8


@dataclass
class TensorCopy(Copy):
    values: Tensor
    device: torch.device

    def restore(self, current: object) -> Tensor:
        if isinstance(current, Tensor) and _can_be_filled(current, self.values):
            current.detach().copy_(self.values, non_blocking=current.is_cuda)
            return current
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


class _Layout(NamedTuple):
    """What a block of host memory must have in common with a copy, to be used for it."""

    shape: torch.Size
    dtype: torch.dtype
    is_pinned: bool


class Block(NamedTuple):
    """Host memory that holds the copy of one tensor."""

    layout: _Layout
    values: Tensor


class Copier:
    """Copies the tensors of one snapshot."""

    def __init__(
        self,
        reuse: Iterable[Block] = (),
        most_bytes: float = math.inf,
        *,
        only_measures: bool = False,
    ) -> None:
        """`reuse` is the memory of a snapshot that is no longer needed."""
        self.nbytes = 0
        self._most_bytes = most_bytes
        self._only_measures = only_measures
        self._used: list[Block] = []
        self._free: dict[_Layout, list[Tensor]] = {}
        for block in reuse:
            self._free.setdefault(block.layout, []).append(block.values)

    def copy(self, tensor: Tensor) -> Copy:
        if is_made_of_tensors(tensor):
            return self._copy_subclass(tensor)
        source = tensor.detach()
        if _is_dense(source):
            return self._copy_dense(source)
        if source.is_quantized:
            self._count(source.nbytes)
        else:
            values = stored_values(source)
            self._count(values.nbytes + _BYTES_PER_INDEX * source.ndim * len(values))
        held = source if self._only_measures else source.to("cpu", copy=True)
        return TensorCopy(held, source.device)

    def finish(self) -> list[Block]:
        """Free the memory that was not used again, and return the blocks that the copies are in."""
        self._free.clear()
        return self._used

    def _count(self, nbytes: int) -> None:
        self.nbytes += nbytes
        if self.nbytes > self._most_bytes:
            raise MemoryError(f"a snapshot would take more than {self._most_bytes:,.0f} bytes")

    def _copy_dense(self, source: Tensor) -> TensorCopy:
        """On CUDA it only queues a copy to pinned memory, which precedes any later change."""
        is_pinned = source.is_cuda
        self._count(pinned_size(source.nbytes) if is_pinned else source.nbytes)
        if self._only_measures:
            return TensorCopy(source, source.device)
        layout = _Layout(source.shape, source.dtype, is_pinned)
        free = self._free.get(layout)
        values = free.pop() if free else _allocate(source)
        self._used.append(Block(layout, values))
        values.copy_(source, non_blocking=is_pinned)
        return TensorCopy(values, source.device)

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


def pinned_size(nbytes: int) -> int:
    """torch's allocator of pinned memory rounds each block up to a power of two."""
    return 0 if nbytes == 0 else 1 << (nbytes - 1).bit_length()


def tensors_in(copy: object) -> list[Tensor]:
    """The host tensors that a tensor's copy is made of."""
    if isinstance(copy, SubclassCopy):
        return [tensor for part in copy.parts.values() for tensor in tensors_in(part)]
    return [copy.values] if isinstance(copy, TensorCopy) else []


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def _can_be_filled(tensor: Tensor, values: Tensor) -> bool:
    if tensor.is_inference() or not (_is_dense(tensor) and _is_dense(values)):
        return False
    if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
        return False
    # The elements of an expanded tensor share their memory.
    dimensions = zip(tensor.stride(), tensor.shape, strict=True)
    return not any(stride == 0 and size > 1 for stride, size in dimensions)


def _allocate(like: Tensor) -> Tensor:
    try:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
    except RuntimeError as error:
        raise MemoryError(str(error)) from error
