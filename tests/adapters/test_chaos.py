"""The invariants of docs/blow-ups.md, in torch and JAX. PACELINE_CHAOS sets how many runs."""

import functools
import os
import pickle

import chaos
import jax
import jax.numpy as jnp
import lightning.pytorch as pl
import pytest
import torch
from chaos import BATCH, EPOCH, STEPS
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers_support import terminate

import paceline.jax
import paceline.lightning
import paceline.torch
import paceline.transformers

X, Y = torch.from_numpy(chaos.X), torch.from_numpy(chaos.Y)


class Model(pl.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run = run
        self.weight = torch.nn.Parameter(torch.zeros(4, 1))

    def forward(self, x, labels):
        if self.training:
            labels = self.run.targets(self.run.updates, labels)
        return {"loss": (x @ self.weight - labels).square().mean()}

    def training_step(self, batch, index):
        return self(*batch)

    def validation_step(self, batch, index):
        self.log("val_loss", self(*batch)["loss"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.03, momentum=0.5)


def in_torch(run, folder):
    model, path = Model(run), folder / "saved"
    optimizer = model.configure_optimizers()
    options = {"total": STEPS, "sync_every": run.sync_every, **run.options}
    parts = model, optimizer, paceline.torch.Scheduler(optimizer, run.plan, model=model, **options)
    for part, state in zip(parts, torch.load(path) if path.exists() else (), strict=False):
        part.load_state_dict(state)
    scheduler = parts[2]
    while not scheduler.stopped and (done := scheduler.last_epoch) < (run.stop_at or STEPS):
        rows = slice(done % EPOCH * BATCH, (done % EPOCH + 1) * BATCH)
        run.updates = done
        optimizer.zero_grad()
        (loss := model(X[rows], Y[rows])["loss"]).backward()
        optimizer.step()
        run.after_update(done + 1, model.weight.data.mul_)
        scheduler.step(loss)
        is_due = (done + 1) % run.save_every == 0 or run.is_urgent_save_due(done + 1)
        if is_due and scheduler.safe_to_save():
            torch.save([part.state_dict() for part in parts], path)
            run.note_save(model.weight.data)
        run.maybe_kill(done + 1)
    scheduler.flush()
    return model.weight.data


def in_lightning(run, folder):
    class Trouble(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            run.after_update(trainer.global_step, module.weight.data.mul_)
            trainer.should_stop |= trainer.global_step == run.stop_at

        def on_train_batch_start(self, trainer, *_):
            run.updates = trainer.global_step
            if run.is_urgent_save_due(trainer.global_step):
                trainer.save_checkpoint(folder / "urgent.ckpt")
            run.maybe_kill(trainer.global_step)

        def on_save_checkpoint(self, trainer, module, checkpoint):
            run.note_save(checkpoint["state_dict"]["weight"])

    saver = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=run.save_every, save_last=True)
    if run.save_every == EPOCH:
        saver = pl.callbacks.ModelCheckpoint(folder, save_last=True)
    ours = paceline.lightning.Scheduler(run.plan, sync_every=run.sync_every, **run.options)
    average = [pl.callbacks.EMAWeightAveraging(decay=0.5)] * run.loads_best
    trainer = pl.Trainer(
        callbacks=[Trouble(), *average, ours, saver],
        max_epochs=STEPS // EPOCH,
        val_check_interval=run.evaluate_every,
        limit_val_batches=1,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), BATCH)
    last = folder / "last.ckpt"
    trainer.fit(model := Model(run), loader, loader, ckpt_path=last if last.exists() else None)
    return model.weight.data


def in_transformers(run, folder):
    class Trouble(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            run.after_update(state.global_step + 1, model.weight.data.mul_)

        def on_step_begin(self, args, state, control, **_):
            run.updates = state.global_step
            run.maybe_kill(state.global_step)

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == run.stop_at
            if run.is_urgent_save_due(state.global_step):
                run.urgent_save_at = None
                terminate(trainer)

    class Saves(Trainer):
        def _save(self, output_dir, state_dict=None):
            run.note_save(self.model.weight.data)
            super()._save(output_dir, state_dict)

    arguments = TrainingArguments(
        str(folder),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=0.05,
        optim="sgd",
        max_grad_norm=0,
        save_steps=run.save_every,
        save_total_limit=1,
        eval_strategy="steps",
        eval_steps=run.save_every if run.loads_best else run.evaluate_every,
        load_best_model_at_end=run.loads_best,
        enable_jit_checkpoint=True,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    data = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
    ours = paceline.transformers.Scheduler(run.plan, sync_every=run.sync_every, **run.options)
    model = Model(run)
    trainer = Saves(model, arguments, None, data, data[:8], callbacks=[ours, Trouble()])
    had_no_signal = run.urgent_save_at is None
    trainer.train(any(folder.glob("checkpoint-*")) or None)
    has_ended = trainer.state.global_step >= (run.stop_at or STEPS) or ours.controller.stopped
    if run.urgent_save_at is None and not had_no_signal and not has_ended:
        raise chaos.KilledError
    return model.weight.data


def in_jax(run, folder):
    options = {"total": STEPS, "lr": 0.05, "sync_every": run.sync_every}
    scheduler = paceline.jax.Scheduler(run.plan, snapshots=run.options["snapshots"], **options)
    weights, path = jnp.zeros((4, 1)), folder / "saved"
    if path.exists():
        weights, state = pickle.loads(path.read_bytes())
        scheduler.load_state_dict(state)
    weights = scheduler.guard(weights)
    while not scheduler.stopped and (done := scheduler.controller.step) < (run.stop_at or STEPS):
        rows = slice(done % EPOCH * BATCH, (done % EPOCH + 1) * BATCH)
        batch = chaos.X[rows], run.targets(done, chaos.Y[rows])
        weights, loss = jax_update(weights, scheduler.rate, *batch)
        factors = []
        run.after_update(done + 1, factors.append)
        scheduler.step(loss)
        weights = scheduler.guard(weights * factors[0] if factors else weights)
        is_due = (done + 1) % run.save_every == 0 or run.is_urgent_save_due(done + 1)
        if is_due and scheduler.safe_to_save():
            path.write_bytes(pickle.dumps((weights, scheduler.state_dict())))
            run.note_save(weights)
        run.maybe_kill(done + 1)
    scheduler.flush()
    return scheduler.guard(weights)


@functools.partial(jax.jit, donate_argnums=0)
def jax_update(weights, rate, x, y):
    """It drops an update whose gradient is not finite, as `optax.apply_if_finite` does."""
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(weights)
    return jnp.where(jnp.isfinite(gradient).all(), weights - rate * gradient, weights), loss


@pytest.mark.parametrize("seed", range(int(os.environ.get("PACELINE_CHAOS", "12"))))
@pytest.mark.parametrize("train", [in_torch, in_lightning, in_transformers, in_jax])
def test_no_ruined_weights_are_saved_or_returned(train, seed, tmp_path):
    chaos.assert_invariants(train, seed, tmp_path)
