"""DeepSpeed's ZeRO stages on the CPU: by hand, under transformers and under Lightning."""

import gc
import json
import os
import sys
import traceback
from pathlib import Path

import deepspeed
import lightning.pytorch as pl
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.strategies import DeepSpeedStrategy

import paceline.lightning
import paceline.torch
import paceline.transformers

rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
# It would compile C++ on first use. The attribute `deepspeed.comm.torch` is torch itself.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
gc.freeze()  # Each engine collects garbage many times, and the modules would make that slow.
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
# After an error, DeepSpeed waits for ever on its way out.
sys.excepthook = lambda *error: (traceback.print_exception(*error), os._exit(1))
PLAN = "Controller(lr * 0.9 ** step, Rule(Trend(3), Cut(0.5)))"


class Probe(pl.LightningModule):
    """Its loss is 1 and each gradient 1, so each of Adam's updates moves it by the rate."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(2)), []

    def forward(self, labels):
        self.seen.append(self.weight[0].item())
        return {"loss": (self.weight - self.weight.detach()).sum() + 1}

    def training_step(self, batch, index):
        return self(batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1, weight_decay=0)

    def rates(self):
        return [before - after for before, after in zip(self.seen, self.seen[1:], strict=False)]


def config(stage):
    return {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}


def by_hand(stage, *, engine_steps_it):
    model = Probe()
    optimizer = model.configure_optimizers()
    held = paceline.torch.Scheduler(optimizer, PLAN, sync_every=1) if engine_steps_it else None
    engine, wrapped, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=held, config=config(stage)
    )
    scheduler = held or paceline.torch.Scheduler(wrapped, PLAN, sync_every=1)
    for _ in range(6):
        engine.backward(loss := engine(None)["loss"])
        if engine_steps_it:
            engine.step(lr_kwargs={"loss": loss})
        else:
            engine.step()
            scheduler.step(loss)
    return model.rates()


def under_transformers(stage, plan=PLAN):
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=6,
        learning_rate=0.1,
        per_device_train_batch_size=1,
        max_grad_norm=0,
        optim="adamw_torch",
        use_cpu=True,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
        deepspeed=config(stage),
    )
    callbacks, model = [paceline.transformers.Scheduler(plan, sync_every=1)], Probe()
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"labels": 1.0}] * 12, callbacks=callbacks
    )
    trainer.train()
    assert trainer.is_deepspeed_enabled
    return model.rates()


class OnTheCpu(DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)  # DeepSpeed wants an index.

    def setup_environment(self):
        """Lightning's own refuses any accelerator but a GPU."""
        self.set_world_ranks()


def under_lightning(stage):
    trainer = pl.Trainer(
        strategy=OnTheCpu(config=config(stage), process_group_backend="gloo"),
        callbacks=[paceline.lightning.Scheduler(PLAN, sync_every=1)],
        accelerator="cpu",
        devices=2,
        max_steps=6,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model := Probe(), torch.utils.data.DataLoader(torch.ones(12)))
    return model.rates()


def nan_for_good(*, engine_steps_it):
    """Under fp16, every update from the fourth on is skipped."""
    model, plan = Probe(), "Controller(0.1, Rule(NonFinite(3), Stop()))"
    optimizer = model.configure_optimizers()
    held = paceline.torch.Scheduler(optimizer, plan, sync_every=1) if engine_steps_it else None
    half = {"fp16": {"enabled": True, "initial_scale_power": 12}}
    engine, wrapped, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=held, config=config(1) | half
    )
    scheduler, calls = held or paceline.torch.Scheduler(wrapped, plan, sync_every=1), 0
    while not scheduler.stopped:
        engine.backward(loss := engine(None)["loss"] * (1 if calls < 3 else torch.nan))
        engine.step(lr_kwargs={"loss": loss})
        if not engine_steps_it:
            scheduler.step(loss)
        calls += 1
    return [calls, scheduler.last_epoch]


# DeepSpeed allows fp16 only on processors that are fast at it.
deepspeed.get_accelerator().is_fp16_supported = lambda: True
deepspeed.get_accelerator().supported_dtypes = lambda: [torch.float, torch.half]
results = {"fp16": nan_for_good(engine_steps_it=False)}
try:
    nan_for_good(engine_steps_it=True)
except ValueError as error:
    results["fp16 under the engine"] = str(error)
for stage in 1, 2, 3:
    results[f"by hand {stage}"] = by_hand(stage, engine_steps_it=False)
    results[f"engine {stage}"] = by_hand(stage, engine_steps_it=True)
    results[f"lightning {stage}"] = under_lightning(stage)
for stage in 1, 2, 3:
    results[f"transformers {stage}"] = under_transformers(stage)
try:
    under_transformers(3, "Controller(0.1, Rule(NonFinite(), Rollback()))")
except ValueError as error:
    results["rollback"] = str(error)
(folder / f"{rank}.json").write_text(json.dumps(results))
dist.destroy_process_group()
