"""Train a real K-FAC model and save it, or load it. Then train on, and print what happened."""

import json
import sys

import numpy as np
import tensorflow as tf
import tf_keras

import paceline as pace
from paceline.keras import Scheduler, load_model

tf.compat.v1.disable_eager_execution()
action, path = sys.argv[1:]
x = np.random.default_rng(0).standard_normal((64, 4), np.float32)
y = x.sum(1, keepdims=True)


def train(model, epochs, initial_epoch=0):
    rates = []
    watcher = tf_keras.callbacks.LambdaCallback(
        on_batch_end=lambda batch, logs: rates.append(
            float(tf_keras.backend.get_value(model.optimizer.learning_rate))
        )
    )
    callbacks = [Scheduler(pace.linear(0.1, 0, 16)), watcher]
    options = {"epochs": epochs, "initial_epoch": initial_epoch, "shuffle": False, "verbose": 0}
    return rates, model.fit(x, y, 16, callbacks=callbacks, **options).history["loss"]


if action == "save":
    import kfac

    kfac.keras.optimizers.backend = tf_keras.src.backend
    model = tf_keras.Sequential([tf_keras.layers.Dense(1, input_shape=(4,))])
    settings = {
        "learning_rate": 1.0,
        "damping": 0.1,
        "momentum": 0.5,
        "model": model,
        "loss": "mse",
    }
    model.compile(kfac.keras.optimizers.Kfac(**settings), "mse")
    train(model, 2)
    model.save(path)
else:
    model = load_model(path, optimizer_name="renamed")

state = [np.nan_to_num(value).tolist() for value in model.optimizer.get_weights()]
rates, losses = train(model, 4, 2)
print(json.dumps({"state": state, "rates": rates, "losses": losses, "name": model.optimizer.name}))
