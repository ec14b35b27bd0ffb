"""Train on two logical CPUs under MirroredStrategy, and print the rates and the losses."""

import json

import tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def main():
    from keras_support import IS_TF_KERAS, fit, probe

    import paceline as pace
    from paceline.keras import Scheduler

    results = []
    # Keras 3 itself fails with several steps per execution under this strategy.
    for per_execution in [1, 2] if IS_TF_KERAS else [1]:
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            model = probe(steps_per_execution=per_execution)
        plan = pace.Controller(0.5**pace.step, pace.Rule(pace.LastK(1)))
        moves = fit(model, [1, 3, 4, 6, 7, 9, 0, 2], Scheduler(plan), batch_size=2)
        results.append([moves, [event.value for event in plan.events]])
    print(json.dumps(results))


main()
