"""One of several ranks on gloo, whose snapshots are split among them. It writes what all saw."""

import json
import math
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch_support import bytes_in_snapshots

import paceline as pace
from paceline.torch import Scheduler

rank, size, folder = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(sys.argv[1])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
fully_shard = getattr(torch.distributed.fsdp, "fully_shard", None)  # torch 2.6 added it.
GUARD = "Rule(Divergence(), Rollback())"


def network():
    """Its odd widths leave the last rank a shorter slice."""
    torch.manual_seed(0)
    layers = nn.Linear(201, 403), nn.BatchNorm1d(403), nn.Tanh(), nn.Linear(403, 201)
    return nn.Sequential(*layers)


WEIGHT_BYTES = sum(weight.nbytes for weight in network().parameters())


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def on_all_ranks(value):
    values = [None] * size
    dist.all_gather_object(values, value)
    return values


def zero(weights):
    return ZeroRedundancyOptimizer(weights, torch.optim.AdamW, lr=1e-3)


def sharded_and_replicated(model):
    mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("replicas", "shards"))
    return fully_shard(model, mesh=mesh)


def one_layer_of_each(model):
    return nn.Sequential(DDP(model[:3]), fully_shard(model[3]))


def ddp(model):
    return DDP(model, broadcast_buffers=False)  # Each rank keeps statistics of its own.


class Run:
    def __init__(self, wrap=ddp, make=torch.optim.AdamW, snapshots=None, rules=GUARD, **options):
        self.inner = network()
        self.model = wrap(self.inner)
        self.optimizer = make(self.model.parameters())
        options |= {"snapshots": snapshots or pace.Snapshots(9, every=4), "sync_every": 2}
        # As the trainers do, it is given the model without its DDP wrapper.
        self.scheduler = Scheduler(self.optimizer, rules=rules, model=self.inner, **options)
        self.states = [self.state()]  # After each number of updates.

    def state(self):
        optimizer = getattr(self.optimizer, "optim", self.optimizer)
        moments = [value for state in optimizer.state.values() for value in state.values()]
        tensors = [*self.inner.parameters(), *self.inner.buffers(), *moments]
        return [local(tensor).detach().clone() for tensor in tensors]

    def train(self, updates, before_step=lambda run: None, scale=1):
        for _ in range(updates):
            torch.manual_seed(size * len(self.states) + rank)
            self.optimizer.zero_grad()
            loss = scale * (self.model(torch.randn(8, 201)) - 1).square().mean()
            loss.backward()
            self.optimizer.step()
            before_step(self)
            self.states.append(self.state())
            self.scheduler.step(loss)
        return self

    def ruin(self):
        local(self.inner[0].weight).detach().fill_(math.nan if rank == size - 1 else 0)
        return self

    def is_as_after(self, updates):
        pairs = zip(self.state(), self.states[updates], strict=True)
        return all(on_all_ranks(all(torch.equal(one, other) for one, other in pairs)))

    def restored_exactly(self):
        """The updates that it goes back to from NaN weights, if each rank has its own bits."""
        assert self.ruin().scheduler.safe_to_save()
        back_to = self.scheduler._session._context.latest_restoration.back_to
        return back_to if self.is_as_after(back_to) else "other bits"

    def memory(self):
        """Of one more snapshot over all ranks, beside the size of the weights and two moments."""
        before = bytes_in_snapshots(self.scheduler)
        added = bytes_in_snapshots(self.train(4).scheduler) - before
        return sum(on_all_ranks(added)) / (3 * WEIGHT_BYTES)


def layout(**options):
    run = Run(**options).train(8)
    return {"memory": run.memory(), "back to": run.train(2).restored_exactly()}


def drifting(first_update, change):
    """From that update on, `change` makes each rank's weights its own."""

    def drift(run):
        if len(run.states) >= first_update:
            change(run.inner[0].weight.detach())

    return Run().train(first_update + 7, drift).restored_exactly()


def one_value(weight):
    weight[100, 7] += rank


def with_moments_on_one_rank():
    """As in a distributed Muon, each rank keeps the momentum of only some of the weights."""

    def forget_moments(run):
        if rank:
            run.optimizer.state.pop(run.inner[0].weight)

    return Run().train(10, forget_moments).restored_exactly()


def refusal(share, **options):
    """With room for this many times the state, over all ranks."""
    most = int(share * 3 * WEIGHT_BYTES / size)
    try:
        Run(snapshots=pace.Snapshots(2, every=4, max_bytes=most), **options).train(12)
    except ValueError as error:
        return "room for two" in str(error)
    return None


def refusal_for_one_rank():
    try:
        Run(snapshots=pace.Snapshots(max_bytes=10**6 if rank else 10**9)).train(1)
    except ValueError as error:
        return str(error)


def after_a_lost_trial():
    """The loss rises by design. The weights that were set aside must come back as they were."""
    run = Run(rules="Rule(Spike(), Rollback())", make=lambda w: torch.optim.AdamW(w, 1e-5))
    session = run.train(60).scheduler._session
    while not session.is_on_trial:
        run.train(1, scale=100)
    set_aside_after = len(run.states) - 1
    while session.is_on_trial:
        run.train(1, scale=100)
    return [
        [event.kind for event in run.scheduler.controller.events],
        run.is_as_after(set_aside_after),
    ]


def urgent_save(is_alone, ranks_that_save):
    """Whether each rank could save at once, and whether its saves had finite weights."""
    run = Run().train(10)
    run.inner[0].weight.detach().fill_(math.nan)
    session, saves, at_once = run.scheduler._session, [], None

    def save():
        saves.append(run.inner[0].weight.isfinite().all().item())

    if rank in ranks_that_save:
        with session.urgent_save("file", save, is_alone=is_alone) as at_once:
            if at_once:
                save()
    for _ in range(12):
        run.train(1)
        session.make_held_saves()
    return on_all_ranks([at_once, saves])[:2]


def after_an_error_in_one_ranks_branch():
    run = Run().train(10)
    try:
        with run.scheduler.branch(pace.Anneal(2)):
            run.inner[0].weight.detach().add_(rank + 1)
            if rank == 0:
                raise KeyError
    except KeyError:
        pass
    return run.is_as_after(10)


def saved_by_transformers_on_sigterm():
    """The steps of the checkpoints that are left, and whether their weights are finite."""
    import transformers
    import transformers_support
    from safetensors.torch import load_file

    import paceline.transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2**13))

        def forward(self, labels):
            return {"loss": (self.weight - labels).square().mean()}

    class Trouble(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == 40:
                model.weight.data.fill_(math.nan)
            if state.global_step == 42:
                transformers_support.terminate(trainer)

    options = {"enable_jit_checkpoint": True, "save_total_limit": 1, "save_steps": 30}
    callback = paceline.transformers.Scheduler(rules=GUARD)
    _, trainer = transformers_support.build(
        callback, [0] * 200, folder / "run", [Trouble()], Model(), save_strategy="steps", **options
    )
    trainer.remove_callback(transformers_support.Moves)
    trainer.train()
    dist.barrier()
    files = sorted((folder / "run").glob("checkpoint-*/model.safetensors"))
    return [[file.parent.name, load_file(file)["weight"].isfinite().all().item()] for file in files]


results = {
    "DDP": layout(),
    "DDP with ZeRO": layout(make=zero),
    "separate models": layout(wrap=lambda model: model),
}
if fully_shard is not None:
    results |= {
        "FSDP2": layout(wrap=fully_shard),
        "FSDP2 with replicas": layout(wrap=sharded_and_replicated),
        "DDP beside FSDP2": layout(wrap=one_layer_of_each),
    }
if size == 2 and fully_shard is not None:  # Today's transformers needs such a torch too.
    results["SIGTERM"] = saved_by_transformers_on_sigterm()
if size == 2:
    results |= {
        "late drift": drifting(14, lambda weight: weight.add_(rank / 1000)),
        "one value differs": drifting(3, one_value),
        "one value differs late": drifting(14, one_value),
        "moments on one rank": with_moments_on_one_rank(),
        "refusals": [refusal(2.2), refusal(1.9), refusal(2.2, wrap=lambda model: model)],
        "ZeRO's room": [refusal(2.2, make=zero), refusal(1.9, make=zero)],
        "one rank's refusal": refusal_for_one_rank(),
        "lost trial": after_a_lost_trial(),
        "saved together": urgent_save(False, [0, 1]),
        "saved by each alone": urgent_save(True, [0, 1]),
        "saved by one alone": urgent_save(True, [0]),
        "branch": after_an_error_in_one_ranks_branch(),
    }
(folder / f"{rank}.json").write_text(json.dumps(results))
dist.barrier()  # Without it, old versions of gloo may hang as they shut down.
dist.destroy_process_group()
