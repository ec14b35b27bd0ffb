"""Which weights training changes. A large frozen base is left out of snapshots, to save memory."""

from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from paceline._state.weights import by_id, likely_averages
from paceline.torch._optimizers import weights_in

WeightsById = dict[int, Tensor]


def weights_of(models: Iterable[Module]) -> WeightsById:
    return by_id(weight for model in models for weight in model.parameters())


def changing_weights(optimizers: Sequence[Optimizer], models: Sequence[Module]) -> WeightsById:
    """Those that are trained, and those with no gradient that the program may change in place."""
    in_models = weights_of(models)
    # An optimizer's weight that is in no model is a master copy, which needs no gradient.
    trained = by_id(
        weight
        for weight in weights_in(optimizers)
        if weight.requires_grad or id(weight) not in in_models
    )
    trained |= by_id(weight for weight in in_models.values() if weight.requires_grad)
    frozen = [
        weight for key, weight in in_models.items() if key not in trained and not weight.is_meta
    ]
    # Any of them may be a running average, as a VQ codebook is. So all are copied if that is cheap.
    if _count_values(frozen) <= _count_values(trained.values()):
        return trained | by_id(frozen)
    return trained | likely_averages(frozen, trained.values())


def _count_values(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)
