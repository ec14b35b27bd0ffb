import csv
import math
from contextlib import nullcontext

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning_support import QUIET, Probe, fit, loader_of
from pytest import approx
from torch_support import HALVING, Operations

import paceline as pace
from paceline.lightning import Scheduler

pytestmark = pytest.mark.filterwarnings("error:(A rule|Something else)")


def test_it_steps_once_per_update_and_not_per_epoch(tmp_path):
    assert fit(HALVING, [1] * 3, tmp_path, max_epochs=2)[0] == approx(HALVING(range(6)))


def test_accumulated_batches_make_one_step_with_their_mean_loss(tmp_path):
    plan = pace.Controller(HALVING, pace.Rule(pace.LastK(1)))
    rates, _ = fit(plan, range(10), tmp_path, accumulate_grad_batches=4)
    assert rates == approx([0.1, 0.05, 0.025 / 2])  # The last gradient is from 2 batches of 4.
    assert [event.value for event in plan.events] == [1.5, 5.5, 8.5]


def test_updates_that_the_scaler_skips_do_not_count(tmp_path):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    assert fit(HALVING, [1, torch.inf, 1], tmp_path, plugins=[plugin])[0] == approx([0.1, 0.05])


def test_validation_is_fed_without_the_sanity_check_and_stops_the_trainer(tmp_path):
    cut = pace.Cut(0.5, floor=0.05, stop_at_floor=True)
    plan = pace.Controller(0.1, pace.Rule(pace.Patience(1), cut, metric="val_loss"))
    rates, trainer = fit(plan, [1] * 2, tmp_path, validate=True, max_epochs=50)
    assert rates == approx([0.1] * 4 + [0.05] * 2)
    before = plan.state_dict()
    trainer.validate(Probe(), torch.utils.data.DataLoader(torch.ones(2)), verbose=False)
    assert plan.state_dict() == before


def test_without_validation_epoch_metrics_are_fed_and_a_missing_one_warns(tmp_path):
    rules = [pace.Rule(pace.LastK(1), metric=name) for name in ("train_metric", "val_los")]
    plan = pace.Controller(0.1, *rules)
    with pytest.warns(UserWarning, match="'val_los', which the trainer does not log.*train_metric"):
        fit(plan, [1] * 2, tmp_path, max_epochs=2)
    assert [event.step for event in plan.events] == [2, 4]


def test_manual_optimization_with_two_optimizers_is_one_step_per_batch(tmp_path):
    class Pair(Probe):
        def __init__(self):
            super().__init__()
            self.other = torch.nn.Parameter(torch.zeros(()))
            self.automatic_optimization = False

        def training_step(self, batch, index):
            for optimizer, weight in zip(self.optimizers(), [self.weight, self.other], strict=True):
                optimizer.zero_grad()
                self.manual_backward(weight * 1)
                optimizer.step()

        def configure_optimizers(self):
            return torch.optim.SGD([self.weight], lr=1.0), torch.optim.SGD([self.other], lr=2.0)

    assert fit(HALVING, [1] * 3, tmp_path, model=Pair())[0] == approx([0.05, 0.025, 0.0125])


@pytest.mark.parametrize("on_train_epoch_end", [False, True])
def test_a_resumed_fit_equals_the_unbroken_one(tmp_path, on_train_epoch_end):
    def callback():
        plan = pace.Controller(
            pace.linear(1, 0.5, 40),
            pace.Rule(pace.Trend(7), pace.Cut(0.5)),
            pace.Rule(pace.Patience(3), pace.Cut(0.9), metric="val_loss"),
        )
        return Scheduler(plan, sync_every=4)

    saver = pl.callbacks.ModelCheckpoint(
        tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=on_train_epoch_end
    )
    options = {"validate": True, "max_epochs": 7}
    unbroken, resumed = callback(), callback()
    rates, _ = fit(unbroken, [1] * 5, tmp_path, saver=saver, **options)
    rest, _ = fit(resumed, [1] * 5, tmp_path, resume=tmp_path / "epoch=1.ckpt", **options)
    assert rest == rates[10:]
    assert resumed.controller.events == unbroken.controller.events != []


def test_a_second_fit_from_scratch_starts_the_plan_again(tmp_path):
    callback = Scheduler(HALVING)
    assert fit(callback, [1] * 2, tmp_path)[0] == fit(callback, [1] * 2, tmp_path)[0]


def test_a_control_file_stops_the_trainer(tmp_path):
    (tmp_path / "orders").write_text("anneal: 2\n")
    callback = Scheduler(0.1, control_file=tmp_path / "orders")
    assert fit(callback, [1] * 9, tmp_path)[0] == approx([0.1, 0.05])


def test_a_fresh_fit_after_validating_a_checkpoint_starts_from_step_zero(tmp_path):
    callback = Scheduler(HALVING)
    fit(HALVING, [1] * 3, tmp_path)[1].save_checkpoint(tmp_path / "saved.ckpt")
    trainer = pl.Trainer(callbacks=[callback], max_epochs=1, limit_val_batches=1, **QUIET)
    trainer.validate(
        model := Probe(), loader_of(1), ckpt_path=tmp_path / "saved.ckpt", verbose=False
    )
    trainer.fit(model, loader_of(2))
    assert model.rates == approx([0.1, 0.05])


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(lambda: torch.ones(()), None)


@pytest.mark.parametrize(
    ("options", "epoch"),
    [
        ({"max_epochs": 3, "accumulate_grad_batches": 4}, 2),
        ({"max_epochs": 3, "max_steps": 9}, 7),
        ({"max_steps": 9, "accumulate_grad_batches": 2}, 4),
        ({"max_epochs": 2, "limit_train_batches": 0.5}, 3),
        ({"max_epochs": 3, "others": [pl.callbacks.GradientAccumulationScheduler({1: 3})]}, 7),
        ({"max_epochs": 2, "limit_train_batches": 5, "data": Endless()}, 5),
    ],
)
def test_total_and_epoch_are_what_the_trainer_runs(options, epoch):
    seen, options = [], dict(options)
    callback = Scheduler(lambda run: seen.append((run.total, run.epoch, run.lr)) or 0.1)
    data = torch.utils.data.DataLoader(options.pop("data", torch.ones(20)), batch_size=3)
    trainer = pl.Trainer(callbacks=[callback, *options.pop("others", [])], **options, **QUIET)
    trainer.fit(Probe(), data)
    assert seen == [(trainer.global_step, epoch, 3.0)]


@pytest.mark.parametrize(
    ("plan", "options", "advice"),
    [("1 / total", {"max_epochs": 1}, "max_steps"), ("1 / epoch", {"max_steps": 5}, "limit_train")],
)
def test_an_unknown_length_says_what_to_set(plan, options, advice):
    trainer = pl.Trainer(callbacks=[Scheduler(plan)], **options, **QUIET)
    with pytest.raises(ValueError, match=f"is not known.*{advice}"):
        trainer.fit(Probe(), torch.utils.data.DataLoader(Endless()))


@pytest.mark.parametrize("validate", [False, True])
def test_metrics_of_the_training_epoch_are_fed_in_that_epoch_and_before_its_checkpoint(
    tmp_path, validate
):
    class Logging(Probe):
        def training_step(self, batch, index):
            self.log("mean", float(self.current_epoch), on_step=True, on_epoch=True)
            return super().training_step(batch, index)

        def on_train_epoch_end(self):
            self.log("last", 10.0 + self.current_epoch)

    plan = pace.Controller(0.1, *(pace.Rule(pace.LastK(1), metric=m) for m in ("mean", "last")))
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "saved", save_on_train_epoch_end=True)
    _, trainer = fit(
        plan, [1] * 2, tmp_path, model=Logging(), saver=saver, validate=validate, max_epochs=2
    )
    assert [(event.step, event.value) for event in plan.events] == [
        (2, 0),
        (2, 10),
        (4, 1),
        (4, 11),
    ]
    saved = torch.load(tmp_path / "saved.ckpt")["callbacks"]["paceline.Scheduler"]
    assert saved["controller"] == plan.state_dict()
    assert trainer.early_stopping_callbacks == []


@pytest.mark.parametrize("has_own", [False, True])
def test_during_a_fit_the_trainers_early_stopping_is_the_users_own_or_none(tmp_path, has_own):
    seen = []

    class Looking(Probe):
        def on_train_epoch_end(self):
            self.log("last", 1.0)
            seen.append((self.trainer.early_stopping_callback, self.trainer.checkpoint_callback))

    own = pl.callbacks.EarlyStopping("last") if has_own else None
    plan = pace.Controller(0.1, pace.Rule(pace.LastK(1), metric="last"))
    fit(plan, [1] * 2, tmp_path, model=Looking(), others=[own] if own else [], max_epochs=2)
    assert seen == [(own, None)] * 2
    assert [event.step for event in plan.events] == [2, 4]


def test_a_metric_that_updates_log_reaches_its_rule_at_each_of_those(tmp_path):
    class Logging(Probe):
        def training_step(self, batch, index):
            if index % 2:
                self.log_dict({"entropy": float(index), "counted": float(index)})
            return super().training_step(batch, index)

    rules = pace.Rule(pace.Trend(3), metric="entropy"), pace.Rule(pace.LastK(1), metric="counted")
    fit(plan := pace.Controller(0.1, *rules), [1] * 13, tmp_path, model=Logging())
    expected = [(6, "entropy", 5), (12, "entropy", 11), (13, "counted", 11)]
    assert [(event.step, event.metric, event.value) for event in plan.events] == expected


def test_a_finetuned_backbone_keeps_its_share_of_the_current_rate(tmp_path):
    class Tuned(Probe):
        def __init__(self):
            super().__init__()
            self.backbone, self.seen = torch.nn.Linear(1, 1), []

        def on_before_optimizer_step(self, optimizer):
            self.seen.append([group["lr"] for group in optimizer.param_groups])

        def configure_optimizers(self):
            return torch.optim.SGD([self.weight], lr=1e-3)

    def callbacks():
        return [pl.callbacks.BackboneFinetuning(1)]

    plan, model = pace.multistep(0.1, [3], 0.5), Tuned()
    fit(plan, [1] * 2, tmp_path, model=model, others=callbacks(), max_epochs=3)
    expected = [[0.1]] * 2 + [[0.1, 0.01], [0.05, 0.005]] + [[0.05, 0.02]] * 2
    assert model.seen == [approx(rates) for rates in expected]


def test_weight_averaging_warns_once_that_its_rate_is_replaced(tmp_path):
    others = [pl.callbacks.StochasticWeightAveraging(0.7, swa_epoch_start=2)]
    with pytest.warns(UserWarning, match="Something else has written") as caught:
        rates, _ = fit(0.1, [1] * 2, tmp_path, others=others, max_epochs=5)
    assert sum("Something else" in str(each.message) for each in caught) == 1
    assert rates == approx([0.1] * 10)


def test_the_pytorch_lightning_package_and_a_process_group_work():
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, index):
            self.log("metric", 1.0, on_step=False, on_epoch=True)
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    plan = "Controller(0.1, Rule(Patience(1), Cut(0.5), metric='metric'))"
    callbacks = [Scheduler(plan, process_group=None)]
    pytorch_lightning.Trainer(callbacks=callbacks, max_epochs=3, **QUIET).fit(
        model := Old(), loader_of(1)
    )
    assert model.weight.item() == approx(-0.25)


@pytest.mark.parametrize("fused", [False, True])
def test_fp16_reads_no_more_than_the_trainer_does_alone(tmp_path, fused):
    class Quiet(Probe):
        on_train_batch_end = pl.LightningModule.on_train_batch_end

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), fused=fused)

    def reads(callback):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        with Operations() as seen:
            fit(callback, [1] * 9, tmp_path, model=Quiet(), plugins=[plugin])
        return seen.names.count("_local_scalar_dense")

    plan = pace.Controller(0.1, pace.Rule(pace.Trend(5)))
    assert reads(Scheduler(plan, sync_every=4)) == reads(None)


def test_nans_for_good_under_fp16_stop_the_run(tmp_path):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    plan = pace.Controller(0.1, pace.Rule(pace.NonFinite(3), pace.Stop()))
    _, trainer = fit(plan, [1, 1, *[math.inf] * 20], tmp_path, plugins=[plugin])
    assert (plan.step, trainer.global_step) == (2, 5)


def test_a_decision_is_printed_and_logged(tmp_path, capsys):
    logger = pl.loggers.CSVLogger(tmp_path)
    fit("Controller(0.1, Rule(Trend(3), Cut(0.5)))", [1] * 4, tmp_path, logger=logger)
    assert capsys.readouterr().out == "paceline: step 3: cut (loss = 1), rate 0.1 -> 0.05\n"
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = [(row["step"], row["paceline/cut"]) for row in csv.DictReader(file)]
    assert ("3", "0.05") in rows


@pytest.mark.filterwarnings("ignore:The saved plan differs")
def test_total_is_right_after_resumes_with_other_batch_sizes(tmp_path):
    resume = None
    for epochs, batch_size, total in (2, 1, 16), (4, 2, 24), (5, 2, 28), (6, 1, 36):
        callback = Scheduler("1 / total")
        trainer = pl.Trainer(callbacks=[callback], max_epochs=epochs, limit_val_batches=0, **QUIET)
        trainer.fit(Probe(), loader_of(8, batch_size=batch_size), ckpt_path=resume)
        trainer.save_checkpoint(resume := tmp_path / "saved.ckpt")
        assert (1 / callback.controller.rate, trainer.global_step) == (approx(total), total)


@pytest.mark.parametrize("done", [4, 6])
def test_total_counts_the_epoch_that_a_second_fit_repeats_after_an_interrupt(done, tmp_path):
    class Interrupt(pl.Callback):
        trainer = None

        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == done and self.trainer is None:
                self.trainer = trainer
                raise KeyboardInterrupt

    model, interrupt = Probe(), Interrupt()
    with pytest.raises(SystemExit):
        fit("total - step", [1] * 4, tmp_path, model=model, others=[interrupt], max_epochs=3)
    with pytest.warns(UserWarning, match="saved plan differs") if done % 4 else nullcontext():
        interrupt.trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4)))
    assert model.rates[done:] == [8, 7, 6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize(("saved_at", "options"), [(10, {}), (8, {"val_check_interval": 3})])
def test_a_checkpoint_from_just_before_a_validation_resumes_to_the_same_decisions(
    tmp_path, saved_at, options
):
    plan = "Controller(0.1, Rule(Patience(2), Cut(0.5), metric='val_loss'))"
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    options, unbroken, resumed = {"max_epochs": 5, **options}, Scheduler(plan), Scheduler(plan)
    rates, _ = fit(unbroken, [1] * 5, tmp_path, validate=True, saver=saver, **options)
    resume = tmp_path / f"step={saved_at}.ckpt"
    rest, _ = fit(resumed, [1] * 5, tmp_path, validate=True, resume=resume, **options)
    assert rest[1:] == rates[saved_at + 1 :]  # The saved weight still holds its last move.
    assert resumed.controller.events == unbroken.controller.events != []


class SkipsAQuarter(Probe):
    def training_step(self, batch, index):
        return None if index % 4 == 1 else super().training_step(batch, index)


class AccumulatesByHand(Probe):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        if index % 4 == 3:
            self.weight.grad = torch.ones(())
            self.optimizers().step()


class ChangesItsAccumulation(Probe):
    def on_train_batch_start(self, batch, index):
        self.trainer.accumulate_grad_batches = 1 if self.global_step < 12 else 4


@pytest.mark.parametrize("model", [SkipsAQuarter, AccumulatesByHand, ChangesItsAccumulation])
@pytest.mark.parametrize("limit", [{}, {"max_steps": 1000}])
def test_a_plan_that_uses_total_ends_when_the_run_does(tmp_path, model, limit):
    callback = Scheduler("linear(1, 0, total)")
    rates, _ = fit(callback, [1] * 20, tmp_path, model=model(), max_epochs=4, **limit)
    assert (callback.controller.step, callback.controller.rate) == (80, 0)
    assert rates[-1] <= 4.001 / 80
    assert rates == sorted(rates, reverse=True)


@pytest.mark.filterwarnings("ignore:The saved plan differs")
def test_accumulation_by_hand_resumes_into_a_longer_run(tmp_path):
    _, trainer = fit("total - step", [1] * 8, tmp_path, model=AccumulatesByHand(), max_epochs=2)
    trainer.save_checkpoint(resume := tmp_path / "saved.ckpt")
    options = {"model": AccumulatesByHand(), "resume": resume, "max_epochs": 4}
    assert fit("total - step", [1] * 8, tmp_path, **options)[0] == [16, 12, 8, 4]


def test_a_plan_with_no_total_counts_only_real_updates(tmp_path):
    assert fit(HALVING, [1] * 8, tmp_path, model=AccumulatesByHand())[0] == approx([0.1, 0.05])


@pytest.mark.parametrize("action", ["Stop", "Rollback"])
def test_a_nan_loss_that_is_returned_as_none_fires_a_rule_on_blow_ups(tmp_path, action):
    class Guarded(Probe):
        on_train_batch_end = pl.LightningModule.on_train_batch_end

        def training_step(self, batch, index):
            if index == 10:
                self.weight.data.fill_(math.nan)
            loss = (self.weight - batch).square().sum()
            return loss if loss.isfinite() else None

    callback = Scheduler(f"Controller(0.1, Rule(Divergence(), {action}()))")
    fit(callback, [1] * 60, tmp_path, model=(model := Guarded()))
    assert [event.kind for event in callback.controller.events] == ["nonfinite", action.lower()]
    assert action == "Stop" or model.weight.item() == approx(1, abs=1e-3)


def test_batches_that_are_skipped_for_other_reasons_fire_none(tmp_path):
    callback = Scheduler("Controller(0.1, Rule(NonFinite(), Stop()))")
    assert len(fit(callback, [1] * 20, tmp_path, model=SkipsAQuarter())[0]) == 15


@pytest.mark.parametrize("average_comes_first", [False, True])
def test_an_average_that_a_callback_keeps_is_restored(tmp_path, average_comes_first):
    class Model(Probe):
        on_train_batch_end = pl.LightningModule.on_train_batch_end

        def training_step(self, batch, index):
            return (self.weight - batch).square().sum()

    ours = Scheduler("Controller(0.1, Rule(Divergence(), Rollback()))")
    others = [pl.callbacks.EMAWeightAveraging(decay=0.5), ours][:: 1 if average_comes_first else -1]
    fit(None, [1] * 70 + [math.nan] + [1] * 40, tmp_path, model=(model := Model()), others=others)
    assert model.weight.item() == approx(1, abs=1e-3)


def test_a_rollback_on_a_logged_metric_goes_back_to_before_its_last_sound_value(tmp_path):
    class Model(Probe):
        def training_step(self, batch, index):
            if index % 10 == 9:
                self.log("entropy", math.nan if index == 29 else 1.0)
            return super().training_step(batch, index)

    plan, logger = (
        "Controller(0.1, Rule(NonFinite(), Rollback(), metric='entropy'))",
        pl.loggers.CSVLogger(tmp_path),
    )
    callback = Scheduler(plan, snapshots=pace.Snapshots(20, every=4))
    fit(callback, [1] * 32, tmp_path, model=Model(), logger=logger)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        assert {row["paceline/rollback_back_to"] for row in csv.DictReader(file)} - {""} == {"16.0"}


def test_a_rule_with_no_mode_takes_that_of_the_trainers_own_monitor(tmp_path):
    class Model(Probe):
        def validation_step(self, batch, index):
            self.log("quality", float(self.current_epoch))

    callback = Scheduler(0.1, rules="Rule(Patience(2), Stop(), metric='quality')")
    others = [pl.callbacks.EarlyStopping("quality", mode="max")]
    options = {"model": Model(), "validate": True, "others": others, "max_epochs": 5}
    assert len(fit(callback, [1], tmp_path, **options)[0]) == 5


def test_rules_alone_are_refused_where_they_would_silence_the_modules_scheduler(tmp_path):
    class Model(Probe):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    with pytest.raises(ValueError, match="Write that schedule as the plan"):
        fit(Scheduler(rules="Rule(Divergence(), Stop())"), [1], tmp_path, model=Model())
