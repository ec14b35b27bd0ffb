"""The same plan gives the same rates everywhere."""

import jax
import jax.numpy as jnp
import keras_support
import numpy as np
import optax
import pytest
import tensorflow.compat.v1 as tf
import tensorpack_support
import test_lightning
import test_tf1
import test_transformers
import torch_support
from support import rates_of

import paceline as pace
import paceline.jax
import paceline.keras
import paceline.tensorpack
import paceline.tf1
import paceline.torch

SCHEDULE = pace.warmup(pace.sgdr(0.1, 0.01, 8, peak_decay=0.9), 3, start=0.01)
LOSSES = [float(loss) for loss in np.random.default_rng(3).integers(1, 9, 30)]


def make_plan():
    return pace.Controller(SCHEDULE, pace.Rule(pace.Trend(4), pace.Cut(0.7)))


def in_torch(plan, _):
    optimizer = torch_support.sgd()
    return torch_support.train(optimizer, paceline.torch.Scheduler(optimizer, plan), LOSSES)


def in_lightning(plan, folder):
    return test_lightning.fit(plan, LOSSES, folder)[0]


def in_transformers(plan, folder):
    return test_transformers.train(plan, LOSSES, folder)[0]


def in_keras(plan, _):
    return keras_support.fit(keras_support.probe(), LOSSES, paceline.keras.Scheduler(plan))


def in_tensorpack(plan, _):
    scheduler = paceline.tensorpack.Scheduler("learning_rate", plan, loss="cost")
    return tensorpack_support.train(lambda: [scheduler], losses=LOSSES)


def in_tf1(plan, _):
    with tf.Graph().as_default():
        probe, weights = test_tf1.Probe(), [0]
        hook = paceline.tf1.SchedulerHook(probe.rate, plan, loss=probe.loss)
        with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
            for loss in LOSSES:
                session.run(probe.train, {probe.label: loss})
                weights.append(session.run(probe.weight))
    return -np.diff(weights)


def in_jax(plan, _):
    optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=plan.rate)
    state, update, rates = optimizer.init(jnp.zeros(())), jax.jit(optimizer.update), []
    for loss in LOSSES:
        move, state = update(jnp.ones(()), state)
        rates.append(-move)
        state.hyperparams["learning_rate"] = jnp.asarray(plan.advance(loss), jnp.float32)
    return rates


@pytest.mark.parametrize(
    "run", [in_torch, in_lightning, in_transformers, in_keras, in_tensorpack, in_tf1, in_jax]
)
def test_the_same_plan_gives_the_same_rates(run, tmp_path):
    alone, plan = make_plan(), make_plan()
    np.testing.assert_allclose(run(plan, tmp_path), rates_of(alone, LOSSES), atol=1e-7)
    assert plan.events == alone.events != []


@pytest.mark.parametrize("make", [optax.sgd, optax.inject_hyperparams(optax.sgd)])
def test_a_jax_schedule_is_an_optax_rate_under_jit(make):
    optimizer = make(learning_rate=paceline.jax.schedule(SCHEDULE, 20))

    def update(state, _):
        move, state = optimizer.update(jnp.ones(()), state)
        return state, -move

    _, rates = jax.jit(lambda: jax.lax.scan(update, optimizer.init(jnp.zeros(())), length=25))()
    assert np.array_equal(rates, np.float32(SCHEDULE(np.minimum(range(25), 20))))


def test_a_jax_table_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="inject_hyperparams"):
        paceline.jax.schedule(SCHEDULE, 2**24 + 1)
