"""`paceline.keras.tune`. The peer of each tuned run is an untuned one with the same plan."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from keras_support import BACKEND, IS_TF_KERAS, keras
from trials_support import draws, examples
from tune_contract import WARNINGS_AS_ERRORS, Job, TuneContract

from paceline.keras import Scheduler, tune

pytestmark = pytest.mark.filterwarnings(WARNINGS_AS_ERRORS)

X, Y = (each.numpy() for each in examples(200, 0))
HELD_OUT = tuple(each.numpy() for each in examples(40, 1))
BUDGET = {"budget": 0.5, "start": 0.03}


def build(is_built=True, loss="mse", scales=False, **options):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "relu"), keras.layers.BatchNormalization()]
    layers += [keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,))] * is_built + layers)
    optimizer = keras.optimizers.Adam(0.01, **options)
    if scales:
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer, dynamic_growth_steps=20)
    model.compile(optimizer, loss, metrics=["mae"])
    return model


def outcome(model, data, *callbacks):
    history = model.fit(**data, callbacks=list(callbacks), verbose=0).history
    scale = float(getattr(model.optimizer, "loss_scale", 0))
    return [each.tolist() for each in model.get_weights()], history, scale, draws()[1]


class Batches(keras.utils.Sequence):
    """It shuffles in place."""

    def __init__(self):
        super().__init__()
        self.order = np.arange(200)

    def __len__(self):
        return 25

    def __getitem__(self, index):
        rows = self.order[8 * index : 8 * index + 8]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def arrays():
    return {"x": X, "y": Y, "batch_size": 8, "epochs": 5, "validation_data": HELD_OUT}


def shuffled_tf_data():
    train, held_out = (tf.data.Dataset.from_tensor_slices(each) for each in ((X, Y), HELD_OUT))
    data = {"x": train.shuffle(200).batch(8), "validation_data": held_out.batch(32)}
    return data | {"epochs": 5, "shuffle": False}


def torch_loader():
    rows = torch.utils.data.TensorDataset(*examples(200, 0))
    torch.manual_seed(0)
    return {"x": torch.utils.data.DataLoader(rows, 8, shuffle=True), "epochs": 5, "shuffle": False}


SET_UPS = {
    "unbuilt": ({"is_built": False}, lambda: arrays() | {"validation_data": None}),
    "tf.data": ({"scales": True}, shuffled_tf_data),
    "sequence": ({"use_ema": True}, lambda: {"x": Batches(), "epochs": 5}),
}
if not IS_TF_KERAS:
    SET_UPS["loader"] = {"gradient_accumulation_steps": 2}, lambda: torch_loader() | {"epochs": 9}


class KerasJob(Job):
    Scheduler = Scheduler

    def __init__(self, model, data, callbacks=()):
        self.model = model
        self.data = data
        self.own_callbacks = list(callbacks)

    def tune(self, **options):
        tuning = tune(self.model, **self.data, callbacks=self.own_callbacks, **BUDGET, **options)
        assert tuning.cost <= BUDGET["budget"]
        assert not self.model.history
        return tuning

    def train(self, *callbacks):
        return outcome(self.model, self.data, *self.own_callbacks, *callbacks)

    def set_rate(self, rate):
        self.model.optimizer.learning_rate = rate

    def callbacks(self):
        return list(self.own_callbacks)


def fail_once_after(model, function_name, error):
    """The model's train or test function raises when it has done its work for the first time."""
    maker_name = f"make_{function_name}"
    make = getattr(model, maker_name)

    def make_failing(force=False):
        make(force)
        function = getattr(model, function_name)

        def failing(*arguments):
            function(*arguments)
            del vars(model)[maker_name]
            raise error

        setattr(model, function_name, failing)
        return failing

    vars(model)[maker_name] = make_failing


class TestKeras(TuneContract):
    least_cost = 0.1

    @pytest.fixture(params=SET_UPS.values(), ids=SET_UPS)
    def set_up(self, request):
        return request.param

    def job(self, folder, set_up=({}, arrays)):
        options, make_data = set_up
        return KerasJob(build(**options), make_data())

    def busy_job(self, folder, **options):
        callbacks = [
            Scheduler("cosine(lr, 0, total)", **options),
            keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True),
            keras.callbacks.ModelCheckpoint(str(folder / "best.keras")),
            keras.callbacks.CSVLogger(str(folder / "log.csv")),
        ]
        return KerasJob(build(), arrays(), callbacks)

    def saving_job(self, folder):
        saver = keras.callbacks.ModelCheckpoint(str(folder / "last.keras"))
        return KerasJob(build(), arrays(), [saver])

    def failing_job(self, folder, error, in_training):
        job = self.job(folder)
        if error is not None:
            fail_once_after(job.model, "train_function" if in_training else "test_function", error)
        return job


def test_a_split_is_kept_out_and_a_small_part_from_all_over_it_is_the_judge():
    """The loss is the label, which is 0 in the rows to train on."""
    traces = []

    def loss(label, output):
        traces.append(1)
        return (0 * output + label)[:, 0]

    model = build(loss=loss)
    labels = np.concatenate([np.zeros(6400), np.arange(6400)]).astype("float32")[:, None]
    data = np.zeros((12_800, 4), "float32"), labels, 8
    options = {"validation_split": 0.5, "steps_per_epoch": 50, "start": 1e-9}
    with pytest.warns(UserWarning, match="no rate differs"):
        tuning = tune(model, *data, **options)
    assert {trial.score for trial in tuning.trials} == {np.arange(0, 6400, 100).mean()}
    assert BACKEND == "torch" or len(traces) < len(tuning.trials)  # They share a compilation.


def test_what_cannot_be_put_back_is_refused():
    with pytest.raises(ValueError, match="Compile it first"):
        tune(keras.Sequential(), X, Y)
    with pytest.raises(TypeError, match="epoch_count"):
        tune(build(), X, Y, epoch_count=3)
    with pytest.raises(ValueError, match="x is a generator"):
        tune(build(), (each for each in [(X, Y)]))
    (model := build()).critics_optimizer = keras.optimizers.SGD()
    with pytest.raises(ValueError, match="second optimizer, critics_optimizer"):
        tune(model, X, Y)
    (model := build()).train_on_batch(X, Y)
    with pytest.raises(ValueError, match="this one has begun"):
        tune(model, X, Y)
    model.compile(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9)), "mse")
    with pytest.raises(TypeError, match="cannot be set"):
        tune(model, X, Y)
