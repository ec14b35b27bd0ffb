"""`Scheduler.guard` in a JAX loop."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import paceline as pace
from paceline.jax import Scheduler

GUARD = "Rule(Divergence(), Rollback())"
TRUTH = np.array([1.0, -1.0, 0.5, 2.0], "float32")


class Job:
    """A linear regression, whose step is given the state's own memory."""

    def __init__(self, plan=0.05, *, drops=False, rules=GUARD, **options):
        self.scheduler = Scheduler(plan, rules=rules, **options)
        optimizer = optax.sgd(1.0, momentum=0.5)
        self._optimizer = optax.apply_if_finite(optimizer, 100) if drops else optimizer
        weights = jnp.zeros(4)
        self.traces = 0
        self._update = jax.jit(self._step, donate_argnums=0)
        self._random = np.random.default_rng(0)
        state = {"weights": weights, "optimizer": self._optimizer.init(weights)}
        state |= {"key": jax.random.key(0), "count": jnp.asarray(0)}
        self.state = self.scheduler.guard(state)

    def _step(self, state, rate, x, y):
        self.traces += 1
        weights = state["weights"]
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(weights)
        move, optimizer = self._optimizer.update(gradient, state["optimizer"])
        key = jax.random.fold_in(state["key"], 1)
        new = {"weights": weights + rate * move, "optimizer": optimizer}
        return new | {"key": key, "count": state["count"] + 1}, loss

    def train(self, updates, noise=0.3):
        for _ in range(updates):
            x = self._random.standard_normal((32, 4), "float32")
            y = x @ TRUTH + noise * self._random.standard_normal(32, "float32")
            self.state, loss = self._update(self.state, self.scheduler.rate, x, y)
            self.scheduler.step(loss)
            self.state = self.scheduler.guard(self.state)
        return self

    def harm(self, factor):
        self.state["weights"] *= factor
        return self

    def is_sound(self):
        return np.allclose(self.state["weights"], TRUTH, atol=0.5)

    def kinds(self):
        return [event.kind for event in self.scheduler.controller.events]


@pytest.mark.parametrize("sync_every", [1, None])
def test_nan_weights_go_back_and_the_step_is_not_compiled_again(sync_every):
    job = Job(sync_every=sync_every).train(100).harm(math.nan).train(100)
    assert (job.kinds(), job.is_sound(), job.traces) == (["nonfinite", "rollback"], True, 1)
    assert job.state["count"] == 64 + 200 - job.scheduler.controller.events[1].step


def test_one_snapshot_can_be_restored_and_donated_again_and_again():
    job = Job(sync_every=1, snapshots=pace.Snapshots(every=50)).train(60)
    restored = [np.array(job.harm(math.nan).train(5).state["weights"]) for _ in range(3)]
    np.testing.assert_array_equal(restored, [restored[0]] * 3)
    assert job.state["count"] == 50


def test_a_healthy_run_gets_its_own_state_back_with_the_same_bits():
    job = Job().train(150)
    assert job.scheduler.guard(job.state) is job.state
    np.testing.assert_array_equal(job.state["weights"], Job(rules=None).train(150).state["weights"])


def test_noisier_data_is_a_shift_and_harm_is_rolled_back():
    shifted = Job().train(150).train(150, noise=1.5)
    assert (shifted.kinds(), shifted.state["count"] >= 280) == (["shift"], True)
    harmed = Job(pace.piecewise([(0, 0.05), (100, 1e-5)])).train(150).harm(5).train(150)
    assert (harmed.kinds(), harmed.is_sound()) == (["rollback"], True)


@pytest.mark.parametrize("total", [100, None])
@pytest.mark.parametrize("nan_losses", [0, 1, 3, 4])
def test_a_run_whose_last_losses_are_nan_ends_on_sound_weights(nan_losses, total):
    job = Job(total=total).train(99 - nan_losses).train(1, noise=math.nan).train(nan_losses)
    job.scheduler.flush()
    job.state = job.scheduler.guard(job.state)
    assert (job.kinds()[-1], job.is_sound(), job.scheduler.safe_to_save()) == (
        "rollback",
        True,
        True,
    )


@pytest.mark.parametrize("nan_losses", [1, 3, 4])
def test_a_loop_that_keeps_its_own_copies_is_asked_for_them_too(nan_losses):
    scheduler = Scheduler(0.1, rules=GUARD, total=100)
    for loss in [1.0] * (100 - nan_losses) + [math.nan] * nan_losses:
        scheduler.step(jnp.asarray(loss))
    assert scheduler.take_rollback() == 100 - nan_losses


def test_updates_that_optax_drops_undo_nothing_and_are_counted():
    job = Job(drops=True).train(80).train(5, noise=math.nan).train(80)
    assert (job.kinds(), job.state["count"], job.scheduler.skipped) == (["nonfinite"], 165, 5)
    job.train(1, noise=math.nan).state["weights"] *= math.nan
    job.scheduler.flush()
    job.state = job.scheduler.guard(job.state)
    assert (job.kinds()[-1], job.scheduler.skipped) == ("rollback", 6)
    assert job.state["optimizer"].total_notfinite == 6  # So a resume counts on from there.
    assert (job.train(3).scheduler.skipped, job.traces) == (6, 1)


def test_the_first_of_them_and_the_total_are_logged(caplog):
    job = Job(drops=True, total=200).train(20).train(1, noise=math.nan).train(44)
    assert "an update was dropped" in caplog.text
    job.train(133).train(2, noise=math.nan)
    assert caplog.text.count("an update was dropped") == 1
    assert "dropped in all, for gradients that were not finite: 3" in caplog.text


def test_drops_from_before_a_resume_are_not_told_of_as_new(caplog):
    first = Job(drops=True).train(20).train(1, noise=math.nan)
    second = Job(drops=True)
    second.scheduler.load_state_dict(first.scheduler.state_dict())
    second.state = second.scheduler.guard(first.state)
    assert second.train(100).scheduler.skipped == 1
    assert "an update was dropped" not in caplog.text


def test_a_save_is_refused_until_the_sound_state_has_been_handed_over():
    job = Job().train(80).train(1, noise=math.nan)
    assert [job.scheduler.safe_to_save() for _ in range(2)] == [False, False]
    assert (job.train(1).scheduler.safe_to_save(), job.is_sound()) == (True, True)
    job.scheduler.step(1.0)
    with pytest.raises(RuntimeError, match=r"call state = scheduler.guard\(state\) before it"):
        job.scheduler.safe_to_save()


def test_a_start_from_nan_weights_is_refused():
    with pytest.raises(ValueError, match="weights hold NaN before the first update"):
        Scheduler(0.1, rules=GUARD).guard([jnp.full(2, math.nan)])


def test_any_leaf_comes_back_as_it_was():
    def tree():
        leaves = [jnp.ones(2, jnp.bfloat16), np.ones(2), 3, "text", None, jnp.asarray(2.0)]
        leaves.append(jnp.ones(2, jnp.float8_e4m3fn))
        return {"leaves": leaves, "mask": jnp.full(2, -math.inf, jnp.float32)}

    scheduler = Scheduler(0.1, rules="Rule(NonFinite(), Rollback())", sync_every=1)
    state = scheduler.guard(tree())
    state["leaves"][1] *= math.nan
    scheduler.step(math.nan)
    assert repr(scheduler.guard(state)) == repr(tree())


def test_auto_gives_a_converged_model_its_starting_weights_back():
    job = Job("auto(1000)", rules=None)
    job.state = job.scheduler.guard(job.state | {"weights": jnp.asarray(TRUTH)})
    with pytest.warns(UserWarning, match="The weights go back"):
        while not job.scheduler.stopped:
            job.train(1)
    np.testing.assert_array_equal(job.state["weights"], TRUTH)
