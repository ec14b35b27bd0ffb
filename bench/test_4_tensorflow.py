"""The speed of the adapters for Keras, TensorFlow 1 and tensorpack."""

from types import ModuleType, SimpleNamespace

import dlib
import keras
import numpy as np
import tensorflow as tf
import tensorpack.callbacks
from measuring import BOTH_COUNTS, DLIB, Side, curve
from pytest import approx

import paceline as pace
import paceline.keras
import paceline.tensorpack
import paceline.tf1

STEPS = 400  # In one `fit`, with one example in a batch.
SGDR = pace.sgdr(0.1, 0, 50)
INPUTS = np.ones((STEPS, 4), np.float32)
TARGETS = INPUTS[:, :1]


def small_model(rate: float | keras.optimizers.schedules.LearningRateSchedule) -> keras.Model:
    """A linear model that has made one update, so that its training step is compiled."""
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse")
    model.train_on_batch(INPUTS[:1], TARGETS[:1])
    return model


def check_rates_agree(our_model: keras.Model, their_model: keras.Model) -> None:
    our_rate = float(our_model.optimizer.learning_rate)
    their_rate = float(their_model.optimizer.learning_rate)
    assert our_rate == approx(their_rate, rel=1e-3)


def test_the_in_graph_schedule_beside_kerass(race):
    """A schedule is a few percent of a step, so the sides take many short turns, outside `fit`."""
    our_model = small_model(paceline.keras.LearningRateSchedule(SGDR, 100_000))
    their_model = small_model(keras.optimizers.schedules.CosineDecayRestarts(0.1, 50))
    batches = tf.data.Dataset.from_tensors((INPUTS[:1], TARGETS[:1])).repeat()
    names = {"ours": our_model, "theirs": their_model, "data": iter(batches)}
    ours = Side("ours.train_function(data)", runs=20)
    theirs = Side("theirs.train_function(data)", runs=20)
    work = "A Keras step, in-graph SGDR"
    race(work, "CosineDecayRestarts", ours, theirs, names, rounds=401, at_most=1)
    check_rates_agree(our_model, their_model)


class HandWrittenCallback(keras.callbacks.Callback):
    """Sets the rate before each batch, as a user would without our callback."""

    def __init__(self) -> None:
        super().__init__()
        self.step = 1  # `small_model` has made one update.

    def on_train_batch_begin(self, batch: int, logs: dict[str, float] | None = None) -> None:
        self.model.optimizer.learning_rate = SGDR(self.step)
        self.step += 1


def fit(model: keras.Model, callback: keras.callbacks.Callback) -> None:
    model.fit(INPUTS, TARGETS, batch_size=1, verbose=0, callbacks=[callback])


def test_the_callback_beside_a_hand_written_one(race):
    our_model = small_model(0.1)
    their_model = small_model(0.1)
    names = {
        "fit": fit,
        "ours": (our_model, paceline.keras.Scheduler(SGDR)),
        "theirs": (their_model, HandWrittenCallback()),
    }
    ours = Side("fit(*ours)", units=STEPS)
    theirs = Side("fit(*theirs)", units=STEPS)
    race("A Keras step, callback", "a hand-written callback", ours, theirs, names, at_most=1)
    check_rates_agree(our_model, their_model)


def test_the_hooks_own_work_beside_dlib(race):
    with tf.Graph().as_default():
        hook = paceline.tf1.LearningRateHook({"total_loss": tf.constant(0.0)})
        hook.begin()

    # The losses keep falling, since the hook has less to do once they have flattened. There are
    # enough for the 31 rounds and the warm-up.
    steps_in_a_round = 5000
    losses = curve("falling", 32 * steps_in_a_round)
    results = [
        tf.compat.v1.train.SessionRunValues({"total_loss": np.float32(loss)}, None, None)
        for loss in losses
    ]
    starts = range(0, len(results), steps_in_a_round)
    parts = [results[start : start + steps_in_a_round] for start in starts]

    names = {"hook": hook, "parts": iter(parts), "dlib": dlib, "held": losses[:501]}
    ours = Side(
        "for run in next(parts): hook.before_run(None); hook.after_run(None, run); hook.ok()",
        units=steps_in_a_round,
    )
    theirs = Side(BOTH_COUNTS.format("dlib"), runs=50)
    race("LearningRateHook, per step", DLIB, ours, theirs, names, faster=50)
    assert hook.ok()


def resumed_setter(module: ModuleType, target: SimpleNamespace) -> tensorpack.callbacks.Callback:
    """The module's setter of `target.rate`, in a trainer that has resumed at step 5,000,000."""
    parameter = module.ObjAttrParam(target, "rate")
    knots = [(0, 0.1), (10**6, 0.01), (10**7, 0.001)]
    setter = module.ScheduledHyperParamSetter(parameter, knots, step_based=True)
    setter.trainer = SimpleNamespace(global_step=5_000_000, epoch_num=1)
    return setter


def test_tensorpacks_resume_beside_the_original(race):
    our_target = SimpleNamespace(rate=1.0)
    their_target = SimpleNamespace(rate=1.0)
    names = {
        "ours": resumed_setter(paceline.tensorpack, our_target),
        "theirs": resumed_setter(tensorpack.callbacks, their_target),
    }
    ours = Side("ours.before_train()", runs=1000)
    theirs = Side("theirs.before_train()")
    work = "tensorpack's resume at step 5,000,000"
    race(work, "the original", ours, theirs, names, rounds=3, faster=1000)
    assert our_target.rate == their_target.rate == 0.01
