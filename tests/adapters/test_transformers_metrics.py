"""Rules on what a transformers trainer logs, and its fp16."""

import math
import random

import pytest
import torch
from pytest import approx
from torch_support import HALVING, Operations
from transformers import TrainingArguments
from transformers_support import InOrder, Probe, build

import paceline as pace
from paceline.transformers import Scheduler

pytestmark = pytest.mark.filterwarnings("error::UserWarning:paceline")

RUINED = 1000.0


class Fragile(torch.nn.Module):
    """`age` counts its updates. A label of 1 ruins it, which its loss never shows."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.register_buffer("age", torch.zeros(()))
        self.register_buffer("harm", torch.zeros(()))
        self.noise, self.seen = random.Random(0), []

    def forward(self, labels):
        noise, harm = self.noise.gauss(1, 0.02), self.harm.item()
        self.seen.append({"reward": noise - harm, "entropy": noise * (1 + harm)})
        self.age += 1
        self.harm += RUINED * labels.sum()
        return {"loss": (self.weight - self.weight.detach()).sum() * noise * (1 + harm) + 1}


class Averaging(InOrder):
    """As TRL's trainers do, it adds the means since the last row to the next."""

    def log(self, logs, *others):
        seen, self.model.seen = self.model.seen, []
        for name in ("reward", "entropy") if seen else ():
            logs[name] = sum(each[name] for each in seen) / len(seen)
        super().log(logs, *others)


class Restorations:
    def __init__(self, model):
        self.model, self.seen = model, []

    def __call__(self, event):
        if event.kind == "rollback":
            self.seen.append((event.metric, self.model.age.item(), self.model.harm.item()))


@pytest.mark.parametrize(("every", "ruining"), [(1, 100), (7, 281), (7, 287), (10, 305)])
@pytest.mark.parametrize("metric", ["grad_norm", "reward", "entropy"])
def test_a_rollback_on_a_logged_metric_precedes_the_harm(metric, every, ruining, tmp_path):
    """The harm is done by the first, the last or a middle update of a row."""
    rule = f"Rule(Divergence(), Rollback(), metric={metric!r})"
    back_to = rolled_back(rule, ruining, ruining + 25 * every, tmp_path, logging_steps=every)
    assert ruining - 8 * every <= back_to < ruining


@pytest.mark.parametrize(
    ("options", "ruining", "back_to"),
    [
        ({"logging_steps": 50}, 51, 49),
        ({"logging_steps": 50}, 99, 49),
        ({"logging_steps": 50}, 100, 99),  # The gradient of update 100 was still sound.
        ({"logging_steps": 50}, 20, 0),
        ({"logging_steps": 50, "logging_first_step": True}, 60, 49),
        ({"logging_steps": 0.25, "gradient_accumulation_steps": 2}, 2 * 30, 19),
    ],
)
def test_a_nan_in_grad_norm_undoes_all_since_the_last_sound_row(
    options, ruining, back_to, tmp_path
):
    rule = "Rule(NonFinite(), Rollback(), metric='grad_norm')"
    assert rolled_back(rule, ruining, 160, tmp_path, math.nan, **options) == back_to


def test_the_grad_norm_of_a_dropped_update_is_no_trouble(tmp_path):
    callback = Scheduler(rules="Rule(NonFinite(), Rollback(), metric='grad_norm')")
    options = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "use_cpu": True}
    args = TrainingArguments(str(tmp_path), per_device_train_batch_size=1, max_steps=3, **options)
    data = [{"labels": label} for label in (0.0, math.nan, 0.0)]
    model = Fragile()
    model.forward = lambda labels: {"loss": (model.weight * labels).sum()}
    InOrder(model, args, train_dataset=data, callbacks=[callback]).train()
    assert (callback.controller.events, callback.skipped) == ([], 1)


def rolled_back(rule, ruining, batches, folder, label=1.0, **options):
    """The updates that the one rollback of this run went back to. It must have undone the harm."""
    restorations = Restorations(model := Fragile())
    snapshots = pace.Snapshots(batches, every=1)  # So that a late onset cannot be hidden.
    callback = Scheduler(
        rules=rule, snapshots=snapshots, on_event=restorations, skip_non_finite=False
    )
    options |= {"save_strategy": "no", "report_to": "none", "use_cpu": True, "disable_tqdm": True}
    args = TrainingArguments(
        str(folder), per_device_train_batch_size=1, num_train_epochs=1, optim="sgd", **options
    )
    data = [{"labels": label if batch == ruining else 0.0} for batch in range(1, batches + 1)]
    trainer = Averaging(model, args, train_dataset=data, callbacks=[callback])
    trainer.train()
    ((reason, age, harm),) = restorations.seen
    (row,) = (row for row in trainer.state.log_history if "paceline/rollback" in row)
    assert (reason in rule, f"paceline/rollback_{reason}" in row, harm) == (True, True, 0)
    assert row["paceline/rollback_back_to"] == age / args.gradient_accumulation_steps
    return row["paceline/rollback_back_to"]


def test_a_rule_gets_each_logged_value_at_its_update(tmp_path):
    callback = Scheduler(rules="Rule(LastK(1), metric='grad_norm')")
    _, trainer = build(callback, [0] * 10, tmp_path, model=Fragile(), logging_steps=3)
    trainer.train()
    logged = [(row["step"], row["grad_norm"]) for row in trainer.state.log_history[:-1]]
    assert [(event.step, event.value) for event in callback.controller.events] == logged != []


def test_a_metric_that_is_never_logged_warns(tmp_path):
    _, trainer = build(Scheduler(rules="Rule(Spike(), metric='reward')"), [1] * 3, tmp_path)
    with pytest.warns(UserWarning, match="'reward', which the trainer does not log.*grad_norm"):
        trainer.train()


@pytest.mark.parametrize("options", [{"logging_steps": 500}, {"logging_strategy": "no"}])
def test_a_run_that_logs_no_row_warns(options, tmp_path):
    callback = Scheduler(rules="Rule(Divergence(), Rollback(), metric='grad_norm')")
    _, trainer = build(callback, [1] * 3, tmp_path, **options)
    with pytest.warns(UserWarning, match="'grad_norm', but .* 3 steps.*logging_steps"):
        trainer.train()


@pytest.mark.filterwarnings("error:.*logging_steps")
def test_a_guard_that_would_wait_most_of_the_run_for_its_rows_warns(tmp_path):
    def train(logging_steps):
        callback = Scheduler(rules="Rule(Divergence(), Rollback(), metric='grad_norm')")
        build(callback, [1] * 100, tmp_path, logging_steps=logging_steps)[1].train()

    with pytest.warns(UserWarning, match="24 values of 'grad_norm'.* 240 .*steps to 2 or less"):
        train(logging_steps=10)
    train(logging_steps=2)


@pytest.mark.parametrize(
    ("name", "greater_is_better", "mode", "cuts"),
    [
        ("quality", True, "", 0),
        ("quality", False, "", 3),
        ("quality", True, ", mode='min'", 3),
        ("score", False, "", 3),
        ("score", None, "", 0),
    ],
)
def test_a_rule_with_no_mode_takes_greater_is_better(name, greater_is_better, mode, cuts, tmp_path):
    callback = Scheduler(rules=f"Rule(Patience(1{mode}), Cut(0.5), metric='eval_{name}')")
    options = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": name}
    _, trainer = build(callback, [1] * 4, tmp_path, greater_is_better=greater_is_better, **options)
    trainer.compute_metrics = lambda _: {name: trainer.state.global_step}
    trainer.model.register_forward_hook(lambda _, __, out: out | {"logits": torch.ones(1)})
    trainer.train()
    assert len(callback.controller.events) == cuts


class Overflows(Probe):
    """Its loss is 1, and its gradient the label."""

    def forward(self, labels):
        return {"loss": _Slope.apply(self.weight, labels)}


class _Slope(torch.autograd.Function):
    @staticmethod
    def forward(context, weight, labels):
        context.slope = labels
        return torch.ones(())

    @staticmethod
    def backward(context, gradient):
        return gradient * context.slope, None


class Lists(torch.overrides.TorchFunctionMode):
    """Counts the reads that on a CPU are no operation."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function in (torch.Tensor.tolist, torch.Tensor.cpu)
        return function(*args, **(kwargs or {}))


def in_fp16(callback, gradients, folder, **options):
    rates, trainer = build(callback, gradients, folder, model=Overflows(), **options)
    # The trainer makes a scaler only on a GPU.
    trainer.accelerator.scaler, trainer.accelerator.native_amp = torch.amp.GradScaler("cpu"), True
    with Operations() as seen, Lists() as lists:
        trainer.train()
    return rates, seen.names.count("_local_scalar_dense") + lists.count


def test_a_fused_optimizers_skip_is_as_an_unfused_ones(tmp_path):
    gradients = [1, math.inf, 1, math.inf, math.inf, 1, 1]
    fused, _ = in_fp16(Scheduler(HALVING), gradients, tmp_path, optim="adamw_torch_fused")
    unfused, _ = in_fp16(Scheduler(HALVING), gradients, tmp_path, optim="adamw_torch")
    assert fused == approx(unfused) == [0.1, 0, 0.05, 0, 0, 0.025, 0.0125]


def test_a_skip_on_a_device_is_known_a_period_late_with_no_more_reads(tmp_path):
    """`sync_every` treats the CPU as a device."""
    gradients, options = [1, math.inf, *[1] * 14], {"optim": "adamw_torch_fused"}
    callback = Scheduler(HALVING, rules="Rule(Trend(100), Cut(0.5))", sync_every=4)
    rates, reads = in_fp16(callback, gradients, tmp_path, **options)
    assert rates[8:] == approx(HALVING(range(7, 15)), rel=1e-4)
    assert callback.controller.step == 15
    assert reads == in_fp16(None, gradients, tmp_path, **options)[1]


@pytest.mark.parametrize(("overflows", "kinds"), [(8, []), (30, ["stop"])])
def test_a_scalers_search_for_its_scale_is_no_blow_up_of_grad_norm(overflows, kinds, tmp_path):
    callback = Scheduler(rules="Rule(Divergence(), Stop(), metric='grad_norm')")
    in_fp16(callback, [math.inf] * overflows + [1] * 5, tmp_path)
    assert [event.kind for event in callback.controller.events] == kinds
