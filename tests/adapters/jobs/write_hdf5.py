"""Train small models with this Keras, save them as HDF5, and note the update that comes next."""

import sys
from pathlib import Path

import numpy as np

OPTIMIZERS = {
    "sgd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9}),
    "rmsprop": ("RMSprop", {"epsilon": 1e-12}),
    "centered": ("RMSprop", {"epsilon": 1e-12, "momentum": 0.5, "centered": True}),
    "adam": ("Adam", {}),
    "amsgrad": ("Adam", {"amsgrad": True, "beta_2": 0.5}),
    "adamw": ("AdamW", {}),
    "adamax": ("Adamax", {}),
    "adagrad": ("Adagrad", {}),
    "adadelta": ("Adadelta", {}),
}
X, Y = np.random.default_rng(0).standard_normal((2, 16, 3), np.float32)


def network(keras):
    """Both layers have the same shapes, so only the right order gives the right update."""
    layers = [keras.layers.Dense(3, "tanh", name="z"), keras.layers.Dense(3, name="a")]
    return keras.Sequential([keras.Input((3,)), *layers])


def flat_weights(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def write(folder, writer, keras, family):
    for case, (name, settings) in OPTIMIZERS.items():
        keras.utils.set_random_seed(0)
        model = network(keras)
        kind = getattr(family, name, None) or getattr(keras.optimizers, name)  # No legacy AdamW.
        optimizer = kind(0.05, **settings)
        model.compile(optimizer, "mse", metrics=["mae"], loss_weights=[2.0], run_eagerly=True)
        for _ in range(3):
            model.train_on_batch(X, Y)
        model.save(str(folder / f"{writer}-{case}.h5"))
        model.train_on_batch(X, Y)
        np.save(folder / f"{writer}-{case}.npy", flat_weights(model))


if __name__ == "__main__":
    import keras
    import tf_keras

    write(Path(sys.argv[1]), "keras3", keras, keras.optimizers)
    write(Path(sys.argv[1]), "newer", tf_keras, tf_keras.optimizers)
    write(Path(sys.argv[1]), "legacy", tf_keras, tf_keras.optimizers.legacy)
