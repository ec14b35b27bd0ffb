"""Helpers for the tests of the transformers adapter."""

import signal
import time

import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

from paceline.transformers import Scheduler


class Probe(torch.nn.Module):
    """Its loss is the batch's label, and its gradient 1, so an update moves it by the rate."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, labels):
        return {"loss": (self.weight - self.weight.detach()).sum() + labels.mean()}


class Moves(TrainerCallback):
    def __init__(self):
        self.rates = []

    def on_optimizer_step(self, args, state, control, model, **kwargs):
        self.rates.append(-model.weight.item())
        model.weight.data.zero_()


class InOrder(Trainer):
    def _get_train_sampler(self, data=None):
        return torch.utils.data.SequentialSampler(data or self.train_dataset)


def in_this_version(options):
    """transformers 4 takes a warm-up's share of the run under another name."""
    share = options.get("warmup_steps", 0)
    if transformers.__version__.startswith("4.") and 0 < share < 1:
        return options | {"warmup_steps": 0, "warmup_ratio": share}
    return options


def build(plan, losses, folder, others=(), model=None, **options):
    defaults = {"num_train_epochs": 1, "save_strategy": "no", "logging_steps": 1}
    defaults |= {"optim": "sgd", "per_device_train_batch_size": 1}
    arguments = TrainingArguments(
        str(folder),
        max_grad_norm=1e30,  # It clips nothing. With 0, transformers 4 logs no `grad_norm`.
        use_cpu=True,
        **{"report_to": "none", "disable_tqdm": True, **defaults, **in_this_version(options)},
    )
    data, moves = [{"labels": float(loss)} for loss in losses], Moves()
    callback = plan if plan is None or isinstance(plan, Scheduler) else Scheduler(plan)
    callbacks = [*filter(None, [callback]), moves, *others]
    trainer = InOrder(
        model or Probe(), arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks
    )
    return moves.rates, trainer


def train(plan, losses, folder, resume=None, **options):
    rates, trainer = build(plan, losses, folder, **options)
    trainer.train(resume_from_checkpoint=resume)
    return rates, trainer


def terminate(trainer):
    """Send SIGTERM to a trainer with `enable_jit_checkpoint`, and wait until it means to save."""
    callbacks = trainer.callback_handler.callbacks
    manager = next(
        callback.jit_manager for callback in callbacks if hasattr(callback, "jit_manager")
    )
    manager.kill_wait = 0
    signal.raise_signal(signal.SIGTERM)
    while not manager.is_checkpoint_requested:
        time.sleep(0.001)
