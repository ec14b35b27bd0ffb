import copy
import math

import pytest
from keras_support import BACKEND, IS_TF_KERAS, dataset, fit, keras, label_as_loss, probe, weight_of
from support import rates_of

import paceline as pace
from paceline.keras import Scheduler

HALVING = 0.1 * 0.5**pace.step
COMPILERS = [False, True] if BACKEND == "tensorflow" else ["auto"]


def close(values):
    return pytest.approx(list(values), rel=1e-5, abs=1e-6)


def recording(schedule=HALVING):
    return pace.Controller(schedule, pace.Rule(pace.LastK(1)))


def fed(plan):
    return [event.value for event in plan.events]


@pytest.mark.parametrize("jit_compile", COMPILERS)
def test_each_update_uses_the_plans_rate_and_gives_its_own_loss(jit_compile):
    model, plan = probe(jit_compile=jit_compile), recording()
    options = {"batch_size": 2, "epochs": 2, "validation_data": dataset([50])}
    moves = fit(model, [1, 1, 3, 3, 8], Scheduler(plan), **options)
    assert moves == close(HALVING(range(6)))
    assert fed(plan) == [1, 3, 8] * 2
    assert model.history.history["learning_rate"] == HALVING([2, 5]).tolist()
    assert model.history.history["loss"] == close([3.2, 3.2])
    assert model.evaluate(*dataset([4]), verbose=0) == 4


def test_a_bare_callback_stays_in_order():
    model, plan = probe(), recording(pace.linear(0.1, 0, 200))
    model.fit(
        *dataset(range(200)), batch_size=1, shuffle=False, verbose=0, callbacks=Scheduler(plan)
    )
    assert fed(plan) == list(range(200))
    assert weight_of(model) == pytest.approx(-10.05, rel=1e-5)


def test_one_infinite_loss_does_not_poison_the_epoch():
    plan = pace.Controller(0.1, pace.Rule(pace.LastK(1)))
    model = probe()
    model.compile(model.optimizer, lambda label, output: output * 0 + label)
    fit(model, [1, math.inf, 2], Scheduler(plan))
    assert fed(plan) == [1, math.inf, 2]


def test_a_model_that_was_already_trained_is_traced_again():
    model, plan = probe(), pace.Controller(0.1, pace.Rule(pace.LastK(1)))
    fit(model, [5, 6])
    with pytest.warns(UserWarning, match="holds no paceline state"):
        fit(model, [1, 3], Scheduler(plan))
    assert (fed(plan), plan.step) == ([1, 3], 4)
    assert fit(model, [5, 6]) == close([0.1, 0.1])
    assert plan.step == 4


def test_cuts_through_a_warmup_and_a_stop_take_effect_at_once():
    def plan():
        cut = pace.Cut(0.5, floor=0.03, stop_at_floor=True)
        return pace.Controller(pace.warmup(0.1, 3), pace.Rule(pace.Trend(4), cut))

    moves = fit(probe(), [1] * 10, Scheduler(plan()), epochs=9)
    assert moves == close(rates_of(plan(), [1] * 15))


def test_by_epoch_rules_get_the_epochs_mean():
    plan = recording()
    moves = fit(probe(), [1, 3], Scheduler(plan, unit="epoch"), epochs=3)
    assert (moves, fed(plan)) == (close([0.1, 0.1, 0.05, 0.05, 0.025, 0.025]), [2, 2, 2])


def test_logged_metrics_are_fed_at_each_epochs_end_and_a_missing_one_warns():
    rules = [pace.Rule(pace.Patience(1), pace.Cut(0.5), metric=m) for m in ("val_loss", "val_acc")]
    scheduler = Scheduler(pace.Controller(0.1, *rules))
    with pytest.warns(UserWarning, match="'val_acc', which .* does not log.*loss, val_loss"):
        moves = fit(probe(), [1], scheduler, epochs=4, validation_data=dataset([1]))
    assert moves == close([0.1, 0.1, 0.05, 0.025])


if BACKEND != "torch":  # Keras runs one step per execution there.

    @pytest.mark.parametrize("jit_compile", COMPILERS)
    def test_an_execution_of_several_steps_counts_them_all(jit_compile):
        model, plan = probe(steps_per_execution=2, jit_compile=jit_compile), recording()
        moves = fit(model, [1, 2, 3, 4, 5], Scheduler(plan), epochs=2)
        assert moves == close(HALVING([0, 2, 4, 5, 7, 9]) * [2, 2, 1, 2, 2, 1])
        assert fed(plan) == [1, 2, 3, 4, 5] * 2


if not IS_TF_KERAS:  # It cannot accumulate.

    def test_accumulated_batches_make_one_step_with_their_mean_loss():
        model, plan = probe(keras.optimizers.SGD(gradient_accumulation_steps=4)), recording()
        moves = fit(model, [1, 2, 3, 4, 5, 6], Scheduler(plan), epochs=2)
        assert moves == close([0, 0, 0, 0.1, 0, 0, 0, 0.05, 0, 0, 0, 0.025])
        assert fed(plan) == [2.5, 3.5, 4.5]


@pytest.mark.parametrize("per_execution", [1] if BACKEND == "torch" else [1, 3])
def test_updates_that_loss_scaling_skips_do_not_count(per_execution):
    optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD())
    model, plan = probe(optimizer, steps_per_execution=per_execution), recording()
    moves = fit(model, [1, math.inf, 2, 3], Scheduler(plan))
    assert moves == close([0.1, 0, 0.05, 0.025] if per_execution == 1 else [0.2, 0.025])
    assert fed(plan) == [1, 2, 3]


def test_the_rate_is_assigned_only_when_it_changes():
    class Meddler(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.optimizer.learning_rate = 0.5

    plan = pace.multistep(0.1, [2])
    assert fit(probe(), [1] * 3, Scheduler(plan), Meddler()) == close([0.1, 0.5, 0.01])


def test_a_fit_that_raises_leaves_no_effect_on_the_next():
    class Crash(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            raise KeyboardInterrupt

    model, plan = probe(), recording()
    with pytest.raises(KeyboardInterrupt):
        fit(model, [1, 2], Scheduler(plan), Crash())
    assert len(fit(model, [1, 2])) == plan.step == 2
    assert fit(model, [7], Scheduler(plan)) == close([0.025])
    assert fed(plan) == [1, 2, 7]


def test_a_new_model_starts_the_plan_again():
    scheduler = Scheduler(HALVING)
    assert fit(probe(), [1] * 3, scheduler) == fit(probe(), [1] * 3, scheduler)


def test_a_control_file_steers_the_fit(tmp_path):
    (tmp_path / "orders").write_text("learning_rate: 0.4\nanneal: 2\n")
    scheduler = Scheduler(0.1, control_file=tmp_path / "orders")
    assert fit(probe(), [1] * 9, scheduler) == close([0.4, 0.2])


def test_an_optimizer_with_a_schedule_is_refused():
    model = probe(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 10)))
    with pytest.raises(TypeError, match="build it with a number"):
        fit(model, [1], Scheduler(0.1))


@pytest.mark.parametrize(("unit", "total", "epoch"), [("step", 9, 3), ("epoch", 3, 1)])
def test_the_fit_supplies_total_epoch_and_the_optimizers_own_rate(unit, total, epoch):
    seen = []
    callback = Scheduler(lambda run: seen.append((run.total, run.epoch, run.lr)) or 0.01, unit=unit)
    model = probe(keras.optimizers.SGD(3e-4))
    fit(model, [1] * 5, callback, batch_size=2, epochs=3)
    fit(model, [1] * 5, callback, batch_size=2, initial_epoch=3, epochs=6)
    assert seen == [(total, epoch, 3e-4), (2 * total, epoch, 3e-4)]


if not IS_TF_KERAS:

    def test_total_counts_updates_under_accumulation():
        model, callback = (
            probe(keras.optimizers.SGD(gradient_accumulation_steps=2)),
            Scheduler("total"),
        )
        fit(model, [1] * 5, callback, epochs=3)
        assert callback.controller.rate == callback.controller.updates == 7

    def test_a_model_may_list_its_own_metrics():
        class Listing(keras.Sequential):
            @property
            def metrics(self):
                return [self.tracker]

            def compute_loss(self, x=None, y=None, y_pred=None, *args, **kwargs):
                self.tracker.update_state(loss := super().compute_loss(x, y, y_pred))
                return loss

        model, plan = Listing([keras.Input((1,)), *probe().layers]), recording()
        model.tracker = keras.metrics.Mean(name="loss")
        model.compile(keras.optimizers.SGD(), label_as_loss)
        assert fit(model, [1, 3, 8], Scheduler(plan)) == close(HALVING(range(3)))
        assert fed(plan) == [1, 3, 8]


def test_data_with_no_length_says_what_to_set():
    with pytest.raises(ValueError, match=r"'total', which is not known.*steps_per_epoch"):
        probe().fit((dataset([1]) for _ in range(9)), callbacks=[Scheduler("1 / total")], verbose=0)


def test_non_finite_sees_the_updates_that_loss_scaling_skips():
    plan = pace.Controller(0.1, pace.Rule(pace.NonFinite(3), pace.Stop()))
    model = probe(keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD()))
    assert (len(fit(model, [1, *[math.inf] * 9], Scheduler(plan))), plan.step) == (4, 1)


def test_a_decision_is_printed_and_the_rate_logged(capsys):
    fit(model := probe(), [1] * 3, Scheduler("Controller(0.1, Rule(Trend(3), Cut(0.5)))"), epochs=2)
    assert "paceline: step 3: cut (loss = 1), rate 0.1 -> 0.05\n" in capsys.readouterr().out
    assert model.history.history["learning_rate"] == [0.1, 0.05]


def test_another_callback_that_writes_the_rate_warns_once():
    model = probe()
    other = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: model.optimizer.learning_rate.assign(9)
    )
    with pytest.warns(UserWarning, match="Something else has written") as caught:
        assert fit(model, [1], Scheduler(0.1), other, epochs=4) == close([0.1] * 4)
    assert sum("Something else" in str(each.message) for each in caught) == 1


def test_a_callback_that_writes_as_the_epoch_begins_is_overridden_wherever_it_stands():
    for order in 1, -1:
        callbacks = [Scheduler("lr"), keras.callbacks.LearningRateScheduler(lambda epoch: 0.5)]
        with pytest.warns(UserWarning, match="Something else has written"):
            moves = fit(probe(keras.optimizers.SGD(0.1)), [1], *callbacks[::order], epochs=2)
        assert moves == close([0.1, 0.1])


def test_a_new_optimizers_rate_counts_even_if_the_last_run_ended_at_it():
    callback, model = Scheduler("multistep(lr, [1])"), probe()
    for rate in 0.1, 0.01, 0.001:
        model.compile(keras.optimizers.SGD(rate), label_as_loss)
        assert fit(model, [1] * 2, callback) == close([rate, rate / 10])


@pytest.mark.filterwarnings("ignore:The saved plan differs")
def test_total_is_right_after_a_resume_with_another_batch_size():
    model, callback = probe(), Scheduler("1 / total")
    fit(model, [1] * 4, callback, epochs=2)
    assert fit(model, [1] * 4, callback, batch_size=2, initial_epoch=2, epochs=3) == close(
        [0.1] * 2
    )


def test_a_used_callback_can_be_copied():
    fit(probe(), [1] * 2, callback := Scheduler(HALVING))
    assert copy.deepcopy(callback).controller.state_dict() == callback.controller.state_dict()


@pytest.mark.filterwarnings("error:Something else")
@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_train_batch_end"])
@pytest.mark.parametrize("place", [0, 1])
def test_a_callback_that_looks_at_the_model_changes_no_rate(hook, place):
    """On JAX, a look copies the running state into the model's variables."""
    looker = type("Looker", (keras.callbacks.Callback,), {hook: lambda self, *_, **__: self.model})
    model, callbacks = probe(), [Scheduler(pace.linear(0, 8, 8))]
    callbacks.insert(place, looker())
    model.fit(*dataset([1] * 4), batch_size=1, epochs=2, verbose=0, callbacks=callbacks)
    assert weight_of(model) == -sum(range(8))
