"""The rate that Lightning's range test suggests, with all its defaults."""

import contextlib
import io
import logging
import tempfile
import warnings

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.tuner import Tuner

from decisions.data import Examples
from decisions.tasks import Task
from decisions.training import batches, new_model


class _Module(LightningModule):
    def __init__(self, task: Task, seed: int) -> None:
        super().__init__()
        self.task, self.model, self.lr = task, new_model(task, seed), task.optimizer.default_rate

    def training_step(self, batch: Examples) -> torch.Tensor:
        return self.task.loss(self.model(batch.inputs), batch.targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.task.optimizer.build(self.parameters(), lr=self.lr)


def suggested_rate(task: Task, seed: int) -> float:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = contextlib.redirect_stderr(io.StringIO())  # Its progress bar has no switch.
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), quiet:
        warnings.simplefilter("ignore")
        trainer = Trainer(
            accelerator="cpu",
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        found = Tuner(trainer).lr_find(_Module(task, seed), batches(task, seed))
    return found.suggestion() or task.optimizer.default_rate
