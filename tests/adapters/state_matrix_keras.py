"""The runs of test_state_matrix.py in Keras.

Each returns the state at the moment to go back to, at a later one, and after the operation.
"""

import math

import numpy as np
from keras_support import IS_TF_KERAS, keras

import paceline as pace
import paceline.keras

SNAPSHOT, BAD_BATCH = 8, 11  # The snapshot that precedes the batch of NaNs.
FOUND = BAD_BATCH + 3  # The first batch after the rollback.


class Counter(keras.layers.Layer):
    """`Data` moves its count on, since a compiled step runs no Python."""

    def __init__(self):
        super().__init__()
        self.batches = 0

    def call(self, x):
        return x


class Data(keras.utils.Sequence):
    def __init__(self, counter, bad_batch):
        super().__init__()
        self.batches = np.random.default_rng(0).standard_normal((60, 8, 4)).astype("float32")
        if bad_batch is not None:
            self.batches[bad_batch : bad_batch + 3] = math.nan
        self.count_a_batch = lambda: setattr(counter, "batches", counter.batches + 1)

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index], self.batches[index]


class Job(keras.callbacks.Callback):
    """It reads the state before each batch."""

    def __init__(self, bad_batch=None, growth_steps=1000):
        super().__init__()
        keras.utils.set_random_seed(0)
        self.readings = []
        self.dense = keras.layers.Dense(4)
        self.batch_norm = keras.layers.BatchNormalization()
        stateful = {"rng_type": "stateful"} if IS_TF_KERAS else {}
        self.dropout = keras.layers.Dropout(0.2, seed=0, **stateful)
        self.counter = Counter()
        layers = [self.dense, self.batch_norm, self.dropout, self.counter]
        self.network = keras.Sequential([keras.Input((4,)), *layers])
        self.inner = keras.optimizers.Nadam(0.01, use_ema=True)
        self.optimizer = keras.mixed_precision.LossScaleOptimizer(
            self.inner, initial_scale=64.0, dynamic_growth_steps=growth_steps
        )
        self.network.compile(self.optimizer, "mse")
        self.optimizer.build(self.network.trainable_variables)
        self.data = Data(self.counter, bad_batch)

    def on_train_batch_begin(self, batch, logs=None):
        assert self.model is self.network  # On JAX, this brings the variables up to date.
        self.readings.append(self.read())
        self.data.count_a_batch()
        np.random.rand()

    def read(self):
        averages = self.inner._model_variables_moving_average
        if IS_TF_KERAS:
            generator = self.dropout._random_generator._generator.state
            scale = self.optimizer.loss_scale
        else:
            generator = self.dropout.seed_generator.state
            scale = self.optimizer.dynamic_scale
        variables = {
            "weights": self.dense.weights,
            "buffers": self.batch_norm.non_trainable_weights,
            "averages": averages,
            "odd optimizer": [self.inner._u_product, *self.inner._momentums],
            "scaler": [scale],
            "generators": [generator],
        }
        state = {kind: [value.numpy().tolist() for value in variables[kind]] for kind in variables}
        state["attributes"] = self.counter.batches
        state["global generators"] = np.random.get_state()[1:3]
        return {kind: repr(value) for kind, value in state.items()}

    def fit(self, *callbacks):
        self.network.fit(self.data, callbacks=[*callbacks, self], shuffle=False, verbose=0)


def rollback_in_keras(folder):
    job = Job(BAD_BATCH)
    rules = "Rule(NonFinite(3), Rollback())"
    scheduler = paceline.keras.Scheduler(
        rules=rules, snapshots=pace.Snapshots(9, every=4), skip_non_finite=False
    )
    job.fit(scheduler)
    assert [event.kind for event in scheduler.controller.events].count("rollback") == 1
    return job.readings[SNAPSHOT], job.readings[FOUND - 1], job.readings[FOUND]


def tune_in_keras(folder):
    """No callback of ours runs in a trial, so the moment of training is from a real fit."""
    job = Job(growth_steps=2)
    job.network.test_on_batch(*job.data[0])  # `tune` would build the loss, and not undo that.
    job.data.on_epoch_end = job.data.on_epoch_begin = job.data.count_a_batch
    before = job.read()
    paceline.keras.tune(job.network, job.data, shuffle=False, progress=False)
    after = job.read()
    job.fit()
    return before, job.readings[-1], after
