import types

import dlib
import keras
import numpy as np
import tensorflow as tf
import tensorpack.callbacks
from measuring import BOTH_COUNTS, DLIB, curve
from pytest import approx

import paceline as pace
import paceline.keras
import paceline.tensorpack
import paceline.tf1

STEPS = 400
SGDR = pace.sgdr(0.1, 0, 50)
X = np.ones((STEPS, 4), np.float32)


def small_model(rate):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse")
    model.train_on_batch(X[:1], X[:1, :1])
    return model


def check_rates_agree(ours, theirs):
    assert float(ours.optimizer.learning_rate) == approx(
        float(theirs.optimizer.learning_rate), 1e-3
    )


def test_the_in_graph_schedule_beside_kerass(race):
    """Either is a few percent of a step, so the steps take turns in short rounds, outside `fit`."""
    names = {
        "ours": small_model(paceline.keras.LearningRateSchedule(SGDR, 100_000)),
        "theirs": small_model(keras.optimizers.schedules.CosineDecayRestarts(0.1, 50)),
        "data": iter(tf.data.Dataset.from_tensors((X[:1], X[:1, :1])).repeat()),
    }
    sides = ("ours.train_function(data)", 20, 1), ("theirs.train_function(data)", 20, 1)
    race("A Keras step, in-graph SGDR", "CosineDecayRestarts", *sides, names, rounds=401, at_most=1)
    check_rates_agree(names["ours"], names["theirs"])


def test_the_callback_beside_a_hand_written_one(race):
    class ByHand(keras.callbacks.Callback):
        step = 1

        def on_train_batch_begin(self, batch, logs=None):
            self.model.optimizer.learning_rate = SGDR(self.step)
            self.step += 1

    ours, theirs = small_model(0.1), small_model(0.1)
    names = {
        "fit": lambda model, callback: model.fit(X, X[:, :1], 1, verbose=0, callbacks=[callback]),
        "ours": (ours, paceline.keras.Scheduler(SGDR)),
        "theirs": (theirs, ByHand()),
    }
    sides = ("fit(*ours)", 1, STEPS), ("fit(*theirs)", 1, STEPS)
    race("A Keras step, callback", "a hand-written callback", *sides, names, at_most=1)
    check_rates_agree(ours, theirs)


def test_the_hooks_own_work_beside_dlib(race):
    with tf.Graph().as_default():
        hook = paceline.tf1.LearningRateHook({"total_loss": tf.constant(0.0)})
        hook.begin()
    values = curve("falling", 32 * 5000)  # Once a tag flatlines, the hook has less to do.
    runs = [
        tf.compat.v1.train.SessionRunValues({"total_loss": np.float32(v)}, None, None)
        for v in values
    ]
    parts = iter([runs[i : i + 5000] for i in range(0, len(runs), 5000)])
    names = {"hook": hook, "parts": parts, "dlib": dlib, "held": values[:501]}
    ours = "for run in next(parts): hook.before_run(None); hook.after_run(None, run); hook.ok()"
    theirs = (BOTH_COUNTS.format("dlib"), 50, 1)
    race("LearningRateHook, per step", DLIB, (ours, 1, 5000), theirs, names, faster=50)
    assert hook.ok()


def test_tensorpacks_resume_beside_the_original(race):
    names, targets = {}, []
    for side, module in ("ours", paceline.tensorpack), ("theirs", tensorpack.callbacks):
        targets.append(types.SimpleNamespace(rate=1.0))
        param = module.ObjAttrParam(targets[-1], "rate")
        knots = [(0, 0.1), (10**6, 0.01), (10**7, 0.001)]
        names[side] = module.ScheduledHyperParamSetter(param, knots, step_based=True)
        names[side].trainer = types.SimpleNamespace(global_step=5_000_000, epoch_num=1)
    sides = ("ours.before_train()", 1000, 1), ("theirs.before_train()", 1, 1)
    work = "tensorpack's resume at step 5,000,000"
    race(work, "the original", *sides, names, rounds=3, faster=1000)
    assert targets[0].rate == targets[1].rate == 0.01
