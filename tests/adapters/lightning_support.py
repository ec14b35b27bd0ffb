"""Helpers for the tests of the Lightning adapter."""

import lightning.pytorch as pl
import torch

from paceline.lightning import Scheduler


class Probe(pl.LightningModule):
    """Its loss is the batch's value, and its gradient 1, so an update moves it by the rate."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.rates = []

    def training_step(self, batch, index):
        self.log("train_metric", 1.0, on_step=False, on_epoch=True)
        slope = torch.where(batch.isinf().any(), torch.inf, 1.0)
        return (self.weight - self.weight.detach()) * slope + batch.mean()

    def on_train_batch_end(self, *_):
        if self.weight != 0:
            self.rates.append(-self.weight.item())
            self.weight.data.zero_()

    def validation_step(self, batch, index):
        self.log("val_loss", 1.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=3.0)


def fit(
    plan,
    losses,
    folder,
    *,
    validate=False,
    resume=None,
    model=None,
    saver=None,
    others=(),
    **options,
):
    model = model or Probe()
    callback = plan if plan is None or isinstance(plan, Scheduler) else Scheduler(plan)
    trainer = pl.Trainer(
        callbacks=[*filter(None, [callback, saver]), *others],
        default_root_dir=folder,
        enable_checkpointing=saver is not None,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{
            "accelerator": "cpu",
            "logger": False,
            "max_epochs": 1,
            "limit_val_batches": int(validate),
            **options,
        },
    )
    loader = torch.utils.data.DataLoader(torch.tensor(losses, dtype=torch.float32))
    trainer.fit(model, loader, loader, ckpt_path=resume)
    return model.rates, trainer


def loader_of(size, **options):
    return torch.utils.data.DataLoader(torch.ones(size), **options)


QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "accelerator": "cpu"}
