import json
import math

import pytest
import torch
from accelerate import Accelerator
from pytest import approx
from torch_support import HALVING, Operations, sgd, used_rates
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers_support import Moves, Probe, build, train

import paceline as pace
import paceline.torch
from paceline.transformers import Scheduler

pytestmark = pytest.mark.filterwarnings("error:(A rule|Something else|learning_rate=)")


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
    with pytest.warns(UserWarning, match="'val_loss', which the trainer does not log.*eval_loss"):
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


class Fails(TrainerCallback):
    def __init__(self, error, step):
        self.error, self.step = error, step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.step = None
            raise self.error


def test_after_ctrl_c_the_plan_starts_again_with_the_trainer(tmp_path):
    rates, trainer = build(HALVING, [1] * 8, tmp_path, [Fails(KeyboardInterrupt(), 6)])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train()
    assert rates == approx(HALVING([*range(6), *range(8)]))


def test_a_retry_with_a_smaller_batch_starts_a_plan_that_fits_it(tmp_path):
    others = [Fails(RuntimeError("CUDA out of memory."), 2)]
    options = {"auto_find_batch_size": True, "per_device_train_batch_size": 2, "learning_rate": 0.8}
    rates, _ = train("linear(lr, 0, total)", [1] * 8, tmp_path, others=others, **options)
    assert rates == approx([0.8, 0.6] + [0.8 - 0.1 * step for step in range(8)])


@pytest.mark.parametrize(
    ("options", "epoch"),
    [
        ({"num_train_epochs": 3, "gradient_accumulation_steps": 4}, 2),
        ({"num_train_epochs": 1.5}, 7),
        ({"max_steps": 9, "dataloader_drop_last": True}, 6),
    ],
)
def test_total_and_epoch_are_what_the_trainer_runs(tmp_path, options, epoch):
    seen = []
    options = {**options, "per_device_train_batch_size": 3, "learning_rate": 0.25}
    rates, _ = train(
        lambda run: seen.append((run.total, run.epoch)) or run.lr, [1] * 20, tmp_path, **options
    )
    assert (seen, rates) == ([(len(rates), epoch)], [0.25] * len(rates))


def test_an_iterable_data_set_has_a_total_and_no_epoch(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(lambda: {"labels": 1.0}, None)

    def run(plan):
        rates, trainer = build(plan, [1], tmp_path, max_steps=4)
        trainer.train_dataset = Stream()
        trainer.train()
        return rates

    assert run("1 / total") == [0.25] * 4
    with pytest.raises(ValueError, match=r"'epoch', which is not known.*max_steps"):
        run("1 / epoch")


def test_a_learning_rate_that_the_plan_ignores_warns(tmp_path):
    with pytest.warns(UserWarning, match=r"learning_rate=0.3 has no effect.*write `lr`"):
        train("cosine(0.1, 0, 4)", [1] * 2, tmp_path, learning_rate=0.3)
    assert train("cosine(0.1, 0, 4)", [1], tmp_path, learning_rate=0.1)[0] == approx([0.1])


@pytest.mark.parametrize("action", ["Stop()", "Anneal(2)"])
def test_a_run_that_ends_between_saves_is_saved_and_evaluated(tmp_path, action, capsys):
    options = {
        "eval_strategy": "steps",
        "eval_steps": 50,
        "save_strategy": "steps",
        "save_steps": 50,
    }
    rates, trainer = train(
        f"Controller(0.1, Rule(Trend(3), {action}))", [1] * 20, tmp_path, **options
    )
    saved = json.loads((tmp_path / f"checkpoint-{len(rates)}" / "trainer_state.json").read_text())
    assert [row["step"] for row in saved["log_history"] if "eval_loss" in row] == [len(rates)]
    history = trainer.state.log_history
    assert [row["paceline/stop_step"] for row in history if "paceline/stop" in row] == [len(rates)]
    assert [row["step"] for row in history if "loss" in row] == [*range(1, len(rates) + 1)]
    assert f"paceline: step {len(rates)}: stop" in capsys.readouterr().out


def test_a_rule_on_the_second_of_two_evaluation_sets_gives_no_warning(tmp_path):
    plan = pace.Controller(0.1, pace.Rule(pace.LastK(1), metric="eval_b_loss"))
    _, trainer = build(plan, [1] * 4, tmp_path, eval_strategy="steps", eval_steps=2)
    trainer.eval_dataset = {"a": [{"labels": 5.0}], "b": [{"labels": 7.0}]}
    trainer.train()
    assert [(event.step, event.value) for event in plan.events] == [(2, 7), (4, 7)]


def test_layer_wise_optimizers_use_the_plan(tmp_path):
    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attn = torch.nn.Linear(4, 4)

        def forward(self, labels):
            return {"loss": self.attn(torch.ones(4)).sum()}

    options = {
        "optim": "apollo_adamw_layerwise",
        "optim_target_modules": ["attn"],
        "optim_args": "rank=2",
    }
    arguments = TrainingArguments(
        str(tmp_path), max_steps=4, use_cpu=True, report_to="none", **options
    )
    model = Layers()
    bias = model.attn.bias.detach().clone()
    Trainer(
        model, arguments, train_dataset=[{"labels": 0.0}], callbacks=[Scheduler(HALVING)]
    ).train()
    # With a constant gradient, each of Adam's updates is the rate.
    assert (bias - model.attn.bias).tolist() == approx([sum(HALVING(range(4)))] * 4, rel=1e-3)


def test_under_fp16_skipped_updates_do_not_count_and_the_scale_is_not_read(tmp_path):
    class Overflows(Probe):
        def forward(self, labels):
            return {"loss": (self.weight - self.weight.detach() + 1).sum() * labels.mean()}

    def run(plan):
        rates, trainer = build(plan, [1, math.inf, 1, 1], tmp_path, model=Overflows())
        # The trainer makes a scaler only on a GPU.
        trainer.accelerator.scaler, trainer.accelerator.native_amp = (
            torch.amp.GradScaler("cpu"),
            True,
        )
        with Operations() as seen:
            trainer.train()
        return rates, seen.names.count("_local_scalar_dense")

    rates, reads = run(HALVING)
    assert (rates, reads) == (approx([0.1, 0, 0.05, 0.025]), run(None)[1])


@pytest.mark.filterwarnings("ignore:The saved plan differs")
def test_a_new_learning_rate_wins_on_resuming(tmp_path):
    for epochs, rate in enumerate([0.5, 0.25, 0.25], 1):
        options = {"num_train_epochs": epochs, "learning_rate": rate, "save_strategy": "epoch"}
        assert train("lr", [1] * 2, tmp_path, epochs > 1 or None, **options)[0] == [rate] * 2


def test_a_rule_on_a_metric_warns_if_the_trainer_never_evaluates(tmp_path):
    with pytest.warns(UserWarning, match="'eval_loss', but this trainer never evaluates"):
        train("Controller(0.1, Rule(Patience(3), Stop(), metric='eval_loss'))", [1], tmp_path)


def test_a_checkpoint_from_just_before_an_evaluation_resumes_to_the_same_decisions(tmp_path):
    plan = "Controller(0.1, Rule(Patience(2), Cut(0.5), metric='eval_loss'))"
    options = {"eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 10}
    options, unbroken, resumed = (
        {"num_train_epochs": 5, **options},
        Scheduler(plan),
        Scheduler(plan),
    )
    rates, _ = train(unbroken, [1] * 5, tmp_path, **options)
    assert (
        train(resumed, [1] * 5, tmp_path, str(tmp_path / "checkpoint-10"), **options)[0]
        == rates[10:]
    )
    assert resumed.controller.events == unbroken.controller.events != []


def test_a_run_that_was_stopped_in_mid_epoch_is_resumed_to_no_update_and_no_save(tmp_path):
    for resume in None, True, True:
        options = {"save_strategy": "steps", "save_steps": 50}
        rates, _ = train(
            "Controller(0.1, Rule(Trend(3), Stop()))", [1] * 9, tmp_path, resume, **options
        )
        assert len(rates) == (0 if resume else 3)
        assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]


def test_an_anneal_that_is_applied_between_two_trainings_starts_at_the_resumed_step(tmp_path):
    callback, options = Scheduler("0.4 + 0 * total"), {"save_strategy": "steps", "save_steps": 4}
    rates, trainer = train(callback, [1] * 12, tmp_path, **options)
    callback.controller.apply(pace.Anneal(4))
    trainer.train(str(tmp_path / "checkpoint-4"))
    assert rates[12:] == approx([0.4, 0.3, 0.2, 0.1])


def test_an_early_stop_with_a_nan_among_the_pending_losses_returns_the_best_model(tmp_path):
    class Fits(Probe):
        def forward(self, labels):
            return {"loss": (self.weight - labels).square().sum()}

    class Ruins(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **kwargs):
            model.weight.data.mul_(math.nan if state.global_step == 25 else 1)

        def on_evaluate(self, args, state, control, **kwargs):
            control.should_training_stop |= state.global_step == 30

    plan = "Controller(0.1, Rule(Divergence(), Rollback()))"
    callback = Scheduler(plan, sync_every=32, snapshots=pace.Snapshots(every=13))
    options = {
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "eval_steps": 10,
        "save_steps": 10,
    }
    options |= {"load_best_model_at_end": True, "save_total_limit": 1, "model": (model := Fits())}
    _, trainer = build(callback, [1] * 99, tmp_path, [Ruins()], **options)
    trainer.remove_callback(Moves)
    trainer.train()
    assert model.weight.item() == approx(1 - 0.8**20)


def test_a_deadline_leaves_out_a_last_evaluation_that_there_is_no_time_for(tmp_path):
    class Clock(TrainerCallback):
        now = 0

        def on_step_begin(self, *_, **__):
            self.now += 10

        def on_evaluate(self, *_, **__):
            self.now += 600

    clock, options = Clock(), {"eval_strategy": "steps", "eval_steps": 250, "max_steps": 999}
    callback = Scheduler(0.1, deadline=pace.Deadline(3600, clock=lambda: clock.now))
    rates, _ = train(callback, [1] * 9, tmp_path, others=[clock], **options)
    assert (3100 < clock.now <= 3600, rates[-1] < 0.005) == (True, True)
