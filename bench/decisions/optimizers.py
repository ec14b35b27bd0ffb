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


class Muon(optim.Optimizer):
    """Steps by an orthogonalised momentum (Jordan et al., 2024), with the defaults of torch's.

    torch's own works in bfloat16, which makes a run up to 6 times slower on most processors.
    """

    MOMENTUM = 0.95
    DECAY = 0.1
    NEWTON_SCHULZ_STEPS = 5
    NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)

    def __init__(self, params: Iterable[Tensor], lr: float) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                momentum = state["momentum"].lerp_(weight.grad, 1 - self.MOMENTUM)
                direction = self._orthogonalised(weight.grad.lerp(momentum, self.MOMENTUM))
                rows, columns = weight.shape
                weight.mul_(1 - group["lr"] * self.DECAY)
                weight.sub_(direction, alpha=group["lr"] * max(rows / columns, 1) ** 0.5)

    def _orthogonalised(self, matrix: Tensor) -> Tensor:
        """The matrix with each singular value moved to about 1."""
        rows, columns = matrix.shape
        if rows > columns:
            return self._orthogonalised(matrix.T).T
        linear, cubic, quintic = self.NEWTON_SCHULZ_COEFFICIENTS
        matrix = matrix / matrix.norm().clamp(min=1e-7)
        for _ in range(self.NEWTON_SCHULZ_STEPS):
            gram = matrix @ matrix.T
            polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
            matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
        return matrix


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
