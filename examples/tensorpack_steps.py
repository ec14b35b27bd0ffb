"""Scale the rate by batch / 256 and divide it by 10 at given epochs, in tensorpack.

Usage: python examples/tensorpack_steps.py [BATCH]
"""

import sys

import numpy as np
import tensorflow.compat.v1 as tf
from tensorpack import DataFromList, ModelDesc, SimpleTrainer, TrainConfig, launch_train_with_config

import paceline as pace
from paceline.tensorpack import Scheduler

FEATURES = 8
BATCHES_IN_AN_EPOCH = 20
DEFAULT_BATCH_SIZE = 64


class Regression(ModelDesc):
    """A linear model with a squared error."""

    def inputs(self) -> list[tf.TensorSpec]:
        return [
            tf.TensorSpec((None, FEATURES), tf.float32, "x"),
            tf.TensorSpec((None,), tf.float32, "y"),
        ]

    def build_graph(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        weights = tf.get_variable("weights", (FEATURES,))
        errors = tf.linalg.matvec(x, weights) - y
        return tf.reduce_mean(tf.square(errors), name="cost")

    def optimizer(self) -> tf.train.Optimizer:
        # The scheduler finds this variable by its name, and writes the rate to it.
        rate = tf.get_variable("learning_rate", initializer=0.0, trainable=False)
        return tf.train.MomentumOptimizer(rate, momentum=0.9)


def main(batch_size: int) -> None:
    tf.disable_eager_execution()
    shape = (BATCHES_IN_AN_EPOCH, batch_size, FEATURES)
    inputs = np.random.default_rng(0).standard_normal(shape, np.float32)
    batches = [[x, x.sum(1)] for x in inputs]  # The target is the sum of the features.

    first_rate = pace.scale_for_batch(0.1, batch_size)
    plan = pace.multistep(first_rate, milestones=[3, 6], factor=0.1)
    scheduler = Scheduler("learning_rate", plan, unit="epoch")
    config = TrainConfig(
        model=Regression(),
        dataflow=DataFromList(batches),
        callbacks=[scheduler],
        max_epoch=8,
    )
    launch_train_with_config(config, SimpleTrainer())
    print(f"The rate went from {plan(0):g} to {scheduler.controller.rate:g}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_BATCH_SIZE)
