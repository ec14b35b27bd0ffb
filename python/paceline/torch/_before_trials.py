"""A torch trainer as it was before `tune`'s trials, so that it can be put back after each."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from paceline._support.random_state import RandomState
from paceline.torch._groups import remembering_followers
from paceline.torch._host import TorchHost
from paceline.torch._optimizers import is_optimizer
from paceline.torch._weights import TorchWeights
from paceline.tuning._attributes import Attributes

_CHANGED_BY_TRAINING = torch.nn.Module, torch.amp.GradScaler, DataLoader, Dataset, Sampler


class BeforeTrials:
    """It covers the modules, optimizers, scalers and loaders that can be reached from `roots`."""

    def __init__(
        self,
        roots: Sequence[Any],
        opens: Callable[[Any], bool],
        *,
        holds_data: Callable[[Any], bool] = lambda _: False,
        with_frozen: bool = False,
    ) -> None:
        """`opens` is true of the trainer's own parts. Frozen weights are copied only if asked."""
        self._attributes = Attributes(
            roots,
            lambda each: (
                isinstance(each, _CHANGED_BY_TRAINING) or is_optimizer(each) or opens(each)
            ),
            shuffles=lambda owner: isinstance(owner, IterableDataset | Sampler),
        )
        found = self._attributes.values
        optimizers = [each for _, each in found if isinstance(each, torch.optim.Optimizer)]
        _check_optimizers(optimizers)
        models = [
            each
            for owner, each in found
            if isinstance(each, torch.nn.Module) and not isinstance(owner, torch.nn.Module)
        ]
        weights = {id(each): each for model in models for each in model.parameters()}
        buffers = {id(each): each for model in models for each in model.buffers()}
        if any(map(is_lazy, [*weights.values(), *buffers.values()])):
            raise ValueError("tune: the model has lazy weights. Run a batch through it first")
        # Such as a count, a scaler's scale, or a rate that is a tensor.
        others = [
            each
            for owner, each in found
            if type(each) is Tensor and each.is_leaf and id(each) not in buffers
            if not (isinstance(owner, Dataset) or holds_data(owner) or each.is_inference())
        ]
        self._weights = TorchWeights(optimizers, models, others + models * with_frozen, None)
        self._snapshot, self._random = self._weights.snapshot(), RandomState()
        self._settings = [(each, each.dtype, each.requires_grad) for each in weights.values()]
        self._forgetters = [remembering_followers(each) for each in optimizers]

    def restore(self) -> None:
        self._attributes.restore()
        for weight, dtype, requires_grad in self._settings:
            weight.grad = None
            if weight.dtype != dtype:  # A trainer may cast the model in place.
                weight.data = weight.data.to(dtype)
            weight.requires_grad_(requires_grad)
        self._weights.restore(self._snapshot)
        for forget in self._forgetters:
            forget()
        self._random.restore()


def check_can_start_again(name: str, data: object) -> None:
    if isinstance(data, Iterator) and not isinstance(data, Dataset):
        raise ValueError(
            f"tune: {name} is an iterator, which the trials would use up. Pass a DataLoader, or "
            "anything else that starts again when it is iterated"
        )


def _check_optimizers(optimizers: list[Any]) -> None:
    host = TorchHost()
    host.optimizers = optimizers
    if host.why_it_cannot_restore():
        raise ValueError("tune: this optimizer keeps its state where it cannot be put back")
