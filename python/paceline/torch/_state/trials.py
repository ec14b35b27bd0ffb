"""A torch trainer as it was before `tune`'s trials, so that it can be put back after each."""

from collections.abc import Iterator

from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import Dataset

from paceline._state.objects import Walker
from paceline.torch._optimizers import why_state_is_out_of_reach
from paceline.torch._state.modules import outermost
from paceline.torch._state.policies import ObjectPolicy, TrainerParts
from paceline.torch._state.tensor_copies import Copier
from paceline.torch._state.training_state import TorchState
from paceline.torch._tensors import is_on_lazy_device


def state_of_trainer(trainer: TrainerParts) -> TorchState:
    """It covers the modules, optimizers, scalers and loaders that can be reached from the parts."""
    policy = ObjectPolicy(Copier(), trainer.roots, trainer)
    reached = [copy.owner for copy in Walker().copy(tuple(trainer.roots), policy).objects]
    optimizers = [value for value in reached if isinstance(value, Optimizer)]
    models = outermost([value for value in reached if isinstance(value, Module)])
    if why_state_is_out_of_reach(optimizers) is not None:
        raise ValueError("tune: this optimizer keeps its state where it cannot be put back")
    for model in models:
        if any(map(is_on_lazy_device, model.parameters())):
            raise ValueError(
                "tune: weights on a lazy device, as XLA's is, cannot be put back. Use "
                "paceline.tune, with a function that builds the model for each trial"
            )
        if any(map(is_lazy, [*model.parameters(), *model.buffers()])):
            raise ValueError("tune: the model has lazy weights. Run a batch through it first")
    return TorchState(optimizers, models, trainer=trainer)


def check_can_start_again(name: str, data: object) -> None:
    if isinstance(data, Iterator) and not isinstance(data, Dataset):
        raise ValueError(
            f"tune: {name} is an iterator, which the trials would use up. Pass a DataLoader, or "
            "anything else that starts again when it is iterated"
        )
