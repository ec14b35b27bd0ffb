"""A real SimpleTrainer whose one weight moves by exactly the rate."""

import numpy as np
import tensorflow.compat.v1 as tf
from tensorpack import Callback, DataFromList, FeedInput, SimpleTrainer, SmartInit


class Moves(Callback):
    def _setup_graph(self):
        (self.weight,), self.sizes = tf.trainable_variables(), []

    def _before_train(self):
        self.before = self.weight.eval()

    def _after_run(self, context, values):
        after = context.session.run(self.weight)
        self.sizes.append(self.before - after)
        self.before = after


class Metric(Callback):
    """Puts values[epoch - 1] in the monitors at each epoch's end."""

    def __init__(self, name, values):
        self.name, self.values = name, values

    def _trigger_epoch(self):
        self.trainer.monitors.put_scalar(self.name, self.values[self.epoch_num - 1])


def cost(label):
    # Read once, since a second read could come after the update.
    weight = tf.get_variable("weight", initializer=np.float64(0), use_resource=True).read_value()
    return tf.add(weight - tf.stop_gradient(weight), label, name="cost")


def train(make_callbacks, *, losses=(1, 1, 1), epochs=1, start=1, checkpoint=None, rate=1.0):
    """Return the rate that each update really used. `start` is the first epoch."""
    with tf.Graph().as_default():
        variable = tf.get_variable("learning_rate", initializer=np.float64(rate), trainable=False)
        done = tf.Variable(np.int64((start - 1) * len(losses)), False, name="global_step")
        tf.add_to_collection(tf.GraphKeys.GLOBAL_STEP, done)
        trainer, moves = SimpleTrainer(), Moves()
        trainer.setup_graph(
            [tf.TensorSpec((), tf.float64, "label")],
            FeedInput(DataFromList([[loss] for loss in losses], shuffle=False)),
            cost,
            lambda: tf.train.GradientDescentOptimizer(variable),
        )
        trainer.train_with_defaults(
            callbacks=[moves, *make_callbacks()],
            extra_callbacks=[],
            monitors=[],
            session_init=SmartInit(checkpoint),
            steps_per_epoch=len(losses),
            starting_epoch=start,
            max_epoch=epochs,
        )
    return moves.sizes
