"""Checking gradients and zeroing them, on their device and with no read from it."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from paceline.torch import _internals
from paceline.torch._tensors import local

_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Gradients:
    """This rank's part of some weights' gradients."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        # Tensors of one device and one dtype can be given to one kernel.
        self._by_kind: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for weight in weights:
            gradient = weight.grad
            if gradient is not None:
                values = _dense_values(gradient)
                self._by_kind.setdefault((values.device, values.dtype), []).append(values)

    def are_non_finite(self, device: torch.device) -> Tensor:
        """A flag on that device. It tests the squared norm, which must fit in Adam's moments."""
        flags = [
            _is_squared_norm_non_finite(tensors).to(device, non_blocking=device.type != "cpu")
            for tensors in self._by_kind.values()
        ]
        if not flags:
            return torch.zeros((), dtype=torch.bool, device=device)
        return functools.reduce(torch.logical_or, flags)

    def zero_if(self, flag: Tensor) -> None:
        """NaN times 0 is NaN, so their bits are multiplied, as integers."""
        for (device, _), tensors in self._by_kind.items():
            reals = [torch.view_as_real(part) if part.is_complex() else part for part in tensors]
            integer = _INTEGERS_BY_SIZE[reals[0].element_size()]
            keep = flag.logical_not().to(device, integer)
            _internals.multiply_all([real.view(integer) for real in reals], keep)


def _dense_values(gradient: Tensor) -> Tensor:
    if type(gradient) is not Tensor:
        gradient = local(gradient)
    if gradient.layout is torch.strided:
        return gradient
    return _internals.values_of_sparse(gradient)


def _is_squared_norm_non_finite(tensors: Sequence[Tensor]) -> Tensor:
    # The norm of sound float16 gradients may itself be too large for float16.
    dtype = torch.float32 if tensors[0].dtype is torch.float16 else None
    norms = torch.stack(_internals.norms_of(tensors, dtype))
    return norms.square().sum().isfinite().logical_not()
