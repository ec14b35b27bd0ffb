import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from pytest import approx
from torch_support import HALVING

import paceline as pace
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


def fit(plan, losses, folder, *, validate=False, resume=None, model=None, saver=None, **options):
    model = model or Probe()
    callback = plan if isinstance(plan, Scheduler) else Scheduler(plan)
    trainer = pl.Trainer(
        callbacks=[callback, *([saver] if saver else [])],
        default_root_dir=folder,
        enable_checkpointing=saver is not None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"accelerator": "cpu", "max_epochs": 1, "limit_val_batches": int(validate), **options},
    )
    loader = torch.utils.data.DataLoader(torch.tensor(losses, dtype=torch.float32))
    trainer.fit(model, loader, loader, ckpt_path=resume)
    return model.rates, trainer


def test_it_steps_once_per_update_and_not_per_epoch(tmp_path):
    assert fit(HALVING, [1] * 3, tmp_path, max_epochs=2)[0] == approx(HALVING(range(6)))


def test_accumulated_batches_make_one_step_with_their_mean_loss(tmp_path):
    plan = pace.Controller(HALVING, pace.Rule(pace.LastK(1)))
    rates, _ = fit(plan, range(10), tmp_path, accumulate_grad_batches=4)
    assert rates == approx([0.1, 0.05, 0.025 / 2])  # The last gradient is from 2 batches of 4.
    assert [event.value for event in plan.events] == [1.5, 5.5, 8.5]


def test_updates_that_the_scaler_skips_do_not_count(tmp_path):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    assert fit(HALVING, [1, torch.inf, 1], tmp_path, plugins=[plugin])[0] == approx([0.1, 0.05])


def test_validation_is_fed_without_the_sanity_check_and_stops_the_trainer(tmp_path):
    cut = pace.Cut(0.5, floor=0.05, stop_at_floor=True)
    plan = pace.Controller(0.1, pace.Rule(pace.Patience(1), cut, metric="val_loss"))
    rates, trainer = fit(plan, [1] * 2, tmp_path, validate=True, max_epochs=50)
    assert rates == approx([0.1] * 4 + [0.05] * 2)
    before = plan.state_dict()
    trainer.validate(Probe(), torch.utils.data.DataLoader(torch.ones(2)), verbose=False)
    assert plan.state_dict() == before


def test_without_validation_epoch_metrics_are_fed_and_a_missing_one_warns(tmp_path):
    rules = [pace.Rule(pace.LastK(1), metric=name) for name in ("train_metric", "val_los")]
    plan = pace.Controller(0.1, *rules)
    with pytest.warns(UserWarning, match="'val_los', which this evaluation lacks.*train_metric"):
        fit(plan, [1] * 2, tmp_path, max_epochs=2)
    assert [event.step for event in plan.events] == [2, 4]


def test_manual_optimization_with_two_optimizers_is_one_step_per_batch(tmp_path):
    class Pair(Probe):
        def __init__(self):
            super().__init__()
            self.other = torch.nn.Parameter(torch.zeros(()))
            self.automatic_optimization = False

        def training_step(self, batch, index):
            for optimizer, weight in zip(self.optimizers(), [self.weight, self.other], strict=True):
                optimizer.zero_grad()
                self.manual_backward(weight * 1)
                optimizer.step()

        def configure_optimizers(self):
            return torch.optim.SGD([self.weight], lr=1.0), torch.optim.SGD([self.other], lr=2.0)

    assert fit(HALVING, [1] * 3, tmp_path, model=Pair())[0] == approx([0.05, 0.025, 0.0125])


@pytest.mark.parametrize("on_train_epoch_end", [False, True])
def test_a_resumed_fit_equals_the_unbroken_one(tmp_path, on_train_epoch_end):
    def callback():
        plan = pace.Controller(
            pace.linear(1, 0.5, 40),
            pace.Rule(pace.Trend(7), pace.Cut(0.5)),
            pace.Rule(pace.Patience(3), pace.Cut(0.9), metric="val_loss"),
        )
        return Scheduler(plan, sync_every=4)

    saver = pl.callbacks.ModelCheckpoint(
        tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=on_train_epoch_end
    )
    options = {"validate": True, "max_epochs": 7}
    unbroken, resumed = callback(), callback()
    rates, _ = fit(unbroken, [1] * 5, tmp_path, saver=saver, **options)
    rest, _ = fit(resumed, [1] * 5, tmp_path, resume=tmp_path / "epoch=1.ckpt", **options)
    assert rest == rates[10:]
    assert resumed.controller.events == unbroken.controller.events != []


def test_a_second_fit_from_scratch_starts_the_plan_again(tmp_path):
    callback = Scheduler(HALVING)
    assert fit(callback, [1] * 2, tmp_path)[0] == fit(callback, [1] * 2, tmp_path)[0]


def test_a_control_file_stops_the_trainer(tmp_path):
    (tmp_path / "orders").write_text("anneal: 2\n")
    callback = Scheduler(0.1, control_file=tmp_path / "orders")
    assert fit(callback, [1] * 9, tmp_path)[0] == approx([0.1, 0.05])
