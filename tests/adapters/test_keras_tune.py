"""`paceline.keras.tune`. The peer of each tuned run is an untuned one with the same plan."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from keras_support import BACKEND, IS_TF_KERAS, keras
from trials_support import draws, examples, files_in

from paceline.keras import Scheduler, tune

pytestmark = pytest.mark.filterwarnings("error:(tune. the trials|A rule|Something else)")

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


@pytest.mark.parametrize("name", SET_UPS)
def test_the_run_that_follows_equals_an_untuned_one(name, capsys):
    options, make_data = SET_UPS[name]
    model, data = build(**options), make_data()
    tuning = tune(model, **data, **BUDGET)
    assert capsys.readouterr().out == ""
    tuned = outcome(model, data, Scheduler(tuning.plan))
    assert tuned == outcome(build(**options), make_data(), Scheduler(tuning.plan))
    assert 0.003 < tuning.rate < 1 and 0.1 < tuning.cost <= 0.5


def test_callbacks_checkpoints_and_a_control_file_see_only_the_run(tmp_path):
    def busy(name):
        (folder := tmp_path / name).mkdir()
        (folder / "orders").write_text("scale: 0.5\n")
        return [
            Scheduler("cosine(lr, 0, total)", control_file=folder / "orders"),
            keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True),
            keras.callbacks.ModelCheckpoint(str(folder / "best.keras")),
            keras.callbacks.CSVLogger(str(folder / "log.csv")),
        ]

    model, callbacks = build(), busy("tuned")
    before = files_in(tmp_path)
    rate = tune(model, **arrays(), callbacks=callbacks, **BUDGET).rate
    assert files_in(tmp_path) == before and not model.history
    model.optimizer.learning_rate = rate
    tuned = outcome(model, arrays(), *callbacks)
    (peer := build()).optimizer.learning_rate = rate
    assert tuned == outcome(peer, arrays(), *busy("peer"))


def test_ctrl_c_amid_an_update_leaves_the_model_as_it_was():
    model = build()
    make = model.make_train_function

    def make_failing(force=False):
        make(force)
        train = model.train_function

        def failing(*arguments):
            train(*arguments)
            raise KeyboardInterrupt

        model.train_function = failing
        return failing

    vars(model)["make_train_function"] = make_failing
    with pytest.raises(KeyboardInterrupt):
        tune(model, **arrays(), **BUDGET)
    del vars(model)["make_train_function"]
    assert outcome(model, arrays()) == outcome(build(), arrays())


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


def test_a_second_scheduler_beside_a_guard_is_refused():
    guard = Scheduler(rules="Rule(Divergence(), Rollback())")
    with pytest.raises(ValueError, match=r"more than one.*Scheduler\(plan, rules="):
        build().fit(X, Y, callbacks=[guard, Scheduler(0.1)], verbose=0)
