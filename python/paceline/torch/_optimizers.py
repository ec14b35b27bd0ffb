"""Looking into optimizers and the wrappers round them, by what they hold."""

import functools
import gc
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def is_optimizer(thing: object) -> bool:
    return not isinstance(thing, type) and hasattr(thing, "param_groups") and hasattr(thing, "step")


def layers_of(optimizer: Any) -> list[Any]:
    """It, and those inside it if it is accelerate's, Lightning's or DeepSpeed's wrapper."""
    inner = getattr(optimizer, "optimizer", None)
    return [optimizer, *(layers_of(inner) if hasattr(inner, "param_groups") else [])]


def unwrapped(optimizer: Any) -> Any:
    """Without the wrappers that hold a trainer's state, and none of the optimizer's own."""
    trainers = "accelerate.", "lightning.", "pytorch_lightning."
    return next(each for each in layers_of(optimizer) if not comes_from(each, *trainers))


def comes_from(thing: object, *packages: str) -> bool:
    return any(kind.__module__.startswith(packages) for kind in type(thing).__mro__)


def with_nested(optimizer: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """It, and every optimizer that it holds, as ZeRO, Lookahead and offloading ones do."""
    seen = set() if seen is None else seen
    if id(optimizer) in seen:
        return
    seen.add(id(optimizer))
    yield optimizer
    for name, held in vars(optimizer).items():
        many = (
            held.values() if isinstance(held, dict) else held if isinstance(held, list) else [held]
        )
        for each in () if name in ("state", "param_groups") else many:
            if not isinstance(each, Tensor) and is_optimizer(each):
                yield from with_nested(each, seen)


def others_that_train(models: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    """The optimizers of the weights that `given` leaves out. No weight names its optimizer."""

    def held_by(optimizer: Any) -> set[int]:
        return {id(w) for group in getattr(optimizer, "param_groups", ()) for w in group["params"]}

    rest = {id(w) for model in models for w in model.parameters() if w.requires_grad}
    rest = rest.difference(*map(held_by, given))
    everything = gc.get_objects() if rest else []
    return [o for o in everything if issubclass(type(o), Optimizer) and rest & held_by(o)]


def hookable(optimizer: Any) -> list[Any]:
    """The outermost optimizers in it that take torch's step hooks."""
    innermost = layers_of(optimizer)[-1]
    able = [each for each in with_nested(innermost) if hasattr(each, "_optimizer_step_pre_hooks")]
    return able[:1] if able[:1] == [innermost] else able


def arguments_of(optimizer: Any) -> dict[str, Any]:
    """The defaults of what its constructor takes, by name."""
    return _arguments_of(optimizer.__class__)


@functools.cache
def _arguments_of(kind: type) -> dict[str, Any]:
    constructors = [
        vars(each)["__init__"] for each in kind.__mro__[:-1] if "__init__" in vars(each)
    ]
    signatures = map(inspect.signature, reversed(constructors))
    return {name: each.default for one in signatures for name, each in one.parameters.items()}


def updates_made(optimizer: Any) -> int | None:
    """By its own count, if it keeps one."""
    step = next((state["step"] for state in _states(optimizer) if "step" in state), None)
    return None if step is None else int(step)


def looks_loaded(optimizer: Any) -> bool:
    """Whether its state is of updates that were made elsewhere.

    torch counts each tensor's changes in place, and a tensor that was loaded has had at most one.
    """
    for state in _states(optimizer):
        if isinstance(step := state.get("step"), Tensor):
            return step._version <= 1 and int(step) > 1
        is_fused = optimizer.param_groups[0].get("fused")  # Such a kernel counts no change.
        if isinstance(momentum := state.get("momentum_buffer"), Tensor) and not is_fused:
            return momentum._version <= 1 and all(each.grad is None for each in optimizer.state)
    return False


def finds_its_own_rate(optimizer: Any) -> bool:
    """Prodigy and D-Adaptation estimate a distance `d`, which the rate only multiplies."""
    return any("d" in group and "k" in group for group in optimizer.param_groups)


def _states(optimizer: Any) -> Iterator[dict[str, Any]]:
    states = getattr(optimizer, "state", None)
    return (each for each in (states or {}).values() if isinstance(each, dict))
