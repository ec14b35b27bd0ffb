"""The optimizers, each with the rate that one gets by not choosing: Keras's default."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, optim


class Lion(optim.Optimizer):
    """Steps by the sign of a momentum (Chen et al., 2023). torch has none."""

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
                weight.sub_(state["momentum"].lerp(weight.grad, 0.1).sign_(), alpha=group["lr"])
                state["momentum"].lerp_(weight.grad, 0.01)


class Kind(NamedTuple):
    name: str
    build: Callable[..., optim.Optimizer]  # Takes the parameters, and `lr`.
    default_rate: float


WEIGHT_DECAY = 0.01

ADAMW = Kind("AdamW", partial(optim.AdamW, weight_decay=WEIGHT_DECAY, fused=True), 1e-3)
FINE_TUNING_ADAMW = ADAMW._replace(default_rate=5e-5)  # The default of transformers' Trainer.
SGD = Kind("SGD", partial(optim.SGD, momentum=0.9, weight_decay=1e-4, fused=True), 1e-2)
RMSPROP = Kind("RMSprop", optim.RMSprop, 1e-3)
LION = Kind("Lion", Lion, 1e-4)
