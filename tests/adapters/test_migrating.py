"""Runs the tables in docs/migrating.md against the real libraries."""

import json
import re
from pathlib import Path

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
from support import ROOT, migration_rows, run_python

import paceline as pace
import paceline.keras

PAGE = (ROOT / "docs" / "migrating.md").read_text(encoding="utf-8")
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
    plan = pace.Controller(0.1, evaluate(ours, pace))
    rates = [0.1, *(plan.observe("val_loss", loss) for loss in losses[:-1])]
    np.testing.assert_allclose(rates, expected)


@pytest.mark.parametrize(
    ("module", "theirs", "ours"),
    [(keras.optimizers.schedules, *row) for row in migration_rows("Keras")]
    + [(optax.schedules, *row) for row in migration_rows("optax")],
)
def test_keras_and_optax_schedules(module, theirs, ours):
    schedule = evaluate(theirs, module)
    expected = [float(schedule(step)) for step in range(100)]
    np.testing.assert_allclose(pace.parse(ours)(STEPS), expected, atol=5e-8)


def fit_on(losses, *callbacks):
    """An epoch of two batches for each loss, which is also that epoch's validation loss."""

    class Losses(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["loss"] = logs["val_loss"] = losses[epoch]

    model = keras_support.probe(keras.optimizers.SGD(0.1))
    return keras_support.fit(model, [1, 1], Losses(), *callbacks, epochs=len(losses)), model


@pytest.mark.filterwarnings("error:Rule")
@pytest.mark.parametrize(("theirs", "ours"), migration_rows("Keras's callbacks"))
def test_kerass_callbacks_through_fit(theirs, ours):
    expected, _ = fit_on(LOSSES[25:50], evaluate(theirs, keras.callbacks))
    assert expected[-1] < 0.03 or len(expected) < 50
    rates, _ = fit_on(LOSSES[25:50], evaluate(ours, pace, Scheduler=paceline.keras.Scheduler))
    np.testing.assert_allclose(rates, expected, atol=1e-6)


def test_keras_restores_the_best_weights_after_a_stop():
    names = {}
    exec(re.search(r"```python\n(import keras.*?)```", PAGE, re.DOTALL)[1], names)
    rates, model = fit_on([3, 1, 2, 2, 2, 0, 0], *names["callbacks"])
    assert (len(rates), keras_support.weight_of(model)) == (10, pytest.approx(-0.4))


@pytest.fixture(scope="module")
def peer_rates():
    printed = run_python(Path(__file__).parent / "jobs" / "peer_rates.py", json.dumps(PEER_ROWS))
    return json.loads(printed.splitlines()[-1])


PEERS = ["timm", "DeepSpeed", "torchtitan", "Megatron-LM", "OLMo-core"]
PEER_ROWS = [(peer, *row) for peer in PEERS for row in migration_rows(peer)]


@pytest.mark.parametrize(("peer", "theirs", "ours"), PEER_ROWS)
def test_language_model_trainers_schedules(peer_rates, peer, theirs, ours):
    np.testing.assert_allclose(pace.parse(ours)(STEPS), peer_rates[peer + theirs], 1e-9, 1e-15)


def test_torchtitans_container_holds_the_scheduler(peer_rates):
    assert peer_rates["held"] == [{"lr/SGD": 0.25}, {"last_epoch": 2}, {"lr/SGD": 0.125}]


@pytest.mark.parametrize(("theirs", "ours"), migration_rows("tensorpack"))
def test_tensorpacks_setters(theirs, ours):
    setter = evaluate(theirs, tensorpack.callbacks)
    expected = tensorpack_support.train(lambda: [setter], losses=[1] * 25, epochs=4)
    np.testing.assert_allclose(pace.parse(ours)(STEPS), expected, 1e-9)
