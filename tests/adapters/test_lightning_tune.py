"""`paceline.lightning.tune`. The peer of each tuned run is an untuned one with the same plan."""

import signal

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning_tune_support import Module, Steps, build, loaders, outcome
from torch.utils.data import DataLoader, TensorDataset, random_split
from trials_support import examples, files_in, network
from tune_contract import WARNINGS_AS_ERRORS, Job, TorchTuneContract, failing_once

from paceline import Tuning
from paceline.lightning import Scheduler, tune

pytestmark = pytest.mark.filterwarnings(WARNINGS_AS_ERRORS)


class OldModule(Steps, pytorch_lightning.LightningModule):
    pass


class BuiltLate(Module):
    def __init__(self):
        super().__init__()
        self.network = None

    def configure_model(self):
        self.network = self.network or network()


class WithOwnScheduler(Module):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.kept = super().configure_optimizers()

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(loss := super().training_step(batch, index))
        self.optimizers().step()
        return loss

    def configure_optimizers(self):
        return self.kept


class Data(pl.LightningDataModule):
    parts = None

    def setup(self, stage):
        self.parts = self.parts or random_split(TensorDataset(*examples(240, 0)), [200, 40])

    def train_dataloader(self):
        return DataLoader(self.parts[0], 8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 20)


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.network[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 2:
            self.unfreeze_and_add_param_group(module.network[0], optimizer)


def scaled():
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4, growth_interval=9))]


SET_UPS = {
    "accumulation": lambda: {"accumulate_grad_batches": 2, "max_epochs": 8, "min_epochs": 8},
    "built late": lambda: {"module": BuiltLate, "data": lambda: [Data()]},
    "own scheduler": lambda: {"module": WithOwnScheduler, "max_epochs": -1, "max_steps": 120},
    "manual": lambda: {"module": Manual, "data": lambda: loaders(0)},
    "unfreezing": lambda: {"callbacks": [Unfreezing()], "precision": "64-true"},
    "scaler": lambda: {"plugins": scaled()},
    "old package": lambda: {"module": OldModule, "package": pytorch_lightning},
}


class Saving(Module):
    def configure_callbacks(self):
        return callbacks.ModelCheckpoint(every_n_train_steps=5)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=getattr(self, "lr", 0.01))

    def on_validation_epoch_end(self):
        self.logger.log_metrics({"own": 1.0}, self.global_step)


class LightningJob(Job):
    Scheduler = Scheduler

    def __init__(self, folder, **options):
        self.folder = folder
        self.trainer, self.model, *self.data = build(folder, **options)

    def tune(self, **options):
        handler = signal.getsignal(signal.SIGINT)
        try:
            return tune(self.trainer, self.model, *self.data, **options)
        finally:
            assert signal.getsignal(signal.SIGINT) == handler
            assert not self.trainer.interrupted

    def train(self, *callbacks):
        self.trainer.callbacks.extend(callbacks)
        result = outcome(self.trainer, self.model, *self.data)
        logs = [path.read_text() for path in self.folder.rglob("metrics.csv")]
        assert len(logs) == len(self.trainer.loggers)
        return result, logs, files_in(self.folder)

    def set_rate(self, rate):
        self.model.lr = rate

    def callbacks(self):
        return list(self.trainer.callbacks)


class TestLightning(TorchTuneContract):
    framework = "lightning"

    @pytest.fixture(params=SET_UPS.values(), ids=SET_UPS)
    def set_up(self, request):
        return request.param

    def job(self, folder, set_up=dict):
        return LightningJob(folder, **set_up())

    def busy_job(self, folder, **options):
        return LightningJob(
            folder,
            module=Saving,
            callbacks=[
                Scheduler("cosine(lr, 0, total)", **options),
                callbacks.EarlyStopping("val_loss", patience=2),
                callbacks.EMAWeightAveraging(),
            ],
            logger=CSVLogger(folder),
            enable_checkpointing=True,
            profiler="simple",
            val_check_interval=5,
        )

    def saving_job(self, folder):
        saver = callbacks.ModelCheckpoint(
            folder, "{epoch}", every_n_train_steps=5, save_last=True, enable_version_counter=False
        )
        return LightningJob(folder, callbacks=[saver], enable_checkpointing=True, max_epochs=1)

    def failing_job(self, folder, error, in_training):
        fail = failing_once(error, in_training, at_call=22 if in_training else 5)
        return LightningJob(folder, module=lambda: Module(fail))


def test_a_trainer_with_no_length_is_refused_the_tuned_plan_since_nothing_would_end_it(tmp_path):
    job = LightningJob(tmp_path, max_epochs=-1)
    with pytest.raises(ValueError, match="'total', which is not known"):
        job.train(Scheduler(Tuning(0.01, [], 1, total=50).plan))


def test_a_trial_is_judged_once_on_a_small_part_from_all_over_the_held_out_data(tmp_path):
    seen = []

    def note(module, labels):
        seen.extend([] if module.training else labels.tolist())

    job = build(tmp_path, lambda: Module(note), lambda: loaders(8000), val_check_interval=3)
    tuning = tune(*job, start=0.001)
    assert seen == examples(8000, 1)[1][::100].tolist() * len(tuning.trials)


def test_a_frozen_layer_stays_frozen_in_the_trials(tmp_path):
    seen = set()

    def note(module, labels):
        seen.add(module.network[0].weight.requires_grad)

    job = build(tmp_path, lambda: Module(note), callbacks=[Unfreezing()])
    tune(*job)
    assert seen == {False} and job[1].network[0].weight.requires_grad


def first_score_among(folder, names):
    """The validation logs 1 under the first name, 2 under the second, and so on."""

    class Logging(Module):
        def validation_step(self, batch, index):
            self.log_dict({name: float(number) for number, name in enumerate(names, 1)})

    with pytest.warns(UserWarning, match="tune: "):  # No rate differs from another.
        return tune(*build(folder, Logging), budget=0.4).trials[0].score


@pytest.mark.parametrize(
    ("names", "score"),
    [
        (["kl_loss", "val_loss"], 2),
        (["val/kl_loss", "val/total_loss", "acc"], 2),
        (["acc", "val_ce_loss"], 2),
    ],
)
def test_trials_are_judged_by_the_whole_loss_or_else_the_only_one(tmp_path, names, score):
    assert first_score_among(tmp_path, names) == score


def test_of_several_validation_loaders_the_first_is_the_judge(tmp_path):
    class Two(Module):
        def validation_step(self, batch, index, dataloader_idx):
            self.log("ce_loss", 1.0 + dataloader_idx)

    trainer, module, training, held_out = build(tmp_path, Two)
    with pytest.warns(UserWarning, match="tune: "):
        tuning = tune(trainer, module, training, [held_out, held_out], budget=0.4)
    assert tuning.trials[0].score == 1


def test_parts_of_a_loss_with_no_total_are_refused(tmp_path):
    class Parts(Module):
        def validation_step(self, batch, index):
            self.log_dict({"val_kl_loss": 1.0, "val_recon_loss": 2.0})

    with pytest.raises(ValueError, match=r"several losses and no total.*val_recon_loss.*metric="):
        tune(*build(tmp_path, Parts))


def test_the_metric_may_be_named(tmp_path):
    job = build(tmp_path)
    by_loss, by_error, by_training = (
        tune(*job, metric=name, budget=0.4).trials[0].score for name in (None, "val_mae", "loss")
    )
    assert by_error**2 < by_loss and len({by_loss, by_error, by_training}) == 3
    with pytest.raises(ValueError, match=r"no 'val_acc'. It gave: .*val_mae"):
        tune(*job, metric="val_acc")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "ddp_spawn", "devices": 2}, "spawns or forks"),
        ({"strategy": pl.strategies.ModelParallelStrategy()}, "ModelParallelStrategy changes"),
        ({"data": lambda: [iter(loaders()[0])]}, "train_dataloaders is an iterator"),
        ({"max_epochs": -1}, "Set the Trainer's max_steps"),
        ({"fast_dev_run": True}, "no fast_dev_run"),
    ],
)
def test_what_cannot_be_put_back_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tune(*build(tmp_path, **options))


def test_lazy_weights_and_a_trainer_that_has_trained_are_refused(tmp_path):
    job = build(tmp_path, max_epochs=1)
    job[1].head = torch.nn.LazyLinear(1)
    with pytest.raises(ValueError, match="lazy weights"):
        tune(*job)
    del job[1].head
    outcome(*job)
    with pytest.raises(ValueError, match="has not yet trained"):
        tune(*job)
