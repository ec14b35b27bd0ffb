"""Tensors as the adapters are given them: sharded ones, and losses."""

from typing import Any

from torch import Tensor

from paceline._support.arguments import is_number


def local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, or the tensor itself."""
    own: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return own


def single(name: str, value: Any) -> Tensor | float | None:
    if value is None:
        return None
    if not isinstance(value, Tensor):
        if not is_number(value):
            raise TypeError(f"{name} must be a tensor or a number, got {type(value).__name__}")
        return float(value)
    if value.numel() != 1 or value.is_complex():
        raise ValueError(
            f"{name} must be one real number, got a {value.dtype} tensor of shape "
            f"{tuple(value.shape)}. Reduce it first, as with .mean()"
        )
    loss: Any = value.detach() if value.requires_grad else value
    # A DTensor may be a partial sum. Where it is already whole, this makes no collective.
    return local(loss.full_tensor() if hasattr(loss, "full_tensor") else loss)
