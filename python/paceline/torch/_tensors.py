"""Tensors as the adapters are given them: sharded ones, and losses."""

from typing import Any

from torch import Tensor

from paceline._support.arguments import check_one_element, to_optional_float


def local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, or the tensor itself."""
    own: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return own


def to_scalar(name: str, value: Any) -> Tensor | float | None:
    if not isinstance(value, Tensor):
        return to_optional_float(name, value)
    check_one_element(name, value.shape)
    if value.is_complex():
        raise ValueError(f"{name} must be one real number, got a {value.dtype} tensor")
    loss: Any = value.detach() if value.requires_grad else value
    # A DTensor may be a partial sum. Where it is already whole, this makes no collective.
    return local(loss.full_tensor() if hasattr(loss, "full_tensor") else loss).reshape(())
