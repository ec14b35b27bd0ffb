"""Copies of a rank's own weights, buffers and optimizer state, in host memory."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from paceline.torch._tensors import local

# State that starts at 0, and so can be taken back to before the first update in place.
_STARTS_AT_ZERO = {
    "step",
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    "momentum_buffer",
    "square_avg",
}

_Place = tuple[Any, Any]  # Something that is indexed, and the index.


# By the id of the owner and the key, since an optimizer or a module may replace a tensor.
Snapshot = dict[tuple[int, Any], Any]


def _places(
    optimizers: Iterable[Any], model: torch.nn.Module | None
) -> Iterator[tuple[Any, _Place]]:
    """Each thing that training changes: a name that lasts, and where to find it now."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for index, weight in enumerate(group["params"]):
                yield (id(weight), None), (group["params"], index)
                state = optimizer.state.get(weight, {})
                yield from (((id(weight), key), (state, key)) for key in list(state))
    for module in () if model is None else model.modules():
        own = dict(module.named_buffers(recurse=False))
        yield from (((id(module), name), (own, name)) for name in own)


def size_in_bytes(optimizers: Iterable[Any], model: torch.nn.Module | None) -> int:
    values = (owner[key] for _, (owner, key) in _places(optimizers, model))
    return sum(local(value).nbytes for value in values if isinstance(value, Tensor))


@torch.no_grad()
def take(
    optimizers: Iterable[Any], model: torch.nn.Module | None, old: Snapshot | None
) -> Snapshot:
    """On CUDA it only queues copies to pinned memory, which precede any later change."""
    values: Snapshot = {}
    for name, (owner, key) in _places(optimizers, model):
        if not isinstance(owner[key], Tensor):
            values[name] = copy.deepcopy(owner[key])
            continue
        source, held = local(owner[key]), (old or {}).get(name)
        if not isinstance(held, Tensor) or (held.shape, held.dtype) != (source.shape, source.dtype):
            held = torch.empty_like(source, device="cpu", pin_memory=source.is_cuda)
        values[name] = held.copy_(source, non_blocking=source.is_cuda)
    return values


@torch.no_grad()
def restore(optimizers: list[Any], model: torch.nn.Module | None, snapshot: Snapshot) -> None:
    for name, (owner, key) in _places(optimizers, model):
        if name not in snapshot:
            continue
        if isinstance(held := snapshot[name], Tensor) and isinstance(owner[key], Tensor):
            target = local(owner[key])
            target.copy_(held, non_blocking=target.is_cuda)
        else:
            owner[key] = copy.deepcopy(held)
    for optimizer in optimizers:
        for weight, state in list(optimizer.state.items()):
            if not any((id(weight), key) in snapshot for key in state):
                _unstart(state)


def _unstart(state: dict[str, Any]) -> None:
    if all(key in _STARTS_AT_ZERO and isinstance(state[key], Tensor) for key in state):
        for value in state.values():
            local(value).zero_()
    else:
        state.clear()  # The optimizer makes it anew.
