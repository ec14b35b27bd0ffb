import contextlib
import copy
import math

import pytest
from keras_support import BACKEND, IS_TF_KERAS, dataset, fit, keras, probe, weight_of
from support import run_python

import paceline as pace
from paceline.keras import Scheduler, load_model

OPTIONS = {"validation_data": dataset([1]), "epochs": 8}
LOSSES = [1, 1, 1]


def scheduler(unit):
    plan = pace.Controller(
        pace.linear(0.1, 0.05, 24),
        pace.Rule(pace.Trend(5), pace.Cut(0.9)),
        pace.Rule(pace.Patience(3), pace.Cut(0.5), metric="val_loss"),
    )
    return Scheduler(plan, unit=unit)


@pytest.fixture(scope="module", params=["step", "epoch"])
def unbroken(request):
    callback = scheduler(request.param)
    moves = fit(probe(), LOSSES, callback, **OPTIONS)
    return request.param, moves, callback.controller.state_dict()


def check_the_rest(unbroken, model, callback, *others, **options):
    _, moves, state = unbroken
    assert fit(model, LOSSES, *others, callback, **OPTIONS, **options) == moves[9:]
    assert callback.controller.state_dict() == state


@pytest.mark.parametrize("same_callback", [True, False])
def test_state_survives_initial_epoch(unbroken, same_callback):
    model, callback = probe(), scheduler(unbroken[0])
    fit(model, LOSSES, callback, **{**OPTIONS, "epochs": 3})
    callback = callback if same_callback else scheduler(unbroken[0])
    check_the_rest(unbroken, model, callback, initial_epoch=3)


def test_state_survives_a_save_and_reload(unbroken, tmp_path):
    path = str(tmp_path / "model.keras")
    saver = keras.callbacks.ModelCheckpoint(path)
    fit(probe(), LOSSES, saver, scheduler(unbroken[0]), **{**OPTIONS, "epochs": 3})
    check_the_rest(unbroken, keras.models.load_model(path), scheduler(unbroken[0]), initial_epoch=3)


class Crash(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if self.epoch == 3:
            weight_of(self.model)  # Or the oldest Keras on JAX leaves the model with no weights.
            raise KeyboardInterrupt

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch


@pytest.mark.filterwarnings("error:The saved plan differs")
@pytest.mark.parametrize("same_model", [True, False])
@pytest.mark.parametrize("same_callback", [True, False])
def test_lr_is_still_the_optimizers_own_rate_after_a_backup(same_model, same_callback, tmp_path):
    def run(model, *callbacks):
        backup = keras.callbacks.BackupAndRestore(str(tmp_path))
        return fit(model, LOSSES, backup, *callbacks, epochs=8)

    plan = "linear(lr, 0, total)"
    model, callback = probe(), Scheduler(plan)
    with pytest.raises(KeyboardInterrupt):
        run(model, callback, Crash())
    moves = run(model if same_model else probe(), callback if same_callback else Scheduler(plan))
    assert moves == pytest.approx([7 * (1 - step / 24) for step in range(9, 24)], rel=1e-4)


@pytest.mark.parametrize("same_callback", [True, False])
def test_lr_is_still_the_optimizers_own_rate_after_a_failed_first_batch(same_callback):
    class Fail(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            raise KeyboardInterrupt

    plan = "linear(0, lr, 7)"
    model, callback = probe(), Scheduler(plan)
    with pytest.raises(KeyboardInterrupt):
        fit(model, LOSSES, callback, Fail())
    assert fit(model, LOSSES, callback if same_callback else Scheduler(plan)) == [0, 1, 2]


def test_state_survives_backup_and_restore(unbroken, tmp_path):
    def backup():
        return keras.callbacks.BackupAndRestore(str(tmp_path))

    with contextlib.suppress(KeyboardInterrupt):
        fit(probe(), LOSSES, backup(), scheduler(unbroken[0]), Crash(), **OPTIONS)
    check_the_rest(unbroken, probe(), scheduler(unbroken[0]), backup())


def test_a_model_without_state_resumes_at_its_optimizers_count_and_warns(tmp_path):
    model = probe()
    fit(model, LOSSES, scheduler("step"))
    model.save(str(tmp_path / "model.h5"))
    with pytest.warns(UserWarning, match="earlier cuts are lost"):
        moves = fit(load_model(tmp_path / "model.h5"), [1], scheduler("step"), **OPTIONS)
    assert moves[0] == pytest.approx(0.1 - 0.05 * 3 / 24, rel=1e-5)


def test_borrowed_weights_start_a_new_run(tmp_path):
    model = probe()
    fit(model, LOSSES, Scheduler(pace.linear(0.1, 0, 4)))
    model.save(str(tmp_path / "model.keras"))
    model = keras.models.load_model(str(tmp_path / "model.keras"))
    model.compile(keras.optimizers.SGD(), model.loss)
    assert fit(model, [1], Scheduler(pace.linear(0.2, 0, 4))) == pytest.approx([0.2])


def test_a_model_that_a_scheduler_ran_still_copies_exports_and_loads_without_paceline(tmp_path):
    model = probe()
    fit(model, LOSSES, Scheduler(recording := pace.Controller(0.1, pace.Rule(pace.Trend(9)))))
    assert weight_of(copy.deepcopy(model)) == pytest.approx(-0.1 * recording.step)
    model.save(str(tmp_path / "model.keras"))
    code = f"import sys, {keras.__name__} as keras; sys.modules['paceline'] = None\n"
    code += "print(keras.models.load_model(sys.argv[1], compile=False).get_weights()[0].item())"
    assert float(run_python("-c", code, tmp_path / "model.keras")) == weight_of(model)
    if BACKEND == "tensorflow":
        (model.save if IS_TF_KERAS else model.export)(str(tmp_path / "exported"))
        assert (tmp_path / "exported" / "saved_model.pb").exists()


@pytest.mark.filterwarnings("ignore:The saved plan differs")
def test_lr_is_the_compiled_rate_after_load_weights(tmp_path):
    path, plan = str(tmp_path / "model.weights.h5"), "lr * 0.5 ** step"
    fit(first := probe(keras.optimizers.SGD(0.01)), LOSSES, Scheduler(plan))
    first.save_weights(path)
    model = probe(keras.optimizers.SGD(1e-4))
    model.optimizer.build(model.trainable_variables)
    model.load_weights(path)
    model.set_weights([0 * each for each in model.get_weights()])
    assert fit(model, [1], Scheduler(plan)) == pytest.approx([1e-4 / 8], rel=1e-4)


def test_a_plan_that_uses_lr_is_refused_for_an_h5_file_which_has_lost_it(tmp_path):
    fit(model := probe(), LOSSES, Scheduler("lr * 0.5 ** step"))
    model.save(str(tmp_path / "model.h5"))
    loaded = load_model(tmp_path / "model.h5")
    for _ in range(2):
        with pytest.raises(ValueError, match=r"only the last rate that was used \(1.75\)"):
            fit(loaded, [1], Scheduler("lr * 0.5 ** step"))
    assert fit(loaded, [1], Scheduler("7 * 0.5 ** step")) == pytest.approx([7 / 8])


@pytest.mark.filterwarnings("error:The saved plan differs")
@pytest.mark.parametrize("bad_batch", [1, 6])
def test_total_is_the_same_in_a_resume_after_a_rollback(tmp_path, bad_batch):
    def callback():
        plan = "Controller(linear(lr, 0, total), Rule(NonFinite(), Rollback()))"
        return Scheduler(plan, snapshots=pace.Snapshots(every=4))

    class Stops(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.stop_training = True

    losses = [math.nan if batch == bad_batch else 1 for batch in range(bad_batch + 1)]
    fit(model := probe(), losses, callback(), Stops(), epochs=3)
    model.save(path := str(tmp_path / "model.keras"))
    done = len(losses)
    moves = fit(keras.models.load_model(path), [1] * done, callback(), initial_epoch=1, epochs=3)
    assert moves == pytest.approx(
        [7 * (1 - step / 3 / done) for step in range(done, 3 * done)], abs=1e-4
    )
