"""How far the walker goes in torch's objects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from paceline._driver.adapter import Adapter
from paceline._state.copies import Copy
from paceline._state.objects import AttributePolicy, Policy
from paceline.torch import _internals
from paceline.torch._optimizers import is_optimizer, items_in
from paceline.torch._state.tensor_copies import Copier

_DATA = (DataLoader, Dataset, Sampler)


class StatePolicy(Policy):
    """For state that an object has declared: tensors, containers, and helpers that hold tensors."""

    def __init__(self, copier: Copier, *, opens_every_helper: bool = False) -> None:
        self._copier = copier
        self._opens_every_helper = opens_every_helper

    def copy_array(self, owner: object, value: object) -> Copy | None:
        if isinstance(value, Tensor):
            return None if value.is_meta else self._copier.copy(value)
        return super().copy_array(owner, value)

    def opens(self, owner: object, value: object) -> bool:
        if not _is_helper(value):
            return False
        return self._opens_every_helper or any(map(holds_tensors, vars(value).values()))


@dataclass
class TrainerParts:
    """What a trial of `tune` changes besides the model and the optimizers."""

    roots: Sequence[object]
    is_part: Callable[[object], bool] = lambda value: False  # True of more of the trainer's parts.
    holds_data: Callable[[object], bool] = lambda value: False  # Its arrays are not copied.
    changes_frozen_weights: bool = False


class ObjectPolicy(AttributePolicy):
    """For the Python attributes of modules, optimizers and scalers, and of a trainer if given."""

    def __init__(
        self, copier: Copier, roots: Sequence[object], trainer: TrainerParts | None
    ) -> None:
        self._copier = copier
        self._root_ids = {id(root) for root in roots}
        self._trainer = trainer

    def copy_array(self, owner: object, value: object) -> Copy | None:
        if isinstance(value, Tensor):
            is_copied = not self._holds_data(owner) and _can_change_in_place(value)
            return self._copier.copy(value) if is_copied else None
        # An iterable data set may shuffle an array of indices.
        if self._holds_data(owner) and not isinstance(owner, IterableDataset):
            return None
        return super().copy_array(owner, value)

    def asks(self, owner: object, value: object) -> bool:
        """Such as an average of the weights. A scheduler's place is not the model's state."""
        if not (isinstance(owner, Module) or is_optimizer(owner)):
            return False
        return not (self.opens(owner, value) or isinstance(value, (LRScheduler, Adapter, *_DATA)))

    def opens(self, owner: object, value: object) -> bool:
        if id(value) in self._root_ids or isinstance(value, Module | torch.amp.GradScaler):
            return True
        if self._trainer is not None and (isinstance(value, _DATA) or self._trainer.is_part(value)):
            return True
        return is_optimizer(value) or (isinstance(owner, Module) and _is_plain_record(value))

    def covers(self, owner: object, name: str) -> bool:
        # After a branch, a CUDA graph may still write to the state that the branch has made. So
        # optimizer_copies.py resets that in place. A trial's state is removed.
        if name == "state" and self._trainer is None and is_optimizer(owner):
            return False
        return _internals.is_restorable_attribute(owner, name)

    def _holds_data(self, owner: object) -> bool:
        if owner is None or isinstance(owner, DataLoader | Dataset):
            return True
        return self._trainer is not None and self._trainer.holds_data(owner)


def holds_tensors(value: object) -> bool:
    return any(isinstance(item, Tensor) for item in items_in(value))


def _is_plain_record(value: object) -> bool:
    return isinstance(value, SimpleNamespace) or (
        is_dataclass(value) and not isinstance(value, type)
    )


def _is_helper(value: object) -> bool:
    """Whether it is a plain object with attributes, such as a projector in an optimizer's state."""
    if callable(value) or isinstance(value, Tensor) or is_optimizer(value):
        return False
    return type(value).__module__ not in ("builtins", "enum")


def _can_change_in_place(tensor: Tensor) -> bool:
    """False for a weight, which is copied elsewhere, and for what has no values of its own."""
    if isinstance(tensor, torch.nn.Parameter) or torch.nn.parameter.is_lazy(tensor):
        return False
    if not tensor.is_leaf or tensor.is_inference() or tensor.is_meta or tensor.is_nested:
        return False
    if type(tensor) is Tensor and tensor.layout == torch.strided:
        return tensor.untyped_storage().nbytes() > 0  # FSDP frees the memory under its views.
    return True
