"""Copying and restoring all that an optimizer's updates change, wherever it keeps that."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.torch._copies import Copier, DictCopy, holds_tensors, put_back
from paceline.torch._optimizers import arguments_of

# ZeRO gathers `_all_state_dicts` to save it, and a scaler lends the last two for one update.
_NOT_STATE = {"state", "param_groups", "defaults", "_all_state_dicts", "grad_scale", "found_inf"}
_NOT_GROUP_STATE = {"params", "param_names", "lr", "initial_lr", "swa_lr"}  # SWALR adds the last.


class OptimizerCopy(NamedTuple):
    state: dict[Any, Any]  # By weight.
    groups: dict[int, DictCopy]  # By the id of each one's first weight.
    attributes: DictCopy


def copy_optimizer(optimizer: Any, copier: Copier) -> OptimizerCopy:
    states = _state_of(optimizer)
    return OptimizerCopy(
        {key: copier.copy(each, opens_objects=True) for key, each in states.items()},
        copy_groups(optimizer, copier),
        DictCopy({name: copier.copy(each) for name, each in _attributes_of(optimizer).items()}),
    )


def copy_groups(optimizer: Any, copier: Copier) -> dict[int, DictCopy]:
    return {
        _name_of(group): DictCopy(
            {k: copier.copy(v) for k, v in _state_in(optimizer, group).items()}
        )
        for group in optimizer.param_groups
    }


def restore_optimizer(
    optimizer: Any, copy: OptimizerCopy, later_groups: dict[int, DictCopy]
) -> None:
    """`later_groups` has those that were added since the copy, as they were then."""
    states = _state_of(optimizer)
    for group in optimizer.param_groups:
        if held := copy.groups.get(_name_of(group)) or later_groups.get(_name_of(group)):
            _put_back_into(group, _state_in(optimizer, group), held)
        for weight in group["params"]:
            if _is_empty(copy.state.get(weight)) and states.get(weight):
                _unstart(optimizer, group, weight)
    for key, held in copy.state.items():
        if not _is_empty(held):
            states[key] = put_back(held, states.get(key))
    # An object that the program has attached since is no state of the optimizer's.
    own = {
        name: each
        for name, each in _attributes_of(optimizer).items()
        if name in copy.attributes.items or isinstance(each, int | float) or holds_tensors(each)
    }
    _put_back_into(vars(optimizer), own, copy.attributes)


def _is_empty(copy: Any) -> bool:
    return copy is None or (isinstance(copy, DictCopy) and not copy.items)


def _put_back_into(owner: dict[str, Any], part: dict[str, Any], copy: DictCopy) -> None:
    for name in part.keys() - copy.items.keys():
        del owner[name]
    owner.update(put_back(copy, part))


def _state_of(optimizer: Any) -> dict[Any, Any]:
    state = vars(optimizer).get("state")
    return state if isinstance(state, dict) else {}


def _name_of(group: dict[str, Any]) -> int:
    return id(next(iter(group["params"]), None))


def _state_in(optimizer: Any, group: dict[str, Any]) -> dict[str, Any]:
    """What the constructor takes is a setting, which the program may have changed on purpose."""
    if type(optimizer).__module__.startswith("torch.optim."):
        return {}  # These keep no running values in a group, so any other key is the program's.
    settings = arguments_of(optimizer)
    return {k: v for k, v in group.items() if k not in settings and k not in _NOT_GROUP_STATE}


def _attributes_of(optimizer: Any) -> dict[str, Any]:
    return {
        name: each
        for name, each in vars(optimizer).items()
        if name not in _NOT_STATE and "hook" not in name and not callable(each)
    }


def _unstart(optimizer: Any, group: dict[str, Any], weight: Tensor) -> None:
    """Take one weight's state back to before its first update.

    A CUDA graph writes to the same tensors for ever, so they are reset in place if that is exact.
    Otherwise the optimizer makes them anew, and the old ones are only kept from being freed.
    """
    state = optimizer.state[weight]
    tensors = [each for each in state.values() if type(each) is Tensor and not each.is_sparse]
    if set(state) == {"momentum_buffer"} and group.get("dampening") == 0 and tensors:
        tensors[0].zero_()
        return
    fresh = _initial_state(optimizer, group, weight)
    if fresh.keys() == state.keys() and all(isinstance(each, Tensor) for each in state.values()):
        for key, value in fresh.items():
            state[key].copy_(value)
        return
    if set(state) == {"momentum_buffer"} and tensors and tensors[0].is_cuda:
        vars(weight)["_paceline_momentum"] = tensors[0].zero_()
    state.clear()


def _initial_state(optimizer: Any, group: dict[str, Any], weight: Tensor) -> dict[str, Any]:
    """What one of torch's own optimizers starts from. It is empty for any other."""
    start = getattr(optimizer, "_init_group", None)
    if start is None or not start.__module__.startswith("torch.optim."):
        return {}
    state, gradient = optimizer.state.pop(weight), weight.grad
    try:
        weight.grad = torch.zeros_like(weight)
        lists: list[list[Any]] = [[] for _ in inspect.signature(start).parameters]
        start({**group, "params": [weight]}, *lists[1:])
        return dict(optimizer.state.get(weight, {}))
    finally:
        optimizer.state[weight], weight.grad = state, gradient
