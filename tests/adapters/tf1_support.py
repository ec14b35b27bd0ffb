"""Helpers for the tests of the TensorFlow 1 hooks."""

import numpy as np
import tensorflow.compat.v1 as tf


class Probe:
    def __init__(self, target="placeholder", global_step=True):
        self.weight = tf.Variable(np.float64(0))
        self.rate = {
            "placeholder": lambda: tf.placeholder(tf.float64, ()),
            "variable": lambda: tf.Variable(np.float64(9), trainable=False, name="rate"),
            "old variable": lambda: tf.Variable(np.float64(9), False, use_resource=False),
        }[target]()
        self.label = tf.placeholder(tf.float64, ())
        once = self.weight.read_value()  # A second read could come after the update.
        self.loss = tf.add(once - tf.stop_gradient(once), self.label, "loss")
        step = tf.train.get_or_create_global_step() if global_step else None
        self.train = tf.train.GradientDescentOptimizer(self.rate).minimize(self.loss, step)
