"""The runs of test_state_matrix.py in torch, accelerate, Lightning and transformers.

Each returns the state at the moment to go back to, at a later one, and after the operation.
"""

import math
import random

import lightning.pytorch as pl
import numpy as np
import torch
from accelerate import Accelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning_support import QUIET
from prodigyopt import Prodigy
from pytorch_optimizer import Lookahead
from torch import nn
from torch.optim.swa_utils import AveragedModel
from transformers import TrainingArguments
from transformers_support import InOrder
from trials_support import seed

import paceline as pace
import paceline.lightning
import paceline.torch
import paceline.transformers

GUARD = {"rules": "Rule(NonFinite(3), Rollback())", "snapshots": pace.Snapshots(9, every=4)}
GUARD["skip_non_finite"] = False  # So that a batch of NaNs ruins the weights.
SNAPSHOT, BAD_BATCH = 8, 11  # The snapshot that precedes the batch of NaNs.
FOUND = BAD_BATCH + 3  # The first batch after the rollback.


class RunningMean(nn.Module):
    """A batch of NaNs stays in its mean, and so in every later loss."""

    def __init__(self):
        super().__init__()
        self.mean = torch.zeros(4)

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean

    def get_extra_state(self):
        return {"mean": self.mean}

    def set_extra_state(self, state):
        self.mean = state["mean"]


class Tally(nn.Module):
    """Only its `state_dict` shows its count, which a closure keeps."""

    def __init__(self):
        super().__init__()
        counts = [0]
        self.counts = lambda: counts

    def forward(self, x):
        self.counts()[0] += 1
        return x

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "count"] = torch.tensor(self.counts()[0])

    def _load_from_state_dict(self, state_dict, prefix, *_):
        self.counts()[0] = int(state_dict[prefix + "count"])


class Network(nn.Module):
    def __init__(self, before_each_batch):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), RunningMean(), Tally())
        self.average = AveragedModel(self.layers[0]).requires_grad_(False)
        self.before_each_batch = before_each_batch
        self.generator = torch.Generator().manual_seed(0)
        self.numpy_generator = np.random.default_rng(0)
        self.calls = 0
        self.history = []
        self.tensor_count = torch.zeros(())
        self.array_count = np.zeros(1)

    def forward(self, x):
        self.before_each_batch()
        self.average.update_parameters(self.layers[0])
        self.calls += 1
        self.history.append(self.calls)
        self.tensor_count += 1
        self.array_count += 1
        own_noise = torch.randn((), generator=self.generator) + self.numpy_generator.random()
        global_noise = torch.randn(()) + random.random() + np.random.rand()
        return {"loss": (self.layers(x) - x - 0.1 * (own_noise + global_noise)).square().mean()}


class Job:
    """It reads the state before each batch."""

    def __init__(self, bad_batch=None):
        seed()
        self.readings = []
        self.network = Network(lambda: self.readings.append(self.read()))
        # It keeps state in attributes, in an inner optimizer and in that one's groups.
        self.optimizer = Lookahead(Prodigy(self.network.layers.parameters()), k=3)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=64)
        self.batches = torch.randn(60, 8, 4)
        if bad_batch is not None:
            self.batches[bad_batch] = math.nan

    def read(self):
        network = self.network
        linear, batch_norm, running_mean, tally = network.layers
        inner = self.optimizer.optimizer
        group = inner.param_groups[0]
        state = {
            "weights": list(linear.parameters()),
            "buffers": list(batch_norm.buffers()),
            "extra state": running_mean.mean,
            "own state_dict": tally.counts(),
            "averages": network.average.state_dict(),
            "odd optimizer": [
                {key: group.get(key) for key in ("d", "k", "counter")},
                list(inner.state.values()),
                list(self.optimizer.state.values()),
            ],
            "scaler": self.scaler.get_scale(),
            "attributes": [
                network.calls,
                network.history,
                network.tensor_count,
                network.array_count,
            ],
            "generators": [
                network.generator.get_state(),
                network.numpy_generator.bit_generator.state,
            ],
            "global generators": [torch.get_rng_state(), random.getstate(), np.random.get_state()],
        }
        return {kind: as_text(value) for kind, value in state.items()}

    def around_the_rollback(self, scheduler):
        kinds = [event.kind for event in scheduler.controller.events]
        assert (kinds.count("rollback"), scheduler.controller.stopped) == (1, False)
        return self.readings[SNAPSHOT], self.readings[FOUND - 1], self.readings[FOUND]

    def around(self, operation):
        before = self.read()
        operation()
        return before, self.readings[-1], self.read()


def as_text(value):
    """Text, in which NaN equals NaN."""
    if isinstance(value, dict):
        return as_text(list(value.items()))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_text, value))}]"
    return repr(value.tolist() if hasattr(value, "tolist") else value)


def with_growing_scale(job):
    job.scaler.set_growth_interval(2)
    return job


class Loop:
    def __init__(self, job, **options):
        self.job = job
        self.scheduler = paceline.torch.Scheduler(
            job.optimizer, model=job.network, scaler=job.scaler, **options
        )

    def update(self, batch):
        job = self.job
        job.optimizer.zero_grad()
        loss = job.network(batch)["loss"]
        job.scaler.scale(loss).backward()
        job.scaler.step(job.optimizer)
        job.scaler.update()
        self.scheduler.step(loss)

    def rollback(self):
        for batch in self.job.batches[: FOUND + 1]:
            self.update(batch)
        return self.job.around_the_rollback(self.scheduler)

    def branch(self):
        def train_in_a_branch():
            with self.scheduler.branch(pace.Anneal(5)):
                for batch in self.job.batches[5:10]:
                    self.update(batch)

        for batch in self.job.batches[:5]:
            self.update(batch)
        return self.job.around(train_in_a_branch)


class AcceleratedLoop(Loop):
    def __init__(self, job, **options):
        self.job = job
        self.scheduler = paceline.torch.Scheduler(job.optimizer, model=job.network, **options)
        self.accelerator = Accelerator(cpu=True)
        self.accelerator.scaler = job.scaler  # It makes one itself only on a GPU.
        self.prepared = self.accelerator.prepare(job.network, job.optimizer, self.scheduler)

    def update(self, batch):
        network, optimizer, scheduler = self.prepared
        optimizer.zero_grad()
        loss = network(batch)["loss"]
        self.accelerator.backward(loss)
        optimizer.step()
        scheduler.step(loss)


def rollback_in_torch(folder):
    return Loop(Job(BAD_BATCH), **GUARD).rollback()


def branch_in_torch(folder):
    return Loop(with_growing_scale(Job())).branch()


def rollback_in_accelerate(folder):
    return AcceleratedLoop(Job(BAD_BATCH), **GUARD).rollback()


def branch_in_accelerate(folder):
    return AcceleratedLoop(with_growing_scale(Job())).branch()


class Module(pl.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.network = job.network
        self.optimizer = job.optimizer

    def training_step(self, batch, index):
        with torch.autocast("cpu", enabled=False):
            return self.network(batch)["loss"]

    def configure_optimizers(self):
        return self.optimizer


def lightning_trainer(job, folder, *callbacks):
    """The trainer, and the arguments of its `fit`."""
    plugins = [MixedPrecision("16-mixed", "cpu", job.scaler)]
    options = {"default_root_dir": folder, "max_epochs": 1, **QUIET}
    trainer = pl.Trainer(callbacks=list(callbacks), plugins=plugins, **options)
    return trainer, Module(job), torch.utils.data.DataLoader(job.batches, batch_size=None)


def rollback_in_lightning(folder):
    job = Job(BAD_BATCH)
    scheduler = paceline.lightning.Scheduler(**GUARD)
    trainer, *arguments = lightning_trainer(job, folder, scheduler)
    trainer.fit(*arguments)
    return job.around_the_rollback(scheduler)


def tune_in_lightning(folder):
    job = with_growing_scale(Job())
    arguments = lightning_trainer(job, folder)
    return job.around(lambda: paceline.lightning.tune(*arguments, progress=False))


def transformers_trainer(job, folder, *callbacks):
    options = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    arguments = TrainingArguments(
        str(folder), num_train_epochs=1, lr_scheduler_type="constant", max_grad_norm=0, **options
    )
    trainer = InOrder(
        job.network,
        arguments,
        train_dataset=[{"x": row} for row in job.batches.flatten(0, 1)],
        optimizers=(job.optimizer, None),
        callbacks=list(callbacks),
    )
    trainer.accelerator.scaler = job.scaler
    return trainer


def rollback_in_transformers(folder):
    job = Job(BAD_BATCH)
    scheduler = paceline.transformers.Scheduler(**GUARD)
    transformers_trainer(job, folder, scheduler).train()
    return job.around_the_rollback(scheduler)


def tune_in_transformers(folder):
    job = with_growing_scale(Job())
    trainer = transformers_trainer(job, folder)
    return job.around(lambda: paceline.transformers.tune(trainer, progress=False))
