import math
import pickle

import forecast_cases as cases
import forecasts
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from pytest import approx
from support import run_python

import paceline as pace

STEPS = np.arange(100, 10_001, 100)
needs_data = pytest.mark.skipif(not cases.DATA.exists(), reason="../shared/data is absent")


def power_law(steps):
    return 2.5 + 20 / np.sqrt(steps)


def noisy(losses, size=0.001, seed=0):
    return losses + np.random.default_rng(seed).normal(0, size, len(losses))


def multi_power_law(schedule, steps):
    """Luo et al. (2025), equation 1, with constants of the size that they fit."""
    rates = schedule(np.arange(1, max(steps) + 1))
    sums, drops = np.cumsum(rates), -np.diff(rates, prepend=rates[0])

    def loss(t):
        lags = (sums[t - 1] - sums[:t] + rates[:t]) * np.maximum(rates[:t], 1e-9) ** -0.55
        return 2.7 + 0.55 * sums[t - 1] ** -0.5 - 500 * drops[:t] @ (1 - (2 * lags + 1) ** -0.6)

    return np.array([loss(t) for t in steps])


def test_a_power_law_at_a_constant_rate_is_carried_on():
    found = pace.forecast(STEPS, noisy(power_law(STEPS)), 3e-4, total=20_000)
    assert found.loss == approx(power_law(20_000), abs=0.005)
    assert found.low < power_law(20_000) < found.high < found.low + 0.06
    assert not found.is_guess


def test_a_cooldown_is_a_guess_until_a_dip_settles_it():
    cooled = pace.wsd(3e-4, 12_000, warmup=0, decay=2000, low=3e-5)
    dipped = pace.piecewise([(0, 3e-4), (8000, 9e-5), (8500, 3e-4)], "hold")
    guess, settled = (
        pace.forecast(STEPS, noisy(multi_power_law(used, STEPS)), used, cooled, total=12_000)
        for used in (pace.constant(3e-4), dipped)
    )
    [end] = multi_power_law(cooled, [12_000])
    assert (guess.is_guess, settled.is_guess) == (True, False)
    assert settled.low < end < settled.high
    assert settled.high - settled.low < (guess.high - guess.low) / 2
    assert settled.loss == approx(end, abs=0.02)


def test_a_run_whose_past_broke_the_law_gets_a_wider_interval():
    bend = 0.03 * np.clip((STEPS - 7000) / 1000, 0, 1)
    lawful, bent = (
        pace.forecast(STEPS, noisy(power_law(STEPS) - each), 1, total=20_000) for each in (0, bend)
    )
    assert bent.high - bent.low > 2 * (lawful.high - lawful.low)


def test_the_units_of_the_loss_and_of_the_rate_do_not_matter():
    losses = noisy(power_law(STEPS))
    found = pace.forecast(STEPS, losses, 1, "linear(lr, 0, total)", total=15_000)
    scaled = pace.forecast(STEPS, 1e-5 * losses, 3e-4, "linear(lr, 0, total)", total=15_000)
    assert [1e5 * each for each in scaled[:3]] == approx(found[:3], rel=1e-4)


def test_a_schedule_its_text_and_its_controller_give_one_answer():
    losses, schedule = noisy(power_law(STEPS)).tolist(), pace.cosine(1, 0.5, 20_000)
    forms = schedule, "cosine(1, 0.5, total)", pace.Controller(schedule)
    assert (
        len({pace.forecast(range(100, 10_001, 100), losses, f, total=20_000) for f in forms}) == 1
    )


def test_a_spike_that_passed_and_a_stray_nan_change_little():
    losses = noisy(power_law(STEPS))
    losses[[50, 70]] = 9, math.nan
    assert pace.forecast(STEPS, losses, 1, total=20_000).loss == approx(
        power_law(20_000), abs=0.005
    )


def test_a_long_run_is_sampled_up_to_its_last_loss():
    steps = np.arange(1, 1_000_001)
    losses = noisy(power_law(steps / 100), 0.1)
    found = pace.forecast(steps, losses, 1, total=2e6)
    assert found.loss == approx(power_law(20_000), abs=0.01)
    losses[-1] = math.inf
    with pytest.raises(ValueError, match="diverged"):
        pace.forecast(steps, losses, 1, total=2e6)


@pytest.mark.parametrize(
    ("losses", "cause"),
    [
        (power_law(STEPS[:0]), "too short"),
        (power_law(STEPS[:7]), "too short"),
        (np.append(power_law(STEPS[:99]), math.nan), "diverged"),
        (np.append(power_law(STEPS[:99]), 30), "diverged"),
        (np.where(STEPS < 7000, power_law(STEPS), 7), "diverged"),
        (power_law(STEPS) + np.maximum(STEPS - 4000, 0) / 30_000, "overfitting"),
        (noisy(np.full(100, 3.0), 0.02), "does not fall"),
        (np.full(100, 3.0), "does not fall"),
        (power_law(STEPS) - 5, "above 0"),
        (np.where(STEPS < 7000, power_law(STEPS), 7), "the run has diverged. Its loss rose at"),
        (np.append(power_law(STEPS[:99]), 30), "the run has had a setback"),
        (1e120 * power_law(STEPS), r"under 1e\+100"),
    ],
)
def test_a_run_outside_the_law_is_refused_with_the_cause(losses, cause):
    with pytest.raises(ValueError, match=f"no forecast: .*{cause}"):
        pace.forecast(STEPS[: len(losses)], losses, 1, total=1000 + 100 * len(losses))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"plan": 2}, ValueError, "another peak rate, 2, than the run so far, 1"),
        ({"plan": "cosine(0.5, 0, total)"}, ValueError, "another peak"),
        ({"used": "warmup(1, 15000)"}, ValueError, "too short"),
        ({"total": 10**6}, ValueError, "too short for step 1,000,000"),
        ({"total": 10}, ValueError, "too early"),
        ({"total": math.nan}, ValueError, "total must be finite"),
        ({"used": pace.auto(20_000)}, ValueError, "cannot be auto"),
        ({"plan": 1 - pace.step / 15_000}, ValueError, "plan must give finite rates of 0 or more"),
        ({"used": np.ones(100)}, TypeError, "piecewise"),
        ({"steps": STEPS[::-1]}, ValueError, "in order, got 9900 at index 1"),
        ({"steps": STEPS[1:]}, ValueError, "equally long"),
        ({"losses": ["x"] * 100}, TypeError, "lists of numbers"),
    ],
)
def test_a_bad_question_names_its_fault(changes, error, message):
    arguments = {"steps": STEPS, "losses": power_law(STEPS), "used": 1, "total": 20_000}
    with pytest.raises(error, match=message):
        pace.forecast(**arguments | changes)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    steps=st.lists(st.integers(0, 10**5), min_size=20, max_size=60).map(sorted),
    scale=st.sampled_from([1e-200, 1, 1e90]),
    power=st.sampled_from([0.01, 0.5, 20]),
    used=st.sampled_from(["1", "sgdr(1, 0, 50)", "linear(1, 0, 10)", "cyclic(0, 1, 9000)"]),
    reach=st.floats(0.1, 10),
)
def test_any_run_gets_an_ordered_interval_or_a_refusal(steps, scale, power, used, reach):
    losses = scale * noisy(np.ones(len(steps)), 0.01) * (1 + np.array(steps) / 1000) ** -power
    try:
        found = pace.forecast(steps, losses, used, total=reach * steps[-1] + 1)
    except ValueError as error:
        assert str(error).startswith("no forecast")
    else:
        assert 0 <= found.low <= found.loss <= found.high < math.inf


@needs_data
@pytest.mark.parametrize(
    ("questions", "most"),
    [
        (lambda runs: cases.from_a_share(runs, 0.5), 0.025),
        (lambda runs: cases.from_another_run(runs)[::11], 0.008),
        (cases.from_a_dip, 0.02),
        (lambda _: cases.from_a_share(cases.denoised(cases.language_models("train")), 0.5), 0.035),
    ],
    ids=["half", "another run", "a dip", "half of the training losses"],
)
def test_real_runs_end_near_their_forecasts_and_within_the_intervals(questions, most):
    asked = questions(cases.language_models("val"))
    answers = forecasts.answered(asked)
    ends = np.array([case.asked.end() for case, _ in answers])
    loss, low, high, _ = np.transpose([found for _, found in answers])
    assert len(answers) > 0.95 * len(asked)
    assert np.median(abs(loss - ends)) < most
    assert np.mean((low <= ends) & (ends <= high)) >= 0.85
    assert np.median(high - low) / 2 < 3 * most


def short_run_in_tokens(size, **options):
    """A cooldown of a run of 240 updates, whose loss falls as a power of the step."""
    steps = np.arange(10, 241, 10)
    losses = noisy(1.5 + 5 / np.sqrt(steps), 0.01)
    cooled = pace.wsd(1e-3, 300 * size, warmup=0, decay=60 * size)
    return pace.forecast(steps * size, losses, 1e-3, cooled, total=300 * size, **options)


@pytest.mark.parametrize("size", [32, 65_536])
def test_tokens_with_their_number_in_an_update_give_the_forecast_of_updates(size):
    assert short_run_in_tokens(size, by=size) == approx(short_run_in_tokens(1), rel=1e-3)


def live_run(*, by=1, order=None):
    """A controller after 240 updates, with the steps and losses of each tenth."""
    plan = pace.Controller(1e-3)
    for update in range(240):
        if order is not None and update == 200:
            order(plan)
        plan.advance(by=by)
    updates = np.arange(10, 241, 10)
    return updates * by, noisy(1.5 + 5 / np.sqrt(updates), 0.01), plan


def test_a_controller_that_counts_samples_needs_their_number_in_an_update():
    with pytest.raises(ValueError, match=r"step 7,680 after 240 updates.*by=32\b.*by=1\b"):
        pace.forecast(*live_run(by=32), total=32 * 300)
    in_samples = pace.forecast(*live_run(by=32), total=32 * 300, by=32)
    assert in_samples == approx(pace.forecast(*live_run(), total=300), rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "order"),
    [
        ("cut", lambda plan: plan.apply(pace.Cut(0.1))),
        ("anneal", lambda plan: plan.apply(pace.Anneal(100))),
        ("rewarm", lambda plan: plan.apply(pace.Rewarm(10))),
        ("rollback", lambda plan: (plan.apply(pace.Rollback(0.5)), plan.take_rollback())),
        ("pin", lambda plan: plan.pin(1e-4)),
    ],
)
def test_a_controller_whose_rates_have_left_its_schedule_is_refused(kind, order):
    with pytest.raises(ValueError, match=rf"left its schedule at step 200 \({kind}\).*piecewise"):
        pace.forecast(*live_run(order=order), total=300)


def test_an_event_that_changed_no_rate_leaves_a_controller_its_forecast():
    steps, losses, plan = live_run(order=lambda plan: plan.apply(pace.Stop(after=100)))
    plan.advance(float("nan"))
    assert plan.events
    assert pace.forecast(steps, losses, plan, total=300) == pace.forecast(
        steps, losses, 1e-3, total=300
    )


def test_more_steps_than_any_run_has_updates_are_taken_for_tokens():
    with pytest.raises(ValueError, match=r"251,658,240 updates.*count tokens.*by="):
        short_run_in_tokens(2**20)
    with pytest.raises(ValueError, match="forecast: by"):
        short_run_in_tokens(1024, by=0)


WITH_NUMPY_ALONE = """
import sys
sys.modules.update(pyarrow=None, scipy=None, regex=None)
import paceline
steps = range(1, 4001)
falling = [2 + 10 / (t + 50) ** 0.5 for t in steps]
print(paceline.forecast(steps, falling, 1, total=5000).loss < falling[-1])
# This loss has nearly recovered from a blow-up. Only its trend shows that it has not diverged.
recovering = [3 - t / 2000 + 4 * (2000 <= t < 2300) + 1.1 * (t >= 2300) for t in steps]
try:
    paceline.forecast(steps, recovering, 1, total=5000)
except ValueError as error:
    print("has had a setback" in str(error))
print("paceline.logs" in sys.modules)
"""


def test_a_forecast_needs_no_extra():
    assert run_python("-c", WITH_NUMPY_ALONE).split() == ["True", "True", "False"]


def test_a_pickled_forecast_names_its_public_module():
    found = pace.Forecast(3.0, 2.75, 3.25, is_guess=False)
    pickled = pickle.dumps(found, protocol=0)
    assert b"cpaceline.forecasting\nForecast\n" in pickled
    assert pickle.loads(pickled) == found
