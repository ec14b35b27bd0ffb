"""Helpers for the tests of `tune` under transformers."""

import torch
from transformers import (
    Trainer,
    TrainingArguments,
)
from transformers_support import in_this_version
from trials_support import draws, examples, network, seed, weights_of

QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}


class Model(torch.nn.Module):
    def __init__(self, failure=None):
        super().__init__()
        self.network, self.calls = network(), 0
        self.failure = failure or (lambda model, labels: None)

    def forward(self, x, labels):
        self.calls += 1
        self.failure(self, labels)
        return {"loss": (self.network(x) - labels).square().mean(), "logits": self.network(x)}


def rows(count, seed):
    return [{"x": x, "labels": y} for x, y in zip(*examples(count, seed), strict=True)]


def build(folder, model=Model, trainer=None, held_out=40, **arguments):
    seed()
    defaults = {"max_steps": 80, "per_device_train_batch_size": 8, "per_device_eval_batch_size": 32}
    arguments = TrainingArguments(str(folder), **QUIET | defaults | in_this_version(arguments))
    model = model()
    options = {"model": model, "eval_dataset": rows(held_out, 1) or None}
    options |= trainer(model) if trainer else {}
    return Trainer(args=arguments, train_dataset=rows(200, 0), **options)


def outcome(trainer):
    trainer.train()
    history = [
        {k: v for k, v in row.items() if not k.endswith(("runtime", "_second", "_time"))}
        for row in trainer.state.log_history
    ]
    return weights_of(trainer.model), history, draws(), getattr(trainer.model, "calls", None)
