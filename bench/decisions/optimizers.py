"""The optimizers, each with the rate that a user gets by not choosing one: Keras's default."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, optim


class Lion(optim.Optimizer):
    """Steps by the sign of a momentum (Chen et al., 2023), with betas of 0.9 and 0.99.

    torch has no such optimizer.
    """

    def __init__(self, params: Iterable[Tensor], lr: float) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor] | None = None) -> None:
        if closure is not None:
            with torch.enable_grad():
                closure()
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                momentum = state["momentum"]
                direction = momentum.lerp(weight.grad, 0.1).sign_()
                weight.sub_(direction, alpha=group["lr"])
                momentum.lerp_(weight.grad, 0.01)


class OptimizerKind(NamedTuple):
    name: str
    build: Callable[..., optim.Optimizer]  # It takes the parameters, and `lr` by name.
    default_rate: float


WEIGHT_DECAY = 0.01

ADAMW = OptimizerKind("AdamW", partial(optim.AdamW, weight_decay=WEIGHT_DECAY, fused=True), 1e-3)
FINE_TUNING_ADAMW = ADAMW._replace(default_rate=5e-5)  # The default of transformers' Trainer.
SGD = OptimizerKind("SGD", partial(optim.SGD, momentum=0.9, weight_decay=1e-4, fused=True), 1e-2)
RMSPROP = OptimizerKind("RMSprop", optim.RMSprop, 1e-3)
LION = OptimizerKind("Lion", Lion, 1e-4)
