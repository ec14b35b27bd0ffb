"""Helpers for the Keras tests, which `make test` runs on each backend and on tf-keras."""

import numpy as np

from paceline.keras._flavours import default_keras

keras = default_keras()
IS_TF_KERAS = keras.__name__ == "tf_keras"
BACKEND = "tensorflow" if IS_TF_KERAS else keras.backend.backend()
stop_gradient = keras.backend.stop_gradient if IS_TF_KERAS else keras.ops.stop_gradient


@keras.saving.register_keras_serializable("tests")
def label_as_loss(label, output):
    """Its value is the label and its gradient 1, so SGD moves the weight by exactly the rate."""
    return ((output - stop_gradient(output)) * (1 + 0 * label) + label)[:, 0]


def probe(optimizer=None, **options):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(optimizer or keras.optimizers.SGD(7.0), label_as_loss, **options)
    return model


def weight_of(model):
    return float(model.get_weights()[0][0, 0])


class Moves(keras.callbacks.Callback):
    """How far each execution moved the weight."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def on_train_batch_begin(self, batch, logs=None):
        self.before = weight_of(self.model)

    def on_train_batch_end(self, batch, logs=None):
        self.sizes.append(self.before - weight_of(self.model))


def dataset(losses):
    labels = np.array(losses, np.float32).reshape(-1, 1)
    return np.ones_like(labels), labels


def fit(model, losses, *callbacks, **options):
    moves = Moves()
    options = {"batch_size": 1, "shuffle": False, "verbose": 0, **options}
    model.fit(*dataset(losses), callbacks=[*callbacks, moves], **options)
    return moves.sizes
