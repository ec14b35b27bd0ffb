"""Copying and restoring all that an optimizer's updates change, wherever it keeps that.

Its `state_dict()` is not enough. Many optimizers keep running values in attributes that it leaves
out, and `load_state_dict` replaces the tensors that a compiled step or a CUDA graph writes to.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from paceline._driver.extra_keys import Group
from paceline._state.copies import Copy, restore_items, restored
from paceline._state.objects import Walker
from paceline.torch import _internals
from paceline.torch._optimizers import constructor_defaults, weights_in, with_nested
from paceline.torch._record import RECORD_ATTRIBUTE
from paceline.torch._state.policies import StatePolicy, holds_tensors
from paceline.torch._state.replicas import Part
from paceline.torch._state.tensor_copies import Copier
from paceline.torch._tensors import local

_NOT_RUNNING_ATTRIBUTES = {"state", "param_groups", "defaults", RECORD_ATTRIBUTE}
_NOT_RUNNING_KEYS = {"params", "param_names", "lr", "initial_lr", "swa_lr"}  # SWALR adds the last.

GroupCopies = dict[int, dict[str, Copy]]  # By the id of each group's first weight.


class OptimizerCopy(NamedTuple):
    state: dict[object, Copy]  # By weight, for those that had any.
    groups: GroupCopies
    attributes: dict[str, Copy]


def copy_optimizer(optimizer: Optimizer, walker: Walker, copier: Copier) -> OptimizerCopy:
    state_policy = StatePolicy(copier, opens_every_helper=True)
    states = _state_of(optimizer)
    # In the order of the weights, so that all ranks restore what they split in the same order.
    keys = dict.fromkeys([*weights_in([optimizer]), *states])
    state: dict[object, Copy] = {}
    for key in keys:
        value = states.get(key, {})
        if not (isinstance(value, dict) and not value):
            copier.part = Part(id(key), is_optimizer_state=True)
            state[key] = walker.copy(value, state_policy)
    copier.part = None
    groups = copy_groups(optimizer, walker, copier)
    attributes = _copy_items(_running_attributes(optimizer), walker, copier)
    return OptimizerCopy(state, groups, attributes)


def expect_state(optimizer: Optimizer, copier: Copier) -> None:
    """Count the state that it will make for the weights that it has not yet updated."""
    if len(with_nested([optimizer])) > 1:  # The optimizers inside it will.
        return
    states = _state_of(optimizer)
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.requires_grad and not states.get(weight):
                own = local(weight)
                copier.part = Part(id(weight), is_optimizer_state=True)
                for tensor in _expected_state(optimizer, group, own):
                    copier.expect(tensor.numel(), tensor.element_size(), own)
    copier.part = None


def _expected_state(optimizer: Optimizer, group: Group, weight: Tensor) -> list[Tensor]:
    """Tensors with no memory. Only torch's own optimizers can be asked without a step."""
    stand_in = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    if isinstance(optimizer, SGD):
        return [stand_in] if group.get("momentum") else []
    settings = {**group, "fused": False, "foreach": False}  # These would check its device.
    state = _internals.initial_parameter_state(optimizer, settings, stand_in)
    tensors = [value for value in state.values() if isinstance(value, Tensor)]
    return tensors or [stand_in, stand_in]  # Most keep two moments, as Adam does.


def copy_groups(optimizer: Optimizer, walker: Walker, copier: Copier) -> GroupCopies:
    return {
        _id_of(group): _copy_items(_running_values(optimizer, group), walker, copier)
        for group in optimizer.param_groups
    }


def restore_optimizer(optimizer: Optimizer, copy: OptimizerCopy, later_groups: GroupCopies) -> None:
    """`later_groups` has those that were added since the copy, as they were when they were."""
    states = _state_of(optimizer)
    for group in optimizer.param_groups:
        saved_group = copy.groups.get(_id_of(group), later_groups.get(_id_of(group)))
        if saved_group is not None:
            restore_items(group, saved_group, removable=_running_values(optimizer, group))
        for weight in group["params"]:
            if weight not in copy.state and states.get(weight):
                reset_parameter_state(optimizer, group, weight)
    for key, saved in copy.state.items():
        states[key] = restored(saved, states.get(key))
    # Any other new attribute is an object that the program has attached.
    made_by_updates = [
        name
        for name, value in _running_attributes(optimizer).items()
        if isinstance(value, int | float) or holds_tensors(value)
    ]
    restore_items(vars(optimizer), copy.attributes, removable=made_by_updates)


def reset_parameter_state(optimizer: Optimizer, group: Group, weight: Tensor) -> None:
    """Take one weight's state back to before its first update.

    A CUDA graph writes to the same tensors for ever, so they are reset in place if that is exact.
    Otherwise the state is emptied, and the optimizer makes it anew.
    """
    state = optimizer.state[weight]
    momentum = state.get("momentum_buffer") if len(state) == 1 else None
    if type(momentum) is not Tensor or momentum.is_sparse:
        momentum = None
    if momentum is not None and group.get("dampening") == 0:
        momentum.zero_()
        return
    initial = _internals.initial_parameter_state(optimizer, group, weight)
    has_only_tensors = all(isinstance(value, Tensor) for value in state.values())
    if has_only_tensors and initial.keys() == state.keys():
        for key, value in initial.items():
            state[key].copy_(value)
        return
    if momentum is not None and momentum.is_cuda:  # A graph must not write to freed memory.
        vars(weight)["_paceline_momentum"] = momentum.zero_()
    state.clear()


def _copy_items(items: Mapping[str, object], walker: Walker, copier: Copier) -> dict[str, Copy]:
    policy = StatePolicy(copier)
    return {name: walker.copy(value, policy) for name, value in items.items()}


def _state_of(optimizer: Optimizer) -> dict[object, Any]:
    state = vars(optimizer).get("state")
    return state if isinstance(state, dict) else {}


def _id_of(group: Group) -> int:
    return id(next(iter(group["params"]), None))


def _running_values(optimizer: Optimizer, group: Group) -> dict[str, object]:
    """What the constructor takes is a setting, which the program may have changed on purpose."""
    if type(optimizer).__module__.startswith("torch.optim."):
        return {}  # These keep no running values in a group, so any other key is the program's.
    settings = constructor_defaults(optimizer)
    return {
        key: value
        for key, value in group.items()
        if key not in settings and key not in _NOT_RUNNING_KEYS
    }


def _running_attributes(optimizer: Optimizer) -> dict[str, object]:
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in _NOT_RUNNING_ATTRIBUTES
        and not _internals.is_temporary_attribute(name)
        and "hook" not in name
        and not callable(value)
    }
