"""A whole plan is one entry in the real tools' files."""

import hydra
import lightning_support
import pytest
import torch_support
from lightning.pytorch.cli import LightningCLI
from support import ROOT

import paceline as pace

CONFIGS = ROOT / "examples" / "configs"


class Model(lightning_support.Probe):
    def train_dataloader(self):
        return lightning_support.loader_of(5)

    def val_dataloader(self):
        return lightning_support.loader_of(1)


def test_a_lightning_cli_file_and_the_copy_that_it_saves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py"])
    expected = pace.cosine(3, 0, 20, warmup=1)(range(1, 20)) * ([1] * 14 + [0.5] * 5)
    for config in CONFIGS / "lightning.yaml", "lightning_logs/version_0/config.yaml":
        cli = LightningCLI(Model, args=["fit", f"--config={config}", "--trainer.accelerator=cpu"])
        assert cli.model.rates == pytest.approx(expected, rel=1e-5)


def test_a_hydra_config_with_an_override():
    with hydra.initialize_config_dir(str(CONFIGS), version_base=None):
        config = hydra.compose("hydra", ["steps=100"])
    optimizer = torch_support.sgd(0.4)
    scheduler = hydra.utils.instantiate(config.scheduler, optimizer)
    rates = torch_support.train(optimizer, scheduler, [1.0] * 22)
    assert rates == [0] + [0.4] * 20 + [0.2]
    assert optimizer.param_groups[0]["weight_decay"] == pytest.approx(0.01 + 0.09 * 0.22)
