"""What a module holds besides its weights: its buffers, and what else its `state_dict()` has."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from paceline._state.copies import Copy, GraphCopy, restored
from paceline._state.objects import Walker
from paceline.torch import _internals
from paceline.torch._state.policies import StatePolicy
from paceline.torch._state.tensor_copies import Copier, DenseCopy
from paceline.torch._tensors import has_nan, is_made_of_tensors, local, stored_values


def all_modules(models: Iterable[Module]) -> list[Module]:
    """Each once."""
    by_id = {id(module): module for model in models for module in model.modules()}
    return list(by_id.values())


def outermost(modules: Sequence[Module]) -> list[Module]:
    """Those that are not inside another, each once."""
    inner_ids = {id(child) for module in all_modules(modules) for child in module.children()}
    by_id = {id(module): module for module in modules if id(module) not in inner_ids}
    return list(by_id.values())


class ModuleKind:
    """A module's class and its mode, which its Python attributes do not always hold.

    A parametrization, such as weight norm, is a property of a class that is made for one module.
    A TorchScript module keeps its mode in C++.
    """

    def __init__(self, module: Module) -> None:
        self._module = module
        self._class = type(module)
        self._is_training = getattr(module, "training", None)  # A frozen script has none.
        self._properties = _parametrizations_in_class(module)

    def restore(self) -> None:
        """Call it before the attributes are restored."""
        module = self._module
        if type(module) is self._class:
            for name in _parametrizations_in_class(module).keys() - self._properties.keys():
                delattr(self._class, name)
        else:
            module.__class__ = self._class
        for name, value in self._properties.items():
            setattr(self._class, name, value)
        if self._is_training is not None:
            module.training = self._is_training


def _parametrizations_in_class(module: Any) -> dict[str, property]:
    # A wrapper, such as torch.compile's, shows the parametrizations of the module inside it.
    names = module.parametrizations if is_parametrized(module) else ()
    own = vars(type(module))
    return {name: own[name] for name in names if name in own}


# Buffers.


def is_running_statistic(name: str) -> bool:
    """By the name of a buffer, such as batch normalisation's "running_mean"."""
    return name.startswith("running_")


def copy_buffers(module: Module, walker: Walker, copier: Copier) -> dict[str, GraphCopy]:
    policy = StatePolicy(copier)
    buffers = _internals.buffers_of(module)
    return {name: walker.copy(buffer, policy) for name, buffer in buffers.items()}


def restore_buffers(module: Module, copies: Mapping[str, GraphCopy]) -> None:
    buffers = _internals.buffers_of(module)
    current = dict(buffers.items())  # A TorchScript module's table is not a whole dict.
    for name, copy in copies.items():
        if not _is_sound_grown_cache(module, name, current.get(name), copy):
            buffers[name] = restored(copy, current.get(name))


def _is_sound_grown_cache(
    module: Module, name: str, buffer: Tensor | None, copy: GraphCopy
) -> bool:
    """Such a buffer stays as it is, since its new length may be noted in an attribute."""
    if buffer is None or _internals.is_persistent_buffer(module, name):
        return False
    if isinstance(copy.value, DenseCopy) and copy.value.shape == buffer.shape:
        return False
    return bool(stored_values(buffer).isfinite().all())


# The rest of `state_dict()`.


class _RestOfStateDict:
    """The entries of a module's `state_dict()` that are neither weights nor buffers."""

    def __init__(self, module: Module) -> None:
        self._module = module

    def read(self) -> dict[str, object]:
        module = self._module
        tensors = dict(module.named_parameters(remove_duplicate=False))
        tensors.update(module.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
        # A quantized weight's scales are saved under the weight's name.
        entries = {
            key: value
            for key, value in module.state_dict().items()
            if not any(name in tensors for name in _names_above(key))
        }
        if not entries:
            return {}
        # A wrapper or a hook may save a weight under another name.
        addresses = {_address_of(tensor) for tensor in tensors.values()} - {None}
        return {key: value for key, value in entries.items() if _address_of(value) not in addresses}

    def write(self, entries: Mapping[str, object]) -> None:
        """The module is given a whole state, since its own loading code may need every key."""
        state = self._module.state_dict()
        state.update(entries)
        load = self._module.load_state_dict
        if "strict" in inspect.signature(load).parameters:
            load(state, strict=False)  # Some modules leave their frozen weights out.
        else:
            load(state)


class _ExtraState:
    """For a module that holds an FSDP wrapper, whose `state_dict()` would gather every weight."""

    def __init__(self, module: Module) -> None:
        self._module = module

    def read(self) -> dict[str, object]:
        return {"extra_state": self._module.get_extra_state()}

    def write(self, entries: Mapping[str, object]) -> None:
        self._module.set_extra_state(entries["extra_state"])


DeclaredState: TypeAlias = _RestOfStateDict | _ExtraState
DeclaredCopies: TypeAlias = list[tuple[DeclaredState, dict[str, Copy]]]


def copy_declared_state(models: Sequence[Module], walker: Walker, copier: Copier) -> DeclaredCopies:
    """None of the `models` may be inside another."""
    policy = StatePolicy(copier, opens_every_helper=True)
    copies: DeclaredCopies = []
    for model in models:
        for declared in _declared_states_in(model):
            entries = declared.read()
            if entries:
                copies.append(
                    (declared, {key: walker.copy(entries[key], policy) for key in entries})
                )
    return copies


def restore_declared_state(copies: DeclaredCopies) -> None:
    """As from a checkpoint, the module gets new tensors, and may copy them into its own."""
    for declared, entries in copies:
        declared.write({key: restored(copy, None) for key, copy in entries.items()})


def _declared_states_in(module: Module) -> Iterator[DeclaredState]:
    if not any(map(_internals.is_fsdp1, module.modules())):
        yield _RestOfStateDict(module)
        return
    if type(module).get_extra_state is not Module.get_extra_state:
        yield _ExtraState(module)
    for child in module.children():
        yield from _declared_states_in(child)


def _names_above(key: str) -> Iterator[str]:
    """For "a.b.c", that, "a.b" and "a"."""
    while key:
        yield key
        key = key.rpartition(".")[0]


def _address_of(value: Any) -> int | None:
    """Where a tensor's values start in memory. It is None for anything that has none."""
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return None
    tensor: Any = local(value)
    if is_made_of_tensors(tensor):
        names, _ = tensor.__tensor_flatten__()
        return _address_of(getattr(tensor, names[0]))
    return (tensor.data_ptr() or None) if tensor.layout == torch.strided else None


# Before a loop's first batch.


class BeforeFirstBatch:
    """A loop's first snapshot is taken at its first update, which a forward pass has preceded."""

    def __init__(self, models: Sequence[Module]) -> None:
        copier = Copier()
        self._buffers = [
            (module, name, copier.copy(buffer))
            for module in all_modules(models)
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.is_floating_point()
            and not (buffer.is_meta or torch.nn.parameter.is_lazy(buffer))
        ]
        self._declared = copy_declared_state(models, Walker(), copier)
        copier.finish()

    def undo_nans(self) -> None:
        """Undo what a first batch of NaNs has done to statistics such as batch norm's.

        The rest stays, since the program may have loaded a checkpoint since the copy.
        """
        for module, name, copy in self._buffers:
            buffer = getattr(module, name, None)
            if isinstance(buffer, Tensor) and has_nan(buffer):
                setattr(module, name, restored(copy, buffer))
        for declared, entries in self._declared:
            current = declared.read()
            ruined = {key: copy for key, copy in entries.items() if _holds_nan(current.get(key))}
            if ruined:
                restore_declared_state([(declared, ruined)])


def _holds_nan(value: object) -> bool:
    walker = Walker()
    walker.copy(value, StatePolicy(Copier(), opens_every_helper=True))
    return any(isinstance(array, Tensor) and has_nan(array) for array in walker.arrays)
