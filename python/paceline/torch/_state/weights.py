"""Which weights training changes. A frozen one is left out of snapshots, to save memory."""

import collections
from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from paceline.torch._optimizers import weights_in

WeightsById = dict[int, Tensor]


def by_id(weights: Iterable[Tensor]) -> WeightsById:
    return {id(weight): weight for weight in weights}


def weights_of(models: Iterable[Module]) -> WeightsById:
    return by_id(weight for model in models for weight in model.parameters())


def changing_weights(optimizers: Sequence[Optimizer], models: Sequence[Module]) -> WeightsById:
    """Those that are trained, and the frozen ones that may be averages of them.

    A momentum teacher's weights are such averages. So a frozen weight counts if a trained one has
    its shape, unless so many are frozen that they must be a fine-tuned model's lower layers.
    """
    in_models = weights_of(models)
    # An optimizer's weight that is in no model is a master copy, which needs no gradient.
    trained = by_id(
        weight
        for weight in weights_in(optimizers)
        if weight.requires_grad or id(weight) not in in_models
    )
    trained |= by_id(weight for weight in in_models.values() if weight.requires_grad)
    frozen = [weight for weight in in_models.values() if id(weight) not in trained]

    trained_shapes = collections.Counter(weight.shape for weight in trained.values())
    frozen_shapes = collections.Counter(weight.shape for weight in frozen)
    averages = by_id(
        weight
        for weight in frozen
        if frozen_shapes[weight.shape] <= 2 * trained_shapes[weight.shape]
    )
    return trained | averages
