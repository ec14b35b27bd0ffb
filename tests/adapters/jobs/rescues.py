"""One of two ranks on gloo, which resume in mid-period and roll back. It writes what it saw."""

import contextlib
import json
import math
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import paceline as pace
from paceline._state.memory import MemoryBudget
from paceline.torch import Scheduler

rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
GUARD = "Rule(Divergence(), Rollback())"
del os.environ["LOCAL_WORLD_SIZE"]  # Lightning's launcher, srun and mp.spawn do not set it.


def scheduler_for(plan, **options):
    return Scheduler(torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]), plan, **options)


def values_seen(scheduler):
    return [event.value for event in scheduler.controller.events]


# The process group starts after this scheduler's first step, and ends before its last.
late = scheduler_for("Controller(1, Rule(LastK(1)))", total=45)
late.step(torch.tensor(7.0))
alone = MemoryBudget(None, None).most_bytes(0)
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
for _ in range(40):
    late.step(torch.tensor(1.0 + rank))
late.safe_to_save()


def resumed_in_mid_period(save_and_load):
    """Each loss that the rule saw, which must be the mean over the ranks."""
    first, second = (scheduler_for("Controller(1, Rule(LastK(1)))", sync_every=8) for _ in range(2))
    for step in range(24):
        if step == 13:
            save_and_load(first, second)
        (first if step < 13 else second).step(torch.tensor(step + 2.0 * rank - 1))
    second.flush()
    return values_seen(second)


def through_dcp(first, second):
    dcp.save({"scheduler": first}, checkpoint_id=folder / "dcp")
    dcp.load({"scheduler": second}, checkpoint_id=folder / "dcp")


def through_the_first_rank(first, second):
    if first.safe_to_save() and rank == 0:
        torch.save(first.state_dict(), folder / "saved")
    dist.barrier()
    second.load_state_dict(torch.load(folder / "saved"))


def rolled_back_after_a_validation(wrap, make=torch.optim.AdamW):
    """Whether the run goes on exactly as one that had no trouble."""

    def run(batches):
        torch.manual_seed(0)
        model = wrap(torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2)))
        optimizer, plan = make(model.parameters()), "Rule(NonFinite(), Rollback(), metric='val')"
        options = {"rules": plan, "model": model, "snapshots": pace.Snapshots(9, every=4)}
        scheduler = Scheduler(optimizer, skip_non_finite=False, **options)
        for batch in batches:
            torch.manual_seed(2 * (batch or 0) + rank)
            optimizer.zero_grad()
            model(torch.randn(8, 4) + (batch or math.nan)).square().mean().backward()
            optimizer.step()
            scheduler.step()
            with torch.no_grad():
                scheduler.observe("val", value := model(torch.ones(1, 4)).sum())
        return value.item()

    return run([1, 2, 3, 4, 5, 6, None, 8, 9]) == run([1, 2, 3, 4, 8, 9])


def drops_on_every_rank(wrap, make):
    """Whether a NaN in one rank's batch, and one in one rank's shard, are dropped by both."""

    def run(batches):
        torch.manual_seed(0)
        model = wrap(torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2)))
        optimizer = make(model.parameters())
        scheduler = Scheduler(optimizer, rules=GUARD, model=model, sync_every=2)
        for batch in batches:
            torch.manual_seed(2 * batch + rank if isinstance(batch, int) else 0)
            optimizer.zero_grad()
            shift = math.nan if batch == "input" and rank else 0
            (loss := model(torch.randn(8, 4) + shift).square().mean()).backward()
            for weight in model.parameters() if batch == "shard" and (rank or is_ddp) else ():
                if weight.grad is not None:
                    getattr(weight.grad, "to_local", weight.grad.detach)().fill_(math.inf)
            optimizer.step()
            scheduler.step(loss)
        scheduler.flush()
        with torch.no_grad():
            return model(torch.ones(1, 4)).sum().item(), scheduler.skipped

    is_ddp = wrap is torch.nn.parallel.DistributedDataParallel
    output, skipped = run([1, 2, "input", 3, "shard", 4])
    return [output == run([1, 2, 3, 4])[0], skipped]


def on_trial(is_harm):
    """Each rank has its own losses, and the second one alone sees the rise."""
    model = torch.nn.ParameterList([torch.zeros(())])
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    scheduler = Scheduler(optimizer, rules=GUARD, model=model, sync_every=8)
    saves = []
    for step in range(200):
        if step == 70:
            model[0].data.add_(9 * rank if is_harm else -0.25)
        scheduler.step(model[0] + (9 if step >= 70 and rank and not is_harm else 1))
        if step in (50, 75, 175):
            saves.append(scheduler.safe_to_save())
    return [[event.kind for event in scheduler.controller.events], model[0].item(), saves]


def on_trial_at_a_deadline(is_harm):
    """Only the first rank's clock runs, and only the second sees a rise just before the stop."""
    model = torch.nn.ParameterList([torch.zeros(())])
    clock = [0]
    deadline = pace.Deadline(3000, clock=lambda: clock[0] * (1 - rank))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    scheduler = Scheduler(optimizer, 0, rules=GUARD, model=model, deadline=deadline)
    while not scheduler.stopped:
        step = scheduler.controller.step
        clock[0] += 1
        if step == 2964:
            model[0].data.add_(9 * rank if is_harm else -0.25)
        scheduler.step(model[0] + (9 if step >= 2964 and rank and not is_harm else 1))
    return [[event.kind for event in scheduler.controller.events], model[0].item(), clock[0] < 3000]


def scored_before_the_losses_arrive():
    """The second rank's weights are harmed, and it alone has the losses that show it."""
    model = torch.nn.ParameterList([torch.zeros(())])
    rules = [GUARD, 'Rule(Patience(1), Stop(), metric="val_loss")']
    scheduler = Scheduler(torch.optim.SGD(model.parameters(), lr=0), rules=rules, model=model)
    for step in range(200):
        if step == 70:
            model[0].data.add_(9 * rank)
        scheduler.step(model[0] + 1)
        if step in (50, 75):
            scheduler.observe("val_loss", model[0] + 1)
    return [event.kind for event in scheduler.controller.events]


def lightning_saves():
    """The weights in the last checkpoint, after NaN weights and an exception or a periodic save."""
    import lightning.pytorch as pl
    import lightning_support

    import paceline.lightning

    class Ruined(lightning_support.Probe):
        def on_train_batch_end(self, *_):
            if self.global_step == 3:
                self.weight.data.fill_(math.nan)
                if self.fails:
                    raise OSError

    def saved(name, fails, **options):
        saver = pl.callbacks.ModelCheckpoint(folder / name, "saved", **options)
        model = Ruined()
        model.fails = fails
        callback = paceline.lightning.Scheduler(rules=GUARD)
        options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
        with contextlib.suppress(OSError):
            lightning_support.fit(callback, [1] * 3, folder, model=model, saver=saver, **options)
        dist.barrier()
        return torch.load(folder / name / "saved.ckpt")["state_dict"]["weight"].item()

    try:
        raise KeyError
    except KeyError:
        inside_except = saved("periodic", False, every_n_train_steps=3)
    return [inside_except, saved("failed", True, save_top_k=0, save_on_exception=True)]


def fused_adamw(weights):
    return torch.optim.AdamW(weights, fused=True)


def fsdp_1(**options):
    return lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def one_ranks_nan_holds_every_ranks_save():
    model = torch.nn.Linear(1, 1)
    scheduler = Scheduler(torch.optim.SGD(model.parameters()), rules="Rule(Divergence(), Stop())")
    scheduler.step(1.0)
    answers = [scheduler.safe_to_save()]
    model.weight.data.mul_(math.nan if rank else 1)
    return [*answers, scheduler.safe_to_save(), scheduler.stopped]


def under_trainers():
    """Both save in mid-period, and resume."""
    import lightning.pytorch as pl
    import lightning_support
    import transformers_support

    import paceline.lightning
    import paceline.transformers

    losses, seen = [step + offset for step in range(12) for offset in (-1, 1)], []
    for resume in None, str(folder / "checkpoint-5"):
        callback = paceline.transformers.Scheduler("Controller(1, Rule(LastK(1)))", sync_every=8)
        transformers_support.train(
            callback, losses, folder, resume, save_strategy="steps", save_steps=5
        )
        dist.barrier()
    seen.append(values_seen(callback))
    for resume in None, folder / "epoch=0.ckpt":
        callback = paceline.lightning.Scheduler("Controller(1, Rule(LastK(1)))", sync_every=8)
        saver = pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        options = {
            "devices": 2,
            "strategy": "ddp",
            "use_distributed_sampler": False,
            "max_epochs": 2,
        }
        own = [step + 2 * rank - 1 for step in range(6)]
        lightning_support.fit(callback, own, folder, saver=saver, resume=resume, **options)
    return [*seen, values_seen(callback)]


results = {
    "dcp": resumed_in_mid_period(through_dcp),
    "safe_to_save": resumed_in_mid_period(through_the_first_rank),
    "FSDP2": rolled_back_after_a_validation(fully_shard),
    "FSDP1": rolled_back_after_a_validation(fsdp_1()),
    "FSDP1 with its own weights": rolled_back_after_a_validation(fsdp_1(use_orig_params=True)),
    "ZeRO": rolled_back_after_a_validation(
        torch.nn.parallel.DistributedDataParallel,
        lambda weights: ZeroRedundancyOptimizer(weights, torch.optim.AdamW, lr=0.01),
    ),
    "drops under DDP": drops_on_every_rank(torch.nn.parallel.DistributedDataParallel, fused_adamw),
    "drops under FSDP2": drops_on_every_rank(fully_shard, fused_adamw),
    "drops under FSDP2, unfused": drops_on_every_rank(fully_shard, torch.optim.SGD),
    "drops under FSDP1": drops_on_every_rank(fsdp_1(), fused_adamw),
    "drops under FSDP1 with its own weights": drops_on_every_rank(
        fsdp_1(use_orig_params=True), torch.optim.SGD
    ),
    "trials": [on_trial(False), on_trial(True)],
    "trials at a deadline": [on_trial_at_a_deadline(False), on_trial_at_a_deadline(True)],
    "an early score": scored_before_the_losses_arrive(),
    "Lightning's saves": lightning_saves(),
    "one rank's NaN": one_ranks_nan_holds_every_ranks_save(),
    "share of memory": round(MemoryBudget(late._host.ranks(), None).most_bytes(0) / alone, 1),
    "trainers": under_trainers(),
}
dist.destroy_process_group()
for _ in range(4):
    late.step(torch.tensor(9.0))
results["late group"] = values_seen(late)
(folder / f"{rank}.json").write_text(json.dumps(results))
