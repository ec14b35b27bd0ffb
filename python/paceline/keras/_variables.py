"""Which of a Keras model's variables training changes."""

import contextlib

from paceline._state.copies import Copy
from paceline._state.objects import Policy, Walker
from paceline._state.weights import by_id, likely_averages
from paceline.keras import _internals
from paceline.keras._flavours import Model, Variable

VariablesById = dict[int, Variable]


def is_variable(value: object) -> bool:
    return hasattr(type(value), "assign") and hasattr(type(value), "numpy")


def changing_weights(model: Model) -> list[Variable]:
    """Without the frozen layers', unless those may be an average of the trained ones."""
    frozen_layers = [layer for layer in _internals.all_layers(model) if not layer.trainable]
    frozen = by_id(weight for layer in frozen_layers for weight in layer.non_trainable_weights)
    averages = likely_averages(list(frozen.values()), model.trainable_weights)
    unchanging = frozen.keys() - averages.keys()
    # Batch norm's statistics have one dimension, and may move in a frozen layer too.
    return [
        weight for weight in model.weights if id(weight) not in unchanging or len(weight.shape) < 2
    ]


def listed_optimizer_variables(model: Model) -> list[Variable]:
    """It builds the optimizer if need be, since its state must be in the first snapshot."""
    optimizer = model.optimizer
    if not getattr(optimizer, "built", False) and hasattr(optimizer, "build"):
        strategy = getattr(model, "distribute_strategy", None)
        with contextlib.nullcontext() if strategy is None else strategy.scope():
            optimizer.build(model.trainable_variables)
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)


def variables_in_optimizer(model: Model) -> list[Variable]:
    """Those among its attributes. tf-keras lists neither a loss scale nor Nadam's product."""
    policy = _FindingPolicy()
    Walker().copy(model.optimizer, policy)
    return policy.variables


class _FindingPolicy(Policy):
    def __init__(self) -> None:
        self.variables: list[Variable] = []

    def copy_array(self, owner: object, value: object) -> Copy | None:
        if is_variable(value):
            self.variables.append(value)
        return None

    def opens(self, owner: object, value: object) -> bool:
        return hasattr(type(value), "apply_gradients") or "LossScale" in type(value).__name__

    def covers(self, owner: object, name: str) -> bool:
        return not _internals.holds_settings(name)
