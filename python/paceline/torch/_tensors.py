"""Reading tensors of every kind: losses, and weights that may be sharded or sparse."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from paceline._support.arguments import check_one_element, to_optional_float

Key = TypeVar("Key")

# Their operations are traced, and each new trace is compiled.
LAZY_DEVICES = ("xla", "lazy")


def to_scalar(name: str, value: object) -> Tensor | float | None:
    """A loss or a metric, as a plain tensor with no dimensions if it was a tensor."""
    if not isinstance(value, Tensor):
        return to_optional_float(name, value)
    check_one_element(name, value.shape)
    if value.is_complex():
        raise ValueError(f"{name} must be one real number, got a {value.dtype} tensor")
    scalar = value.detach() if value.requires_grad else value
    # A DTensor may be a partial sum. Where it is already whole, this makes no collective.
    if hasattr(scalar, "full_tensor"):
        scalar = scalar.full_tensor()
    return local(scalar).reshape(())


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or the tensor itself."""
    own: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return own


def is_made_of_tensors(tensor: Tensor) -> bool:
    """As a DTensor and torchao's low-bit tensors are."""
    return hasattr(tensor, "__tensor_flatten__")


def is_on_lazy_device(tensor: Tensor) -> bool:
    return tensor.device.type in LAZY_DEVICES


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def stored_values(tensor: Tensor) -> Tensor:
    """The numbers that this rank holds for it: a shard's own, or a sparse tensor's non-zeros."""
    own = local(tensor).detach()
    if own.layout == torch.strided:
        return own
    return own.coalesce().values() if own.is_sparse else own.values()


def has_nan(tensor: Tensor) -> bool:
    """It waits for the device."""
    if tensor.is_meta or not tensor.is_floating_point():
        return False
    return bool(stored_values(tensor).isnan().any())


def norm_of(tensor: Tensor) -> Tensor:
    """The Euclidean norm of this rank's part, on its device. It is 0 for a quantized tensor."""
    values = stored_values(tensor)
    if not (values.is_floating_point() or values.is_complex()) or is_made_of_tensors(values):
        return torch.zeros(())
    if values.element_size() == 1:
        values = values.float()
    dtype = torch.float32 if values.element_size() == 2 else None  # Half precision would overflow.
    norm: Tensor = torch.linalg.vector_norm(values, dtype=dtype)
    return norm


def norm_of_norms(norms: Sequence[Tensor], device: torch.device) -> Tensor:
    """It is put on that device, and waits for none unless that is the CPU."""
    by_kind: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for norm in norms:
        by_kind.setdefault((norm.device, norm.dtype), []).append(norm)
    parts = [
        torch.stack(alike).float().to(device, non_blocking=device.type != "cpu")
        for alike in by_kind.values()
    ]
    return norm_of(torch.cat(parts)) if parts else torch.zeros((), device=device)


def read_together(scalars: Mapping[Key, Tensor]) -> dict[Key, float]:
    """With one wait for each device."""
    values: dict[Key, float] = {}
    for device in {scalar.device for scalar in scalars.values()}:
        keys = [key for key, scalar in scalars.items() if scalar.device == device]
        stacked = torch.stack([scalars[key].float() for key in keys])
        values.update(zip(keys, stacked.tolist(), strict=True))
    return values
