"""Runs the tables in docs/migrating.md against the real libraries."""

import keras
import keras_support
import numpy as np
import optax
import pytest
import tensorpack.callbacks
import tensorpack_support
import torch
import torch_support
import transformers.optimization
from support import migration_rows, rates_of

import paceline as pace

STEPS = np.arange(100)
LOSSES = (2 + np.exp(-STEPS / 10) + np.random.default_rng(0).normal(0, 0.03, 100)).tolist()


def evaluate(code, module, **names):
    return eval(code, {**vars(module), **names})


def torch_rates(code, module, losses):
    optimizer = torch.optim.SGD([torch_support.weight()], lr=0.1)
    scheduler = evaluate(code, module, opt=optimizer)
    rates = []
    for loss in losses:
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(*loss)
    return rates


@pytest.mark.parametrize(
    ("module", "theirs", "ours"),
    [(torch.optim.lr_scheduler, *row) for row in migration_rows("torch")]
    + [(transformers.optimization, *row) for row in migration_rows("transformers")],
)
def test_torch_and_transformers_schedules(module, theirs, ours):
    np.testing.assert_allclose(
        pace.parse(ours)(STEPS), torch_rates(theirs, module, [()] * 100), 1e-9
    )


def test_every_torch_scheduler_is_in_the_table():
    rows = migration_rows("torch") + migration_rows("torch's ReduceLROnPlateau")
    listed = {theirs.partition("(")[0] for theirs, _ in rows}
    assert listed == set(torch.optim.lr_scheduler.__all__) - {"LRScheduler"}


@pytest.mark.parametrize(("theirs", "ours"), migration_rows("torch's ReduceLROnPlateau"))
def test_torchs_plateau_rule(theirs, ours):
    losses = [*LOSSES[:50], float("nan"), *LOSSES[50:]]
    expected = torch_rates(theirs, torch.optim.lr_scheduler, [(loss,) for loss in losses])
    assert expected[-1] < 0.1
    np.testing.assert_allclose(
        rates_of(pace.Controller(0.1, evaluate(ours, pace)), losses), expected
    )


@pytest.mark.parametrize(
    ("module", "theirs", "ours"),
    [(keras.optimizers.schedules, *row) for row in migration_rows("Keras")]
    + [(optax.schedules, *row) for row in migration_rows("optax")],
)
def test_keras_and_optax_schedules(module, theirs, ours):
    schedule = evaluate(theirs, module)
    expected = [float(schedule(step)) for step in range(100)]
    np.testing.assert_allclose(pace.parse(ours)(STEPS), expected, atol=5e-8)


@pytest.mark.parametrize(("theirs", "ours"), migration_rows("Keras's ReduceLROnPlateau"))
def test_kerass_plateau_rule(theirs, ours):
    model, expected = keras_support.probe(keras.optimizers.SGD(0.1)), []
    callback = evaluate(theirs, keras.callbacks)
    callback.set_model(model)
    for epoch, loss in enumerate(LOSSES):
        expected.append(float(model.optimizer.learning_rate))
        callback.on_epoch_end(epoch, {"loss": loss})
    assert expected[-1] < 0.01
    rates = rates_of(pace.Controller(0.1, evaluate(ours, pace)), LOSSES)
    np.testing.assert_allclose(rates, expected, 1e-6)


@pytest.mark.parametrize(("theirs", "ours"), migration_rows("tensorpack"))
def test_tensorpacks_setters(theirs, ours):
    setter = evaluate(theirs, tensorpack.callbacks)
    expected = tensorpack_support.train(lambda: [setter], losses=[1] * 25, epochs=4)
    np.testing.assert_allclose(pace.parse(ours)(STEPS), expected, 1e-9)
