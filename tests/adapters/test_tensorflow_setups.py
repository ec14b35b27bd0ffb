"""Setups that each need a process of their own."""

import json
from pathlib import Path

import pytest
import torch
from support import python_path_with, run_python

HERE = Path(__file__).parent


def job(name, *arguments, legacy):
    env = {
        "KERAS_BACKEND": "tensorflow",
        "TF_USE_LEGACY_KERAS": legacy,
        "PYTHONPATH": python_path_with(HERE),
    }
    return json.loads(run_python(HERE / "jobs" / name, *arguments, env=env).splitlines()[-1])


@pytest.mark.parametrize("legacy", ["0", "1"])
def test_under_mirrored_strategy_losses_are_averaged_over_the_replicas(legacy):
    one, *two = job("mirrored.py", legacy=legacy)
    assert one == [[1, 0.5, 0.25, 0.125], [2, 5, 8, 1]]
    assert two == [[[2, 0.5], [2, 5, 8, 1]]] * int(legacy)


def test_a_kfac_model_trains_saves_loads_and_trains_on(tmp_path):
    unbroken = job("kfac_model.py", "save", tmp_path / "model.h5", legacy="1")
    loaded = job("kfac_model.py", "load", tmp_path / "model.h5", legacy="1")
    assert (loaded["name"], loaded["state"]) == ("renamed", unbroken["state"])
    assert loaded["rates"] == pytest.approx([0.1 * (1 - t / 16) for t in range(8, 16)])
    assert loaded["losses"] == pytest.approx(unbroken["losses"], rel=0.1)


def test_one_process_may_hold_both_kerases():
    import numpy as np
    import tf_keras

    from paceline.keras import LearningRateSchedule, Scheduler

    for rate, callbacks in (LearningRateSchedule(0.25, 9), []), (9.0, [Scheduler(0.25)]):
        layer = tf_keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = tf_keras.Sequential([layer])
        model.compile(tf_keras.optimizers.legacy.SGD(rate), lambda _, output: output)
        model.fit(np.ones((2, 1)), np.ones((2, 1)), 1, callbacks=callbacks, verbose=0)
        assert layer.get_weights()[0] == -0.5


@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_containing_gpu_memory_does_nothing_without_a_gpu(backend):
    code = (
        "import keras, paceline.keras as k; keras.ops.ones(1); print(k.contain_tf_gpu_mem_usage())"
    )
    env = {"KERAS_BACKEND": backend, "CUDA_VISIBLE_DEVICES": ""}
    assert run_python("-c", code, env=env) == "None\n"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_containing_gpu_memory_turns_on_growth_or_says_that_it_is_too_late():
    start = "import tensorflow as tf, paceline.keras as k\n"
    report = "gpus = tf.config.list_physical_devices('GPU')\n"
    report += "print({tf.config.experimental.get_memory_growth(gpu) for gpu in gpus})"
    assert run_python("-c", f"{start}k.contain_tf_gpu_mem_usage()\n{report}") == "{True}\n"
    with pytest.raises(AssertionError, match="called too late"):
        run_python("-c", f"{start}tf.ones(1) + 1\nk.contain_tf_gpu_mem_usage()")
