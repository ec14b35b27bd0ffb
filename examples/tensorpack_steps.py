"""Scale the rate by batch / 256 and divide it by 10 at given epochs, in tensorpack.

Usage: python examples/tensorpack_steps.py [BATCH]
"""

import sys
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorpack import DataFromList, ModelDesc, SimpleTrainer, TrainConfig, launch_train_with_config

import paceline as pace
from paceline.tensorpack import Scheduler


class Regression(ModelDesc):
    def inputs(self) -> list[Any]:
        return [tf.TensorSpec((None, 8), tf.float32, "x"), tf.TensorSpec((None,), tf.float32, "y")]

    def build_graph(self, x: Any, y: Any) -> Any:
        weights = tf.get_variable("weights", (8,))
        return tf.reduce_mean(tf.square(tf.linalg.matvec(x, weights) - y), name="cost")

    def optimizer(self) -> Any:
        rate = tf.get_variable("learning_rate", initializer=0.0, trainable=False)
        return tf.train.MomentumOptimizer(rate, 0.9)


def main(batch: int) -> None:
    tf.disable_eager_execution()
    inputs = np.random.default_rng(0).standard_normal((20, batch, 8), np.float32)
    plan = pace.multistep(pace.scale_for_batch(0.1, batch), milestones=[3, 6], factor=0.1)
    scheduler = Scheduler("learning_rate", plan, unit="epoch")
    config = TrainConfig(
        model=Regression(),
        dataflow=DataFromList([[x, x.sum(1)] for x in inputs]),
        callbacks=[scheduler],
        max_epoch=8,
    )
    launch_train_with_config(config, SimpleTrainer())
    print(f"The rate went from {plan(0):g} to {scheduler.controller.rate:g}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 64)
