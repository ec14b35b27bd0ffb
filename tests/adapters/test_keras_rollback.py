import math

import numpy as np
import pytest
from keras_support import fit, keras, probe

import paceline as pace
from paceline.keras import Scheduler


class States(keras.callbacks.Callback):
    """All the variables but the rate, before each update."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_begin(self, batch, logs=None):
        own = self.model.optimizer.variables
        variables = [*self.model.weights, *(own() if callable(own) else own)]
        self.seen.append([np.array(v.numpy()) for v in variables if "learning_rate" not in v.name])


@pytest.mark.parametrize(("bad_batch", "restored"), [(9, 8), (8, 4), (2, 0)])
def test_a_rollback_restores_the_weights_the_buffers_and_the_optimizer(bad_batch, restored):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((2,)), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(), "mse")
    x = np.random.default_rng(0).standard_normal((14, 4, 2)).astype("float32")
    x[bad_batch] = math.nan
    plan, states = pace.parse_plan("Controller(0.1, Rule(NonFinite(2), Rollback(0.5)))"), States()
    callbacks = [Scheduler(plan, snapshots=pace.Snapshots(every=4), skip_non_finite=False), states]
    model.fit(
        x.reshape(-1, 2), np.ones(56), batch_size=4, shuffle=False, verbose=0, callbacks=callbacks
    )
    after, before = states.seen[bad_batch + 2], states.seen[restored]
    assert len(after) == len(before) > 10
    for one, other in zip(after, before, strict=True):
        np.testing.assert_array_equal(one, other)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert (plan.step, float(model.optimizer.learning_rate)) == (14, pytest.approx(0.05))


class Rewarded(keras.Sequential):
    """It logs each batch's label as its reward, through a tracker."""

    def __init__(self):
        super().__init__([keras.Input((1,)), keras.layers.Dense(1)])
        self.reward = keras.metrics.Mean(name="reward")

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        self.reward.update_state(y)
        return {**super().compute_metrics(x, y, y_pred, sample_weight), "label": y[0, 0]}


@pytest.mark.parametrize("metric", ["reward", "label"])
def test_a_rule_gets_each_updates_own_value_of_what_the_step_logs(metric):
    model = Rewarded()
    model.compile("sgd", lambda label, output: 0 * output, metrics=["mae"])
    callback = Scheduler(0.1, rules=f"Rule(NonFinite(), Rollback(), metric={metric!r})")
    fit(model, [1, 1, math.nan, 1, 1, 1, math.inf, 1], callback)
    assert [event[:3] for event in callback.controller.events] == [
        (s, "rollback", metric) for s in (3, 7)
    ]


def test_a_stopped_run_is_not_updated_by_another_fit():
    model, callback = probe(), Scheduler("Controller(0.1, Rule(Trend(3), Stop()))")
    assert [sum(fit(model, [1] * 5, callback)) for _ in range(2)] == pytest.approx([0.3, 0])


def test_rules_alone_are_refused_where_they_would_silence_another_callback():
    with pytest.raises(ValueError, match="ReduceLROnPlateau would have no effect"):
        fit(
            probe(),
            [1],
            Scheduler(rules="Rule(NonFinite(), Stop())"),
            keras.callbacks.ReduceLROnPlateau(),
        )
