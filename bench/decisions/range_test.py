"""The rate that Lightning's range test suggests, with all its defaults."""

import contextlib
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.tuner import Tuner

from decisions.data import Examples
from decisions.tasks import Task
from decisions.training import batches, new_model


class _TaskModule(LightningModule):
    def __init__(self, task: Task, seed: int) -> None:
        super().__init__()
        self.task = task
        self.model = new_model(task, seed)
        self.lr = task.optimizer.default_rate  # The range test looks for an attribute of this name.

    def training_step(self, batch: Examples) -> torch.Tensor:
        return self.task.loss(self.model(batch.inputs), batch.targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.task.optimizer.build(self.parameters(), lr=self.lr)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hide Lightning's messages, and the range test's progress bar, which has no switch."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


def suggested_rate(task: Task, seed: int) -> float:
    """The range test's suggestion, or the optimizer's default rate if it has none."""
    with tempfile.TemporaryDirectory() as folder, _silenced():
        trainer = Trainer(
            accelerator="cpu",
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        finder = Tuner(trainer).lr_find(_TaskModule(task, seed), batches(task, seed))
    return finder.suggestion() or task.optimizer.default_rate
