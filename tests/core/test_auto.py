"""`auto` on generated losses that respond to the rate."""

import functools
import json
import math
import re

import numpy as np
import pytest
from auto_support import STEPS, Bowl, peaks, train

import paceline as pace


def found(loss_at, steps=STEPS, **options):
    plan = pace.auto(steps, **options)
    train(plan, loss_at, steps)
    (peak,) = peaks(plan)
    return peak


@functools.cache
def best_cosine_loss(sharpness, steps=STEPS):
    bowls = [Bowl(sharpness) for _ in range(7)]
    for power, bowl in enumerate(bowls):
        schedule = pace.cosine(2 / sharpness / 2**power, 0, steps, warmup=steps // 20)
        train(pace.Controller(schedule), bowl, steps)
    return min(bowl.offset + bowl.excess for bowl in bowls)


@pytest.mark.parametrize("sharpness", [0.3, 100, 30_000])
@pytest.mark.parametrize("noise", [0, 0.02, 0.1])
def test_it_ends_near_the_best_cosine_whatever_the_scale_of_the_rate(sharpness, noise):
    bowl = Bowl(sharpness, noise=noise)
    assert found(bowl) < 2 / sharpness
    assert bowl.offset + bowl.excess < 1.04 * best_cosine_loss(sharpness)


def test_it_holds_the_peak_that_it_reports_and_then_falls_in_a_line_to_zero():
    plan = pace.auto(STEPS)
    rates = train(plan, Bowl())
    (event,) = plan.events
    assert rates[0] == 1e-7
    assert rates[event.step] == rates[1200] == event.value
    assert rates[1200:] == pytest.approx(np.linspace(event.value, 0, 801)[:-1])
    assert plan.rate == 0


def test_the_climb_slows_as_the_fall_sinks_into_the_noise():
    plan = pace.auto(STEPS)
    rates = train(plan, Bowl(noise=0.1))
    decades = np.diff(np.log10(rates[: plan.events[0].step]))  # Gained by each update.
    slow = decades[np.flatnonzero(decades < 0)[-1] + 1 :]  # It begins with a step back.
    assert slow[0] == pytest.approx(1 / (0.12 * STEPS))
    assert slow[0] / 4.001 < slow[-1] < slow[0] / 2


def test_its_schedule_ends_as_the_rates_that_were_used():
    plan = pace.auto(STEPS)
    rates = train(plan, Bowl())
    assert [plan.schedule(step) for step in range(STEPS)] == pytest.approx(rates, rel=1e-6)


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_the_unit_of_the_loss_makes_no_difference(factor):
    bowl = Bowl()
    assert found(lambda rate: factor * bowl(rate)) == pytest.approx(found(Bowl()))


@pytest.mark.parametrize("offset", [-1000, -5, -4, -2, 0, 1000])
def test_the_loss_may_be_negative_cross_zero_or_be_mostly_constant(offset):
    bowl = Bowl(offset=offset)
    assert found(bowl) < 2 / 100
    assert 1 + bowl.excess < 1.04 * best_cosine_loss(100)


def test_a_loss_may_be_flat_until_the_rate_is_large():
    bowl = Bowl(1)
    assert 0.05 < found(lambda rate: bowl(rate if rate > 0.01 else 0)) < 2


@pytest.mark.parametrize("odd", [1e6, 1e308, math.inf, math.nan])
@pytest.mark.parametrize("update", [40, 200])
def test_one_odd_batch_does_not_end_the_search(odd, update):
    bowl = Bowl()

    def loss_at(rate):
        loss = bowl(rate)
        return odd if bowl.updates == update else loss

    assert found(loss_at) == pytest.approx(found(Bowl()), rel=0.3)


def test_a_burst_of_bad_batches_does_not_end_the_search():
    bowl = Bowl()

    def loss_at(rate):
        loss = bowl(rate)
        return math.nan if 30 <= bowl.updates < 34 else loss

    assert found(loss_at) == pytest.approx(found(Bowl()), rel=0.3)


@pytest.mark.parametrize("at", [30, 150, 250, 350])
def test_a_rollback_in_the_climb_does_not_end_the_search(at):
    plan, bowl = pace.auto(STEPS, pace.Rule(pace.Divergence(), pace.Rollback())), Bowl()
    train(plan, bowl, at)
    assert peaks(plan) == []
    train(plan, lambda rate: math.nan, 5)
    assert plan.take_rollback() is not None
    train(plan, Bowl(), STEPS - at - 5)  # Back to the first weights.
    assert peaks(plan) == pytest.approx([found(Bowl())], rel=0.5)


def test_lost_weights_are_reported_with_the_rate_that_lost_them():
    plan = pace.auto(STEPS)
    last = train(plan, Bowl(), 250)[-1]
    with pytest.warns(UserWarning, match="non-finite at a rate of") as caught:
        train(plan, lambda rate: math.nan, 10)
    told = float(re.search(r"a rate of (\S+),", str(caught[0].message))[1])
    assert told == pytest.approx(last, rel=0.15)


def test_it_settles_below_a_rate_that_turns_the_loss_nan():
    bowl = Bowl()
    with pytest.warns(UserWarning, match="non-finite"):
        peak = found(lambda rate: math.nan if rate > 1e-3 else bowl(rate))
    assert 1e-4 < peak < 1e-3


@pytest.mark.parametrize("ceiling", [1e-9, 3e-6, 1e-3, 1e-2, 1e9])
@pytest.mark.filterwarnings("ignore:auto")
def test_the_rate_never_passes_the_ceiling(ceiling):
    assert 0 < train(pace.auto(STEPS, ceiling=ceiling), Bowl()).max() <= ceiling


def test_the_ceiling_is_the_peak_if_the_loss_still_falls_there():
    assert found(Bowl(), ceiling=5e-4) == 5e-4


def test_a_loss_that_only_rises_stops_the_run():
    plan, bowl = pace.auto(STEPS), Bowl()
    bowl.parts[:] = 0
    with pytest.warns(UserWarning, match="never fell"):
        train(plan, bowl)
    assert plan.stopped


@pytest.mark.parametrize(("updates", "by"), [(1, 1), (30, 1), (199, 1), (30, 4096)])
def test_a_run_that_is_too_short_gives_a_warning_and_a_cautious_rate(updates, by):
    plan = pace.auto(updates * by)
    with pytest.warns(UserWarning, match="too short"):
        rates = train(plan, Bowl(), updates, by)
    assert 0 < rates.max() <= 1e-4
    assert plan.rate == 0


@pytest.mark.filterwarnings("ignore")
def test_it_does_not_climb_far_without_losses():
    assert train(pace.auto(STEPS), lambda _: None).max() == pytest.approx(1e-5)


def test_steps_that_count_tokens_give_the_same_rates():
    by_tokens = train(pace.auto(STEPS * 4096), Bowl(), by=4096)
    assert by_tokens == pytest.approx(train(pace.auto(STEPS), Bowl()), rel=1e-6)


@pytest.mark.parametrize("by", [1, 4096])
def test_with_no_length_it_holds_the_peak_cools_down_and_stops(by):
    plan, bowl = pace.auto(), Bowl()
    rates = train(plan, bowl, 100_000, by)
    assert plan.stopped
    assert rates[len(rates) // 2] == peaks(plan)[0]
    assert rates[-1] < 0.01 * peaks(plan)[0]
    assert bowl.offset + bowl.excess < 1.03 * best_cosine_loss(100, len(rates))


@pytest.mark.parametrize("steps", [STEPS, None])
def test_a_run_that_is_resumed_again_and_again_uses_the_same_rates(steps):
    expected = train(pace.auto(steps), Bowl(), steps or 100_000)
    plan, bowl, rates = pace.auto(steps), Bowl(), []
    while len(rates) < len(expected):
        rates += train(plan, bowl, min(37, len(expected) - len(rates))).tolist()
        state = json.loads(json.dumps(plan.state_dict(), allow_nan=False))
        plan = pace.auto(steps)
        plan.load_state_dict(state)
    assert rates == expected.tolist()


@pytest.mark.filterwarnings("ignore:The saved plan differs")
def test_an_extended_run_keeps_its_peak():
    plan, longer = pace.auto(STEPS), pace.auto(5 * STEPS)
    train(plan, Bowl())
    longer.load_state_dict(plan.state_dict())
    assert longer.rate == peaks(plan)[0]
    assert longer.schedule(5 * STEPS) == 0


@pytest.mark.filterwarnings("ignore:The saved plan differs")
def test_a_run_that_was_too_short_searches_once_it_is_extended():
    plan, longer, bowl = pace.auto(20), pace.auto(STEPS), Bowl()
    with pytest.warns(UserWarning, match="too short"):
        train(plan, bowl, 20)
    longer.load_state_dict(plan.state_dict())
    train(longer, bowl, STEPS - 20)
    assert peaks(longer) == [pytest.approx(found(Bowl()), rel=0.3)]


@pytest.mark.parametrize(
    ("steps", "ceiling", "name"),
    [(0, None, "steps"), (-5, None, "steps"), (9, 0, "ceiling"), (9, math.nan, "ceiling")],
)
def test_a_bad_argument_is_named(steps, ceiling, name):
    with pytest.raises(ValueError, match=f"auto: {name} must"):
        pace.auto(steps, ceiling=ceiling)
