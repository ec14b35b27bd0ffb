"""The guard in Keras: dropped updates, trials, and Keras's own callbacks beside them."""

import math

import numpy as np
import pytest
from keras_support import BACKEND, IS_TF_KERAS, fit, keras, probe, weight_of

import paceline as pace
from paceline.keras import Scheduler

GUARD = "Rule(Divergence(), Rollback())"
NAN = math.nan


def fit_network(*callbacks, bad_batches=(), optimizer=None, scale=NAN, **options):
    """Two epochs of 12 batches, through an embedding and a batch normalisation."""
    keras.utils.set_random_seed(0)
    tokens = keras.Input((), dtype="int32")
    features = keras.Input((2,))
    hidden = keras.layers.Embedding(3, 2)(tokens) + features
    output = keras.layers.Dense(1)(keras.layers.BatchNormalization(momentum=0.5)(hidden))
    model = keras.Model([tokens, features], output)
    model.compile(optimizer or keras.optimizers.Adam(0.05), "mse", **options)
    x = np.random.default_rng(0).standard_normal((12, 4, 2)).astype("float32")
    clean = [np.arange(48, dtype="int32") % 3, x.reshape(-1, 2).copy()]
    y = clean[1][:, :1]
    x[list(bad_batches)] *= scale
    history = model.fit(
        [clean[0], x.reshape(-1, 2)],
        y,
        batch_size=4,
        epochs=2,
        shuffle=False,
        validation_data=(clean, y),
        verbose=0,
        callbacks=list(callbacks),
    )
    return model, history.history


def test_a_healthy_run_keeps_its_bits():
    """On JAX, the compiler may fuse the checked step otherwise, and so round otherwise."""
    guarded, _ = fit_network(Scheduler(rules=GUARD))
    plain, _ = fit_network()
    for one, other in zip(guarded.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=1e-6 if BACKEND == "jax" else 0)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [({"rules": GUARD}, {}), ({"skip_non_finite": True}, {"steps_per_execution": 3})],
)
def test_nan_batches_are_dropped_and_counted_and_end_no_run(arguments, options):
    callback = Scheduler(**arguments)
    others = keras.callbacks.TerminateOnNaN(), keras.callbacks.EarlyStopping("loss", patience=1)
    _, history = fit_network(*others, callback, bad_batches=[0, 11], **options)
    assert (callback.skipped, callback.controller.step) == (4, 24)
    assert history["paceline/skipped"] == [2, 4]
    assert np.isfinite(history["loss"] + history["val_loss"]).all()
    assert {event.kind for event in callback.controller.events} <= {"nonfinite"}


def test_a_gradient_that_would_overflow_adams_moment_is_dropped():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.Adam(0.125), lambda label, output: label * output)
    callback = Scheduler(skip_non_finite=True)
    assert fit(model, [1e25, 1, 1, 1], callback)[-1] > 0.1
    assert callback.skipped == 1


def test_under_a_loss_scale_the_scale_skips_and_the_statistics_stay_finite():
    scaled = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.05), initial_scale=8)
    callback = Scheduler(rules=GUARD)
    _, history = fit_network(callback, bad_batches=[3], optimizer=scaled)
    assert (callback.skipped, callback.controller.step) == (0, 22)
    assert np.isfinite(history["val_loss"]).all()


@pytest.mark.parametrize("detector", ["NonFinite", "Divergence"])
def test_the_rest_of_a_long_execution_asks_for_no_second_rollback(detector, recwarn):
    """The weights are NaN from the second update, and cannot go back until after the hundredth."""
    model = probe(keras.optimizers.SGD(1.0), steps_per_execution=100)
    callback = Scheduler(rules=f"Rule({detector}(), Rollback())", skip_non_finite=False)
    fit(model, [1, NAN] + [1] * 198, callback)
    assert [event.kind for event in callback.controller.events] == ["nonfinite", "rollback"]
    assert weight_of(model) == -100
    assert not [warning for warning in recwarn if "take_rollback" in str(warning.message)]


def test_a_model_that_was_guarded_trains_as_before_in_a_plain_fit():
    model = probe()
    fit(model, [1], Scheduler(rules=GUARD))
    fit(model, [NAN])
    assert math.isnan(weight_of(model))


def test_harder_data_is_a_shift_and_a_second_fit_goes_on_with_the_plan():
    model = probe(keras.optimizers.SGD(1.0))
    callback = Scheduler("linear(lr, 0.5, total)", rules=GUARD)
    fit(model, [1] * 50 + [5] * 50, callback)
    assert [event.kind for event in callback.controller.events] == ["shift"]
    assert 88 <= int(model.optimizer.iterations.numpy()) < 100
    with pytest.warns(UserWarning, match="saved plan differs"):
        fit(model, [5] * 100, callback, initial_epoch=1, epochs=2)
    assert callback.controller.schedule == pace.linear(1, 0.5, 200)


@pytest.mark.parametrize("trial_updates", [1, 2], ids=["still open", "lost"])
def test_old_weights_on_trial_do_not_give_the_epoch_its_loss(trial_updates):
    callback = Scheduler(rules=GUARD)
    history = keras.callbacks.History()
    before_trial = [1] * 48 + [5] * 16
    losses = before_trial + [9] * trial_updates
    fit(probe(keras.optimizers.SGD(1.0)), losses, callback, history, epochs=2)
    assert history.history["loss"][0] == pytest.approx(np.mean(before_trial))


class Ruins(keras.callbacks.Callback):
    """It multiplies the weights after one update, and may do something more after another."""

    def __init__(self, at, factor=NAN, later=None, action=None):
        super().__init__()
        self.at, self.factor, self.later, self.action = at, factor, later, action
        self.updates = 0

    def on_train_batch_end(self, batch, logs=None):
        self.updates += 1
        if self.updates == self.at:
            self.model.set_weights([weight * self.factor for weight in self.model.get_weights()])
        if self.updates == self.later:
            self.action(self.model)


def climb(
    *callbacks, epochs=6, action="Rollback()", every=64, per_execution=1, unit="step", **settings
):
    """The weight gains about 1 in each of an epoch's 10 updates, on its way to 1,000."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.SGD(1.0, **settings), "mae", steps_per_execution=per_execution)
    data = np.ones((10, 1), "float32"), np.full((10, 1), 1000, "float32")
    rule = f"Rule(Divergence(), {action})"
    guard = Scheduler(rules=rule, unit=unit, snapshots=pace.Snapshots(every=every))
    options = {"batch_size": 1, "epochs": epochs, "validation_data": data, "verbose": 0}
    return model, model.fit(*data, callbacks=[*callbacks, guard], **options).history


def saved_weight(path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.load_weights(str(path))
    return weight_of(model)


def test_early_stopping_and_terminate_on_nan_let_a_rescued_run_go_on():
    stoppers = keras.callbacks.EarlyStopping(patience=1), keras.callbacks.TerminateOnNaN()
    model, _ = climb(Ruins(at=22), *stoppers)
    assert weight_of(model) == 1 + 60 - 27


def test_early_stopping_still_ends_a_run_that_has_caught_up_and_gains_too_little():
    _, history = climb(Ruins(at=12), keras.callbacks.EarlyStopping(patience=1, min_delta=99))
    assert len(history["loss"]) == 4  # 17 updates were undone, and have been made again by 34.


@pytest.mark.parametrize("unit", ["step", "epoch"])
def test_a_late_rise_is_tried_in_the_last_execution_and_no_validation_gets_the_old_weights(unit):
    """Each epoch is one execution. The weight is 81 when it is ruined, and 71 in its snapshot."""
    ruins = Ruins(at=8, factor=-10)
    model, history = climb(ruins, epochs=10, every=10, per_execution=10, unit=unit)
    assert history["val_loss"][-3:] == [1000 + 810, 1000 + 800, 1000 - 81]
    assert weight_of(model) == 81


@pytest.mark.parametrize("factor", [NAN, -10])
def test_a_plan_that_counts_epochs_is_rescued_as_one_that_counts_updates(factor):
    by_step, _ = climb(Ruins(42, factor), epochs=10, every=16)
    by_epoch, _ = climb(Ruins(42, factor), epochs=10, every=16, unit="epoch")
    assert weight_of(by_epoch) == weight_of(by_step) > 60


def test_a_plan_that_counts_epochs_keeps_its_first_snapshot_for_as_long():
    model, _ = climb(Ruins(3, -1000), every=None, unit="epoch")
    assert weight_of(model) > 0


def test_the_last_validation_of_a_plan_that_counts_epochs_gets_the_rescued_weights():
    model, history = climb(Ruins(56, -100), every=16, unit="epoch")
    assert history["val_loss"][-1] == 1000 - weight_of(model) < 1000


def test_a_first_epoch_at_rate_0_is_not_warned_of(recwarn):
    fit(probe(), [1] * 12, Scheduler("linear(0, 1, 2)", rules=GUARD, unit="epoch"), epochs=2)
    assert not [warning for warning in recwarn if "rate of 0" in str(warning.message)]


def test_beside_the_guard_a_plan_that_counts_epochs_keeps_its_rates_and_its_epoch_means():
    """The means are 2 in each epoch, so the patience runs out at the end of the third."""
    plan = "Controller(linear(1, 0.5, total), Rule(Patience(2), Cut(0.5)))"
    guarded = Scheduler(plan, rules=GUARD, unit="epoch")
    moves = fit(probe(), [3, 1], guarded, epochs=4)
    assert moves == [1, 1, 0.875, 0.875, 0.75, 0.75, 0.3125, 0.3125]
    assert (guarded.controller.step, guarded.controller.updates) == (4, 8)


def test_a_rollback_for_epoch_means_goes_back_to_before_the_first_of_them():
    """The second and third epochs are no better than the first. The second begins at update 4."""
    rule = "Rule(Patience(2), Rollback())"
    callback = Scheduler(rules=rule, unit="epoch", snapshots=pace.Snapshots(20, every=1))
    model = probe(keras.optimizers.SGD(1.0))
    fit(model, [1] * 4, callback, epochs=3)
    assert weight_of(model) == -3


@pytest.mark.parametrize("per_execution", [1, 5])
def test_harder_data_just_before_a_deadline_is_a_shift(per_execution):
    """Each update takes a second, and moves the weight by 1."""
    model = probe(keras.optimizers.SGD(1.0), steps_per_execution=per_execution)
    executions = []
    timer = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: executions.append(1)
    )
    deadline = pace.Deadline(300, cooldown=0, clock=lambda: per_execution * len(executions))
    callback = Scheduler(rules=GUARD, deadline=deadline)
    fit(model, [1] * 275 + [2] * 125, timer, callback)
    assert {event.kind for event in callback.controller.events} == {"shift", "deadline", "stop"}
    assert -weight_of(model) >= per_execution * len(executions) - 5 > 280


@pytest.mark.filterwarnings("ignore:The saved plan differs")
def test_a_run_that_resumes_from_a_held_backup_reaches_total_at_its_end(tmp_path):
    """The backup is made 4 updates into the third epoch, and Keras trains that epoch again."""

    def run(losses, *callbacks):
        backup = keras.callbacks.BackupAndRestore(str(tmp_path))
        guard = Scheduler("linear(lr, 0, total)", rules=GUARD)
        return fit(probe(keras.optimizers.SGD(1.0)), losses, *callbacks, guard, backup, epochs=3)

    def crash(model):
        weight_of(model)  # Or the oldest Keras on JAX leaves the model with no weights.
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run([1] * 40, Ruins(at=80, factor=20, later=100, action=crash))
    expected = [1 - step / 124 for step in range(84, 124)]
    assert run([1] * 40) == pytest.approx(expected, abs=1e-3)


def test_a_score_is_stored_only_with_the_weights_that_earned_it(tmp_path):
    """The weights turn to NaN after a validation, and before its save."""

    class RuinsAfterValidation(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 2:
                self.model.set_weights([np.full((1, 1), NAN)])

    path = tmp_path / "best.weights.h5"
    best = keras.callbacks.ModelCheckpoint(str(path), save_best_only=True, save_weights_only=True)
    named = keras.callbacks.ModelCheckpoint(
        str(tmp_path / "{val_loss:.0f}.weights.h5"), save_weights_only=True
    )
    climb(RuinsAfterValidation(), best, named, epochs=4)
    assert (best.best, saved_weight(path)) == (979, 21)
    files = sorted(tmp_path.glob("9*.h5"))
    assert [(file.name[:3], saved_weight(file)) for file in files] == [("979", 21), ("989", 11)]


@pytest.mark.parametrize("factor", [NAN, -1e4])
def test_a_programs_own_save_during_trouble_holds_sound_weights(factor, tmp_path):
    path = tmp_path / "own.weights.h5"
    ruins = Ruins(42, factor, later=45, action=lambda model: model.save_weights(str(path)))
    climb(ruins, every=16)
    assert saved_weight(path) == 33


def test_a_stop_on_nan_weights_warns_and_names_the_sound_checkpoint(tmp_path):
    saver = keras.callbacks.ModelCheckpoint(
        str(tmp_path / "{epoch}.weights.h5"), save_weights_only=True
    )
    with pytest.warns(UserWarning, match=r"NaN weights. The last sound checkpoint is .*2.weights"):
        climb(Ruins(at=22), saver, action="Stop()")
    assert sorted(file.name[0] for file in tmp_path.iterdir()) == ["1", "2"]


if not IS_TF_KERAS:  # Only Keras 3 has these callbacks.

    def test_a_rollback_while_the_average_is_in_the_model_restores_each_in_its_own_place():
        swapper = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
        seen = []
        watcher = Ruins(19, later=21, action=lambda model: seen.append(weight_of(model)))
        climb(watcher, swapper, epochs=3, every=16, use_ema=True, ema_momentum=0.5)
        assert seen == [pytest.approx(1 + 16 + 1)]

    @pytest.mark.parametrize("save_best_only", [False, True])
    def test_orbax_checkpoints_are_guarded(save_best_only, tmp_path):
        saver = keras.callbacks.OrbaxCheckpoint(
            str(tmp_path), save_best_only=save_best_only, save_on_background=False
        )
        with pytest.warns(UserWarning, match="NaN weights"):
            climb(Ruins(at=29), saver, action="Stop()")
        assert max(folder.name for folder in tmp_path.iterdir()) == "1"
