"""Looking into optimizers and the wrappers round them.

Many wrappers are no subclass of `Optimizer`, so each is recognised by the attributes that it has.
"""

import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeGuard

from torch import Tensor
from torch.optim import Optimizer

from paceline.torch import _internals
from paceline.torch._tensors import is_on_lazy_device

_TRAINERS_PACKAGES = ("accelerate.", "lightning.", "pytorch_lightning.")


def is_optimizer(value: object) -> TypeGuard[Optimizer]:
    # The class is asked first, since a configuration's own `__getattr__` may raise anything.
    return hasattr(type(value), "step") and hasattr(value, "param_groups")


def comes_from(value: object, *packages: str) -> bool:
    """Whether its class, or a base class, is defined in one of these packages."""
    return any(kind.__module__.startswith(packages) for kind in type(value).__mro__)


def layers_of(optimizer: Optimizer) -> list[Optimizer]:
    """It, and those inside it if it is accelerate's, Lightning's or DeepSpeed's wrapper."""
    inner: Any = getattr(optimizer, "optimizer", None)
    if hasattr(inner, "param_groups"):
        return [optimizer, *layers_of(inner)]
    return [optimizer]


def innermost(optimizer: Optimizer) -> Optimizer:
    return layers_of(optimizer)[-1]


def without_trainers_wrappers(optimizer: Optimizer) -> Optimizer:
    """Those wrappers hold a trainer's state, and none of the optimizer's own."""
    return next(
        layer for layer in layers_of(optimizer) if not comes_from(layer, *_TRAINERS_PACKAGES)
    )


def with_nested(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """They, and every optimizer that they hold, as ZeRO, Lookahead and offloading ones do."""
    found: dict[int, Optimizer] = {}

    def add(optimizer: Optimizer) -> None:
        if id(optimizer) in found:
            return
        found[id(optimizer)] = optimizer
        for name, value in vars(optimizer).items():
            if name not in ("state", "param_groups", "defaults") and not name.endswith("hooks"):
                for inner in filter(is_optimizer, items_in(value)):
                    add(inner)

    for optimizer in optimizers:
        add(optimizer)
    return list(found.values())


def items_in(value: object) -> Iterable[object]:
    """A dict's values, a list's items, or else the value itself."""
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else [value]


def weights_in(optimizers: Iterable[Optimizer]) -> Iterator[Tensor]:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            yield from group["params"]


def hookable(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """For each, the outermost optimizers in it that take torch's hooks."""
    found = []
    for optimizer in map(innermost, optimizers):
        if _internals.takes_hooks(optimizer):
            found.append(optimizer)
        else:
            found += filter(_internals.takes_hooks, with_nested([optimizer]))
    return found


def is_under_deepspeed(optimizers: Iterable[Optimizer]) -> bool:
    layers = (layer for optimizer in optimizers for layer in layers_of(optimizer))
    return any(comes_from(layer, "deepspeed") for layer in layers)


def why_state_is_out_of_reach(optimizers: Iterable[Optimizer]) -> str | None:
    """What keeps a snapshot from copying all that these optimizers change, if anything."""
    for optimizer in optimizers:
        if any(map(is_on_lazy_device, weights_in([optimizer]))):
            return "a lazy device, as XLA's is, would compile a program to copy each weight"
        if is_under_deepspeed([optimizer]):
            return "DeepSpeed keeps weights that its optimizer's groups do not show"
        own = without_trainers_wrappers(optimizer)
        if not any(isinstance(getattr(part, "state", None), dict) for part in with_nested([own])):
            return f"{type(own).__name__} keeps its moments in no `state`"
    return None


def constructor_defaults(optimizer: Optimizer) -> Mapping[str, object]:
    """The default of each argument that its constructor, or a base class's, takes."""
    kind: type = optimizer.__class__
    return _constructor_defaults(kind)


@functools.cache
def _constructor_defaults(kind: type) -> Mapping[str, object]:
    defaults = {}
    for base in reversed(kind.__mro__[:-1]):  # The last is `object`.
        if "__init__" in vars(base):
            for name, parameter in inspect.signature(vars(base)["__init__"]).parameters.items():
                defaults[name] = parameter.default
    return defaults


def updates_made(optimizer: Optimizer) -> int | None:
    """By its own count, if it keeps one."""
    for state in _parameter_states(optimizer):
        if state.get("step") is not None:
            return int(state["step"])
    return None


def has_trained(optimizer: Optimizer) -> bool:
    """Whether its state is of earlier updates. Adagrad has a state before its first."""
    return any(_parameter_states(optimizer)) and updates_made(optimizer) != 0


def estimate_updates(optimizer: Optimizer) -> float:
    """A number that grows by at most 1 with each update, even if the optimizer keeps no count."""
    count = updates_made(optimizer)
    if count:
        return count
    changes = max(map(_internals.changes_in_place, weights_in([optimizer])), default=0)
    return changes / 3  # One update changes a weight in place up to three times.


def looks_loaded(optimizer: Optimizer) -> bool:
    """Whether its state is of updates that were made elsewhere.

    A tensor that was loaded has been changed in place at most once.
    """
    for state in _parameter_states(optimizer):
        step = state.get("step")
        if isinstance(step, Tensor):
            return _internals.changes_in_place(step) <= 1 and int(step) > 1
        momentum = state.get("momentum_buffer")
        if isinstance(momentum, Tensor) and not optimizer.param_groups[0].get("fused"):
            has_no_gradients = all(weight.grad is None for weight in optimizer.state)
            return _internals.changes_in_place(momentum) <= 1 and has_no_gradients
    return False


def finds_its_own_rate(optimizer: Optimizer) -> bool:
    """Prodigy and D-Adaptation estimate a distance `d`, which the rate only multiplies."""
    return any("d" in group and "k" in group for group in optimizer.param_groups)


def _parameter_states(optimizer: Optimizer) -> Iterator[dict[str, Any]]:
    states = getattr(optimizer, "state", None) or {}
    return (state for state in states.values() if isinstance(state, dict))
