import pytest

import paceline as pace
from paceline._driver.driver import Driver
from paceline._driver.host import Host
from paceline._driver.options import Options
from paceline._driver.plans import RunInfo
from paceline._driver.resume import HostState


def start(plan, deadline):
    driver = Driver(plan, Host, Options(deadline=deadline))
    return driver.start(Host(), RunInfo.from_arguments(), HostState(0))


def job(plan, seconds_for, seconds=1000, **options):
    """The time at which each update began, its rate, and the time at the end."""
    now, seen = 0.0, []
    session = start(plan, pace.Deadline(seconds, clock=lambda: now, **options))
    while not session.controller.stopped:
        seen.append((now, session.controller.rate))
        now += seconds_for(now)
        session.step()
    return seen, now


PACES = {
    "steady": lambda now: 1,
    "slows tenfold in the cooldown": lambda now: 0.5 if now < 900 else 5,
    "slows tenfold at the very end": lambda now: 1 if now < 985 else 10,
    "speeds up": lambda now: 5 if now < 850 else 0.1,
    "a slow first step": lambda now: 300 if now == 0 else 1,
    "a long evaluation now and then": lambda now: 30 if now % 100 < 1 else 1,
}


@pytest.mark.parametrize("pace_of", PACES.values(), ids=PACES)
def test_the_cooldown_finishes_in_time_however_the_pace_changes(pace_of):
    seen, end = job(0.1, pace_of)
    rates = [rate for _, rate in seen]
    assert 940 < end <= 1000
    assert {rate for now, rate in seen if now <= 800} == {0.1}
    assert rates == sorted(rates, reverse=True)
    assert 0 < rates[-1] < 0.005


def test_the_rate_follows_the_plan_where_that_is_lower():
    seen, _ = job(pace.multistep(0.1, [850], 0.2), PACES["steady"])
    assert (seen[849][1], seen[850][1], seen[950][1]) == pytest.approx(
        (0.074, 0.02, 0.02), abs=1e-3
    )
    assert seen[980][1] < 0.005


def test_with_no_cooldown_it_only_stops():
    seen, end = job(0.1, PACES["steady"], cooldown=0)
    assert ({rate for _, rate in seen}, end) == ({0.1}, 989)


def test_a_bad_deadline_is_refused():
    with pytest.raises(ValueError, match="cooldown must be at most 1"):
        pace.Deadline(3600, cooldown=600)
    with pytest.raises(TypeError, match="deadline must be a Deadline, got int"):
        start(0.1, 3600)


def hour(pause, at, *, is_evaluation):
    """Steps of 10 s and one pause. Gives the last rate, the time at the end, and the session."""
    now, rate = 0.0, None
    session = start(0.1, pace.Deadline(3600, clock=lambda: now))
    while not session.controller.stopped:
        if now == at:
            now += pause
            if is_evaluation:
                session.note_evaluation()
        now, rate = now + 10, session.controller.rate
        session.step()
    return rate, now, session


@pytest.mark.parametrize("at", range(100, 2900, 300))
@pytest.mark.parametrize("is_evaluation", [False, True])
def test_with_one_long_evaluation_the_run_cools_down_in_time(at, is_evaluation):
    rate, end, session = hour(600, at, is_evaluation=is_evaluation)
    assert rate < 0.005
    assert end + 600 * (is_evaluation and session.has_time_to_evaluate()) <= 3600


def test_one_odd_stall_does_not_set_the_margin():
    rate, end, _ = hour(900, 200, is_evaluation=False)
    assert (rate < 0.005, 3500 < end <= 3600) == (True, True)


def test_the_systems_clock_is_kept_though_python_runs_only_now_and_then():
    deadline = pace.Deadline(0.5, cooldown=0.5)
    session, rates = start(0.1, deadline), []
    while not session.controller.stopped:
        rates.append(session.controller.rate)
        session.step()
    assert rates == sorted(rates, reverse=True)
    assert [event.kind for event in session.controller.events] == ["deadline", "stop"]
