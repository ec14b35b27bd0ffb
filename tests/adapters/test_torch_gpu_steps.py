"""Whole guarded training steps, in which the host must wait for nothing.

Each has the skip, snapshots, a deadline, a control file and a process group. The first update may
wait, since the guard checks the weights that it begins with, and so may the last.
"""

import warnings

import pytest
import torch
from gpu_support import IS_SIMULATED, captured, nccl, needs_gpu, no_wait_for_this_update
from ranks import agreed_by
from torch import nn

import paceline as pace
from paceline.torch import Scheduler

pytestmark = needs_gpu

GUARD = "Rule(Divergence(), Rollback())"
PLAN = "linear(0.01, 0, total)"
TOTAL = 72


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))


def options_in(folder):
    return {"rules": GUARD, "deadline": pace.Deadline(3600), "control_file": folder / "orders"}


@pytest.mark.parametrize("kind", ["fused", "foreach", "graph"])
def test_a_whole_guarded_step(kind, tmp_path):
    model = network().cuda()
    settings = {"foreach": True} if kind == "foreach" else {"fused": True}
    rate = torch.tensor(0.01, device="cuda") if kind == "graph" else 0.01
    optimizer = torch.optim.AdamW(model.parameters(), rate, capturable=kind == "graph", **settings)
    batch, loss = torch.randn(16, 4, device="cuda"), torch.zeros((), device="cuda")

    def update():
        optimizer.zero_grad(set_to_none=False)
        batch_loss = model(batch).square().mean()
        batch_loss.backward()
        optimizer.step()
        loss.copy_(batch_loss.detach())

    with nccl(tmp_path):
        scheduler = Scheduler(optimizer, PLAN, total=TOTAL, model=model, **options_in(tmp_path))
        if kind == "graph":
            update = captured(update)
        update()
        scheduler.step(loss)
        for _ in range(TOTAL - 2):
            with no_wait_for_this_update():
                update()
                scheduler.step(loss)
    assert float(optimizer.param_groups[0]["lr"]) == pytest.approx(0.01 / TOTAL)
    assert scheduler._session._guard._store.kept[-1].updates > TOTAL - TOTAL // 8 - 2


def test_two_ranks_split_their_snapshots_and_keep_a_deadline_with_no_wait(tmp_path):
    if not IS_SIMULATED and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    kind = "simulated" if IS_SIMULATED else "real"
    agreed = agreed_by("gpu_ranks.py", tmp_path, kind, on_gpus=not IS_SIMULATED)
    assert agreed == {"rollback": [0.5, True], "deadline": 98}


def waits_in_steps(train, current_step):
    """How often the host waits during `train()`, but for its first and its last update."""
    steps = []

    def note(message, *_, **__):
        if "synchroniz" in str(message):
            steps.append(current_step())

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            train()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert steps, "the trainer's own waits were not seen"
    return sum(1 < step < TOTAL for step in steps)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_lightning_waits_no_more_with_the_guard(precision, tmp_path):
    pl = pytest.importorskip("lightning.pytorch")
    import paceline.lightning

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def training_step(self, batch, index):
            return self.layers(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01, fused=True)

    def waits(*callbacks):
        options = {"accelerator": "cuda", "devices": 1, "precision": precision, "max_epochs": 1}
        options |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pl.Trainer(callbacks=list(callbacks), **options)
        loader = torch.utils.data.DataLoader(torch.randn(8 * TOTAL, 4), batch_size=8)
        return waits_in_steps(lambda: trainer.fit(Module(), loader), lambda: trainer.global_step)

    callback = paceline.lightning.Scheduler(PLAN, **options_in(tmp_path))
    with nccl(tmp_path):
        assert waits(callback) <= waits()
    assert callback.controller.updates > TOTAL // 2


def test_transformers_waits_no_more_with_the_guard(tmp_path):
    transformers = pytest.importorskip("transformers")
    import paceline.transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def forward(self, labels):
            return {"loss": self.layers(labels).square().mean()}

    def waits(*callbacks):
        options = {"per_device_train_batch_size": 8, "max_steps": TOTAL, "learning_rate": 0.01}
        options |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        options |= {"logging_nan_inf_filter": False, "dataloader_pin_memory": False}
        arguments = transformers.TrainingArguments(str(tmp_path), **options)
        data = [{"labels": row} for row in torch.randn(8 * TOTAL, 4)]
        trainer = transformers.Trainer(
            Model(), arguments, train_dataset=data, callbacks=list(callbacks)
        )
        with nccl(tmp_path):
            waits = waits_in_steps(trainer.train, lambda: trainer.state.global_step)
        assert trainer.model.layers[0].weight.is_cuda
        return waits

    callback = paceline.transformers.Scheduler(PLAN, **options_in(tmp_path))
    assert waits(callback) <= waits()
    assert callback.controller.step == TOTAL


@pytest.mark.filterwarnings("ignore:tune")
def test_lightning_tunes_under_fp16_whose_first_updates_overflow(tmp_path):
    """A fused optimizer skips those updates on the device."""
    pl = pytest.importorskip("lightning.pytorch")
    import paceline.lightning

    batch_counts = []  # One for each trial.

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(1))

        def training_step(self, batch, index):
            if index == 0:
                batch_counts.append(0)
            batch_counts[-1] += 1
            # Its gradient overflows float16 until the scale of 2^16 has been halved three times.
            return 4 * self.weight.half().float().sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    options = {"accelerator": "cuda", "devices": 1, "precision": "16-mixed", "max_epochs": 1}
    trainer = pl.Trainer(default_root_dir=tmp_path, **options)
    loader = torch.utils.data.DataLoader(torch.ones(TOTAL, 1))
    tuning = paceline.lightning.tune(trainer, Module(), loader, progress=False)
    assert batch_counts == [trial.steps + 3 for trial in tuning.trials]
