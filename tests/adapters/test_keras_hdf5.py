import json
import shutil
import sys
import warnings

import h5py
import numpy as np
import pytest
from jobs import write_hdf5
from jobs.write_hdf5 import OPTIMIZERS, X, Y, flat_weights, network
from keras_support import IS_TF_KERAS, keras
from support import run_python

from paceline.keras import load_model, load_optimizer_weights


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hdf5")
    # With no PYTHONPATH, `make floors` reads files that today's Keras has written.
    run_python(write_hdf5.__file__, folder, env={"KERAS_BACKEND": "tensorflow", "PYTHONPATH": ""})
    return folder


def check_next_update(model, expected):
    model.run_eagerly = True
    model.train_on_batch(X, Y)
    np.testing.assert_allclose(flat_weights(model), np.load(expected), atol=2e-6)


@pytest.mark.filterwarnings("error:The saved optimizer state")
@pytest.mark.parametrize("case", OPTIMIZERS)
@pytest.mark.parametrize("writer", ["keras3", "newer", "legacy"])
def test_the_next_update_is_the_unbroken_runs(folder, writer, case):
    path = folder / f"{writer}-{case}.h5"
    name, settings = OPTIMIZERS[case]
    model = network(keras)
    model.load_weights(str(path))
    model.compile(getattr(keras.optimizers, name)(**settings), "mse", loss_weights=[2.0])
    load_optimizer_weights(model, path)
    check_next_update(model, path.with_suffix(".npy"))
    if not (IS_TF_KERAS and writer == "keras3"):  # tf-keras cannot build Keras 3's layers.
        check_next_update(load_model(path), path.with_suffix(".npy"))


def as_old_keras(source, path, version, rearrange):
    """Rewrite a legacy optimizer's file in the layout of an early Keras 2."""
    shutil.copy(source, path)
    with h5py.File(path, "r+") as file:
        group = file["optimizer_weights"]
        values = rearrange([np.float32(group[name][()]) for name in group.attrs["weight_names"]])
        del file["optimizer_weights"]
        group = file.create_group("optimizer_weights")
        names = [f"Variable_{100 + i}:0" for i in range(len(values))]
        group.attrs["weight_names"] = np.array(names, "S")
        for name, value in zip(names, values, strict=True):
            group[name] = value
        config = json.loads(file.attrs["training_config"])
        settings = config["optimizer_config"]["config"]
        settings["lr"] = settings.pop("learning_rate")
        del settings["name"]
        file.attrs["training_config"] = np.bytes_(json.dumps(config))
        file.attrs["keras_version"] = np.bytes_(version)


@pytest.mark.parametrize(
    ("version", "case", "rearrange"),
    [
        ("2.0.5", "adam", lambda v: [v[i] for i in (0, 4, 3, 2, 1, 8, 7, 6, 5)]),
        ("2.0.6", "adam", lambda v: v),
        ("2.2.4", "adam", lambda v: v + [np.zeros(1, np.float32)] * 4),
        ("2.2.4", "rmsprop", lambda v: v[1:]),
        ("2.2.4", "sgd", lambda v: v + [np.ones(shape) for shape in [(3, 3), 3] * 2]),
    ],
)
def test_the_layouts_of_early_keras_2(folder, tmp_path, version, case, rearrange):
    as_old_keras(folder / f"legacy-{case}.h5", tmp_path / "old.h5", version, rearrange)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The saved optimizer state")
        model = load_model(tmp_path / "old.h5")
    check_next_update(model, folder / f"legacy-{case}.npy")


@pytest.mark.parametrize(
    ("optimizer", "width", "message"),
    [
        (lambda: keras.optimizers.RMSprop(momentum=0.5), 3, "it is Adam's, and the model has RMS"),
        (
            lambda: keras.optimizers.Adam(amsgrad=True),
            3,
            "it has 8 slots, and the optimizer has 12",
        ),
        (keras.optimizers.Adam, 5, r"has the shape \(3, 5\), and its saved value \(3, 3\)"),
    ],
)
def test_a_mismatch_warns_and_leaves_a_fresh_working_optimizer(folder, optimizer, width, message):
    layers = [keras.layers.Dense(width), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(optimizer(), "mse")
    with pytest.warns(UserWarning, match=message):
        load_optimizer_weights(model, folder / "legacy-adam.h5")
    model.fit(X, Y, verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 1


def test_a_file_with_no_state_or_no_training_config(tmp_path):
    model, path = network(keras), str(tmp_path / "model.h5")
    model.save(path)
    with pytest.raises(ValueError, match="no training config"):
        load_model(path)
    model.compile("adam", "mse")
    before = len(model.optimizer.variables)
    load_optimizer_weights(model, path)
    assert len(model.optimizer.variables) == before


def test_an_open_file_stays_open_and_the_config_is_restored(folder):
    with h5py.File(folder / "newer-adam.h5") as file:
        model = load_model(file, optimizer_name="renamed")
        assert "model_weights" in file
    assert model.optimizer.name == "renamed"
    errors = model.predict(X, verbose=0) - Y
    expected = [2 * np.square(errors).mean(), np.abs(errors).mean()]
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(expected, rel=1e-5)


def test_without_h5py_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"paceline\[keras\]"):
        load_model("model.h5")


def test_a_loss_that_is_not_known_is_named(data):
    with pytest.raises(ValueError, match=r"(?s)custom_objects.*loss_fn"):
        load_model(data / "keras-2-4-adam-sleap-unet.h5")


def test_a_real_keras_2_4_model_loads_and_trains_on(data):
    path = data / "keras-2-4-adam-sleap-unet.h5"
    model = load_model(path, {"loss_fn": lambda y, output: (y - output) ** 2})
    with h5py.File(path) as file:
        saved = file["optimizer_weights/Adam/stack0_enc1_conv0/kernel"]
        saved = [saved[f"{role}:0"][()] for role in ("m", "v", "vhat")]
    variables = model.optimizer.weights if IS_TF_KERAS else model.optimizer.variables
    ours = [v.numpy() for v in variables if tuple(v.shape) == saved[0].shape]
    np.testing.assert_array_equal(ours, saved)
    x = np.zeros((1, 160, 280, 3), np.float32)
    model.fit(x, np.zeros((1, *model.output_shape[1:]), np.float32), verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 1801
