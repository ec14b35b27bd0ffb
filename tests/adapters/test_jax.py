import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from ranks import agreed_by

import paceline as pace
import paceline.jax

SCHEDULE = pace.warmup(pace.sgdr(0.1, 0.01, 8, peak_decay=0.9), 3, start=0.01)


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


def test_a_loss_is_not_read_until_a_period_after_its_own():
    plan = pace.Controller(0.1, pace.Rule(pace.LastK(1)))
    scheduler = paceline.jax.Scheduler(plan, sync_every=4)
    losses = list(jnp.arange(8.0))
    for loss in losses[:7]:
        scheduler.step(loss)
    assert plan.events == []
    assert [loss._npy_value for loss in losses] == [None] * 8  # Where JAX keeps what it has read.
    scheduler.step(losses[7])
    assert [event.value for event in plan.events] == [0, 1, 2, 3]


def test_a_loop_reads_a_rollback_as_a_request():
    scheduler = paceline.jax.Scheduler(
        "Controller(0.1, Rule(NonFinite(2), Rollback(0.5)))", sync_every=4
    )
    requests = []
    for step in range(12):
        scheduler.step(jnp.array(jnp.nan if 2 <= step < 8 else 1.0))
        requests.append(scheduler.take_rollback())
    assert (requests, scheduler.rate) == ([None] * 7 + [2] + [None] * 4, 0.05)


def test_misuse_gets_an_error_that_says_what_to_do():
    scheduler = paceline.jax.Scheduler(0.1)
    with pytest.raises(ValueError, match=r"shape \(2,\). Reduce it"):
        scheduler.step(jnp.ones(2))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(scheduler.step)(1.0)
    with pytest.raises(ValueError, match=r"'total', which is not known\. Pass total="):
        paceline.jax.Scheduler("cosine(1, 0, total)")


@pytest.fixture(scope="module")
def agreed(tmp_path_factory):
    return agreed_by("jax_hosts.py", tmp_path_factory.mktemp("hosts"), env={"KERAS_BACKEND": "jax"})


def test_two_hosts_replay_a_journal_of_tune_that_only_the_first_keeps(agreed):
    assert agreed["journal"] == [True, False]


def test_two_hosts_each_keep_half_of_what_both_hold_and_get_the_whole_back(agreed):
    assert agreed["replicas"] == [4 * 18 // 2, [8], True]


@pytest.mark.parametrize("layout", ["replicas", "shards"])
def test_keras_rolls_back_weights_that_span_two_hosts(agreed, layout):
    # Half of a 4 by 8 kernel and of its two moments, and Adam's count and rate.
    assert agreed[f"keras with {layout}"] == [4 * (3 * 16 + 2), True, True]


def test_two_hosts_act_at_the_same_step_under_keras_too(agreed):
    assert agreed["own losses"] == [[8, "stop", "loss", 1.5]]
    assert agreed["guarded"] == [16 + 8, True, [[28, "nonfinite"], [32, "rollback"]]]
    assert agreed["one loss"] == [[8, "stop", "loss", 7]]
    assert [event[:2] for event in agreed["deadline"]] == [[81, "deadline"], [98, "stop"]]
    for name, step in ("orders", 0), ("keras", 0):
        obeyed = [[step, "pin", None, 0.123456789], [step, "anneal", None, None]]
        assert agreed[name] == [*obeyed, [step + 3, "stop", None, None]]


@pytest.mark.parametrize(("steps", "period"), [(600, 3), (5000, 25), (10**6, 32)])
def test_a_short_run_of_auto_gets_its_losses_more_often(steps, period):
    by_default, told = (
        paceline.jax.Scheduler("auto(total)", total=steps, sync_every=every)
        for every in (None, period)
    )
    for _ in range(300):
        for scheduler in by_default, told:
            scheduler.step(jnp.float32(1 / (1 + 1e3 * float(scheduler.rate))))
    assert by_default.state_dict() == told.state_dict()


@pytest.mark.filterwarnings("ignore:The saved plan differs")
@pytest.mark.parametrize(("before", "after"), [(600, 9000), (9000, 600)])
def test_a_run_of_auto_that_changes_its_length_keeps_its_late_losses(before, after):
    first, second = (paceline.jax.Scheduler("auto(total)", total=n) for n in (before, after))
    for _ in range(50):
        first.step(jnp.float32(1))
    second.load_state_dict(first.state_dict())
    for _ in range(50):
        second.step(jnp.float32(1))
    second.flush()
    arrivals = dict(dict(second.controller.state_dict()["search"])["arrivals"])
    assert arrivals["count"] == second.controller.updates == 100


def test_a_loss_that_is_part_of_a_donated_state_is_still_read():
    update = jax.jit(lambda state: {"loss": state["loss"] + 1}, donate_argnums=0)
    scheduler, state = (
        paceline.jax.Scheduler("Controller(1, Rule(LastK(1)))"),
        {"loss": jnp.zeros(())},
    )
    for _ in range(64):
        scheduler.step((state := update(state))["loss"])
    assert [event.value for event in scheduler.controller.events] == list(range(1, 33))


def test_its_reads_are_allowed_where_the_program_forbids_all_others(monkeypatch):
    """A CPU's arrays pass any guard, so this looks at the guard that is in force at each read."""
    kind, guards = type(jnp.ones(())), set()

    def noting(read):
        return lambda array: guards.add(jax.config.jax_transfer_guard_device_to_host) or read(array)

    for name in "copy_to_host_async", "__float__", "item":
        monkeypatch.setattr(kind, name, noting(getattr(kind, name)))
    for sync_every in 1, 4:
        plan = "Controller(1, Rule(LastK(1)), Rule(LastK(1), metric='val'))"
        scheduler = paceline.jax.Scheduler(plan, sync_every=sync_every)
        with jax.transfer_guard_device_to_host("disallow"):
            for _ in range(10):
                scheduler.step(jnp.ones(()))
            scheduler.observe("val", jnp.ones(()))
            scheduler.state_dict()
            scheduler.flush()
    assert guards == {"allow"}
