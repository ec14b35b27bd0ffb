"""Copies in host memory of tensors and of whatever holds them, and putting those back in place.

A copy holds no tensor of the device, so it keeps none alive that an optimizer has since replaced.
"""

import collections
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.torch._optimizers import is_optimizer


class Same(NamedTuple):
    """What does not change in place, or is copied elsewhere."""

    value: Any


class TensorCopy(NamedTuple):
    values: Tensor
    device: torch.device


class SubclassCopy(NamedTuple):
    """Of a tensor that is made of others, as a DTensor and torchao's low-bit states are."""

    parts: dict[str, Any]
    rebuild: Callable[[dict[str, Any]], Tensor]


class DictCopy(NamedTuple):
    items: dict[Any, Any]


class SequenceCopy(NamedTuple):
    kind: Any
    items: list[Any]


class ObjectCopy(NamedTuple):
    owner: Any
    attributes: DictCopy


class Copier:
    """Makes the copies of one snapshot. With `measures`, it only adds up their `size`."""

    def __init__(self, reuse: Iterable[Tensor] = (), *, measures: bool = False) -> None:
        self._measures, self.size = measures, 0
        self.buffers: list[Tensor] = []
        self._free: dict[object, list[Tensor]] = {}
        for each in reuse:
            self._free.setdefault((each.shape, each.dtype, each.is_pinned()), []).append(each)
        self._seen: dict[int, Any] = {}  # The values keep the ids from being used again.

    def leave_out(self, things: Iterable[Any]) -> None:
        self._seen.update((id(each), each) for each in things)

    def copy(self, value: Any, *, opens_objects: bool = False) -> Any:
        """Without `opens_objects`, only an object that holds a tensor is looked into."""
        if isinstance(value, int | float | str | None) or id(value) in self._seen:
            return Same(value)
        if not isinstance(value, tuple):
            self._seen[id(value)] = value
        if isinstance(value, Tensor):
            return self.copy_tensor(value)
        if isinstance(value, dict):
            return DictCopy(
                {k: self.copy(v, opens_objects=opens_objects) for k, v in value.items()}
            )
        if type(value) in (list, tuple, set, collections.deque):
            items = [self.copy(each, opens_objects=opens_objects) for each in value]
            return SequenceCopy(type(value), items)
        if isinstance(value, np.ndarray):
            return value.copy()
        if _is_helper(value) and (opens_objects or any(map(holds_tensors, vars(value).values()))):
            return ObjectCopy(value, self.copy(vars(value), opens_objects=opens_objects))
        return Same(value)

    def copy_tensor(self, tensor: Any) -> TensorCopy | SubclassCopy:
        """On CUDA it only queues a copy to pinned memory, which precedes any later change."""
        if hasattr(tensor, "__tensor_flatten__"):
            names, context = tensor.__tensor_flatten__()
            parts = {name: self.copy_part(getattr(tensor, name)) for name in names}
            unflatten, layout = type(tensor).__tensor_unflatten__, (tensor.size(), tensor.stride())
            return SubclassCopy(parts, lambda inner: unflatten(inner, context, *layout))
        source = tensor.detach()
        if source.layout != torch.strided:
            stored = source._values() if source.is_sparse else source.values()
            self.size += stored.nbytes + 8 * source.ndim * len(stored)
            return TensorCopy(
                source if self._measures else source.to("cpu", copy=True), source.device
            )
        is_pinned = source.is_cuda
        self.size += pinned_size(source.nbytes) if is_pinned else source.nbytes
        if self._measures:
            return TensorCopy(source, source.device)
        free = self._free.get((source.shape, source.dtype, is_pinned))
        self.buffers.append(held := free.pop() if free else _allocate(source))
        return TensorCopy(held.copy_(source, non_blocking=is_pinned), source.device)

    def copy_part(self, part: Any) -> Any:
        return self.copy_tensor(part) if isinstance(part, Tensor) else Same(part)


def pinned_size(size: int) -> int:
    """torch's allocator of pinned memory rounds each block up to a power of two."""
    return size and 1 << (size - 1).bit_length()


def holds_tensors(value: Any) -> bool:
    many = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    )
    return any(isinstance(each, Tensor) for each in many)


def tensors_in(copy: Any) -> list[Tensor]:
    """Those that a tensor's copy is made of."""
    if isinstance(copy, SubclassCopy):
        return [each for part in copy.parts.values() for each in tensors_in(part)]
    return [copy.values] if isinstance(copy, TensorCopy) else []


def put_back(copy: Any, current: Any) -> Any:
    """Returns what `current` was when it was copied, which where possible is `current` itself."""
    match copy:
        case Same(value):
            return value
        case TensorCopy(values, device):
            return current if _fill(current, values) else values.to(device, copy=True)
        case SubclassCopy(parts, rebuild):
            held = {name: getattr(current, name, None) for name in parts}
            inner = {name: put_back(part, held[name]) for name, part in parts.items()}
            return current if all(inner[name] is held[name] for name in parts) else rebuild(inner)
        case DictCopy(items):
            current = current if isinstance(current, dict) else {}
            for key in [key for key in current if key not in items]:
                del current[key]
            for key, item in items.items():
                current[key] = put_back(item, current.get(key))
            return current
        case SequenceCopy(kind, items):
            old = [*(current if type(current) is kind else ()), *[None] * len(items)]
            restored = [put_back(item, each) for item, each in zip(items, old, strict=False)]
            if type(current) is not kind or kind is tuple:
                return kind(restored)
            current.clear()
            (current.update if kind is set else current.extend)(restored)
            return current
        case ObjectCopy(owner, attributes):
            put_back(attributes, vars(owner))
            return owner
    return copy.copy()


def _fill(tensor: Any, values: Tensor) -> bool:
    if not isinstance(tensor, Tensor) or tensor.is_inference() or tensor.layout != torch.strided:
        return False
    if (tensor.shape, tensor.dtype, tensor.layout) != (values.shape, values.dtype, values.layout):
        return False
    if any(
        stride == 0 < size - 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
    ):
        return False  # It is expanded, and its elements share their memory.
    tensor.detach().copy_(values, non_blocking=tensor.is_cuda)
    return True


def _allocate(like: Tensor) -> Tensor:
    try:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
    except RuntimeError as error:
        raise MemoryError(str(error)) from error


def _is_helper(value: object) -> bool:
    """Whether it is a plain object with attributes, such as a projector in an optimizer's state."""
    is_other = (
        callable(value) or is_optimizer(value) or type(value).__module__ in ("builtins", "enum")
    )
    return hasattr(value, "__dict__") and not is_other
