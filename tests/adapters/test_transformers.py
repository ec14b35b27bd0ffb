import pytest
import torch
from accelerate import Accelerator
from pytest import approx
from torch_support import HALVING, sgd, used_rates
from transformers import Trainer, TrainerCallback, TrainingArguments

import paceline as pace
import paceline.torch
from paceline.transformers import Scheduler


class Probe(torch.nn.Module):
    """Its loss is the batch's label, and its gradient 1, so an update moves it by the rate."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, labels):
        return {"loss": (self.weight - self.weight.detach()).sum() + labels.mean()}


class Moves(TrainerCallback):
    def __init__(self):
        self.rates = []

    def on_optimizer_step(self, args, state, control, model, **kwargs):
        self.rates.append(-model.weight.item())
        model.weight.data.zero_()


def train(plan, losses, folder, resume=None, **options):
    defaults = {"num_train_epochs": 1, "save_strategy": "no", "logging_steps": 1}
    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        optim="sgd",
        max_grad_norm=0,
        use_cpu=True,
        warmup_steps=3,
        **{"report_to": "none", "disable_tqdm": True, **defaults, **options},
    )
    data, moves = [{"labels": float(loss)} for loss in losses], Moves()
    callbacks = [plan if isinstance(plan, Scheduler) else Scheduler(plan), moves]
    trainer = Trainer(
        Probe(), arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks
    )
    trainer.train(resume_from_checkpoint=resume)
    return moves.rates, trainer


def test_the_plan_replaces_the_trainers_schedule_and_is_what_it_logs(tmp_path):
    rates, trainer = train(HALVING, [1] * 5, tmp_path)
    logged = [row["learning_rate"] for row in trainer.state.log_history if "learning_rate" in row]
    assert rates == approx(logged) == HALVING(range(5)).tolist()
    assert "training_step" not in vars(trainer)


def test_accumulated_batches_make_one_step_with_their_mean_loss(tmp_path):
    plan = pace.Controller(HALVING, pace.Rule(pace.LastK(1)))
    rates, _ = train(plan, range(10), tmp_path, gradient_accumulation_steps=4, logging_steps=2)
    assert rates == approx([0.1, 0.05, 0.025])
    assert [event.value for event in plan.events] == [1.5, 5.5, 8.5]


def test_evaluations_are_fed_and_stop_the_trainer(tmp_path):
    cut = pace.Cut(0.5, floor=0.05, stop_at_floor=True)
    rules = [pace.Rule(pace.Patience(1), cut, metric=name) for name in ("eval_loss", "val_loss")]
    plan = pace.Controller(0.1, *rules)
    with pytest.warns(UserWarning, match="'val_loss', which this evaluation lacks.*eval_loss"):
        rates, trainer = train(plan, [1] * 50, tmp_path, eval_strategy="steps", eval_steps=2)
    assert rates == approx([0.1] * 4 + [0.05] * 2)
    before = plan.state_dict()
    trainer.evaluate()
    assert plan.state_dict() == before


@pytest.mark.parametrize("restore_callbacks", [False, True])
def test_a_resumed_run_equals_the_unbroken_one(tmp_path, restore_callbacks):
    def callback():
        plan = pace.Controller(
            pace.linear(1, 0.5, 40),
            pace.Rule(pace.Trend(7), pace.Cut(0.5)),
            pace.Rule(pace.Patience(3), pace.Cut(0.9), metric="eval_loss"),
        )
        return Scheduler(plan, sync_every=4)

    options = {"eval_strategy": "steps", "eval_steps": 5, "save_strategy": "steps", "save_steps": 5}
    options["restore_callback_states_from_checkpoint"] = restore_callbacks
    unbroken, resumed = callback(), callback()
    rates, _ = train(unbroken, [1] * 35, tmp_path, **options)
    rest, _ = train(resumed, [1] * 35, tmp_path, str(tmp_path / "checkpoint-10"), **options)
    assert rest == rates[10:]
    assert resumed.controller.events == unbroken.controller.events != []


def test_a_control_file_stops_the_trainer(tmp_path):
    (tmp_path / "orders").write_text("anneal: 2\n")
    callback = Scheduler(0.1, control_file=tmp_path / "orders")
    assert train(callback, [1] * 9, tmp_path)[0] == approx([0.1, 0.05])


def test_the_plain_scheduler_steps_and_saves_under_accelerate(tmp_path):
    accelerator, optimizer = Accelerator(cpu=True), sgd()
    plan = pace.Controller(HALVING, pace.Rule(pace.LastK(1)))
    optimizer, scheduler = accelerator.prepare(optimizer, paceline.torch.Scheduler(optimizer, plan))
    scheduler.step(2.0)
    accelerator.save_state(str(tmp_path))
    scheduler.step(3.0)
    accelerator.load_state(str(tmp_path))
    assert (used_rates(optimizer), [event.value for event in plan.events]) == ([0.05], [2.0])
