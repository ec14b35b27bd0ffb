"""Helpers for the tests of `tune` under Lightning."""

import lightning.pytorch as pl
import torch
import torchmetrics
from torch.utils.data import DataLoader, TensorDataset
from trials_support import draws, examples, network, seed, weights_of

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class Steps:
    def __init__(self, watch=lambda module, labels: None):
        super().__init__()
        self.network, self.watch, self.losses = network(), watch, []
        self.error, self.count = torchmetrics.MeanAbsoluteError(), torch.zeros(())

    def training_step(self, batch, index):
        self.watch(self, batch[1])
        loss = (self.network(batch[0]) - batch[1]).square().mean()
        self.losses.append(loss.item())
        self.count += 1
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.watch(self, batch[1])
        self.error(outputs := self.network(batch[0]), batch[1])
        self.log_dict({"val_loss": (outputs - batch[1]).square().mean(), "val_mae": self.error})

    def configure_optimizers(self):
        return torch.optim.AdamW([w for w in self.parameters() if w.requires_grad], lr=0.01)


class Module(Steps, pl.LightningModule):
    pass


def loaders(held_out=40):
    generator = torch.Generator().manual_seed(0)
    train = DataLoader(TensorDataset(*examples(200, 0)), 8, shuffle=True, generator=generator)
    return train, DataLoader(TensorDataset(*examples(held_out, 1)), 16) if held_out else None


def build(folder, module=Module, data=loaders, package=pl, **options):
    seed()
    options = QUIET | {"max_epochs": 6, "enable_model_summary": False} | options
    return package.Trainer(accelerator="cpu", default_root_dir=folder, **options), module(), *data()


def outcome(trainer, model, *data):
    trainer.fit(model, *data)
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return weights_of(model), model.losses, model.count.item(), metrics, draws()
