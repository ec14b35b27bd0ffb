"""What the Rollback action does to the rate, and past its limit."""

import math
import pickle

import pytest

import paceline as pace
from paceline import Controller, NonFinite, Rollback, Rule


def after_troubles(action, onsets):
    """The rate and the request after a NaN at each of these updates, and the controller."""
    found = []
    c = Controller(1, Rule(NonFinite(), action))
    for update in range(onsets[-1] + 1):
        c.advance(math.nan if update in onsets else 1.0)
        if update in onsets:
            found.append((c.rate, c.take_rollback()))
            state, c = c.state_dict(), Controller(1, Rule(NonFinite(), action))
            c.load_state_dict(state)
    return found, c


@pytest.mark.parametrize(
    ("onsets", "rates"),
    [
        ([50, 60, 1060], [1, 0.5, 0.25]),
        ([50, 1051, 1100, 3000], [1, 1, 0.5, 0.5]),
        ([30_000, 33_000, 36_301], [1, 0.5, 0.5]),
    ],
)
def test_it_halves_the_rate_only_within_1000_updates_or_a_tenth_of_the_run(onsets, rates):
    assert after_troubles(Rollback(), onsets)[0] == list(zip(rates, onsets, strict=True))


@pytest.mark.parametrize("factor", [1, 0.5, 0.25])
def test_a_given_factor_cuts_each_time(factor):
    found, _ = after_troubles(Rollback(factor), [50, 60, 5000])
    assert [rate for rate, _ in found] == [factor, factor**2, factor**3]


@pytest.mark.parametrize("limit", [0, 2])
def test_past_the_limit_it_goes_back_and_stops(limit):
    onsets = list(range(10, 10 * limit + 11, 10))
    with pytest.warns(UserWarning, match=f"limit of {limit} .* weights go back"):
        found, c = after_troubles(Rollback(0.5, limit=limit), onsets)
    assert found[-1] == (0.5**limit, onsets[-1])
    assert [e.kind for e in c.events if e.kind != "nonfinite"] == ["rollback"] * limit + ["stop"]
    assert c.rules[0].detector.trouble_since is None


def test_a_run_that_has_stopped_still_goes_back():
    c = Controller(1, Rule(NonFinite(), Rollback(limit=0)))
    c.apply(pace.Stop())
    c.advance(math.nan)
    assert c.take_rollback() == 0


@pytest.mark.parametrize(
    "text", ["Rollback()", "Rollback(limit=2)", "Rollback(0.5)", "Rollback(1, limit=2)"]
)
def test_its_text_and_its_pickle_keep_its_arguments(text):
    action = pace.parse_plan(f"Controller(1, Rule(NonFinite(), {text}))").rules[0].action
    assert repr(action) == repr(pickle.loads(pickle.dumps(action))) == text


def test_none_is_the_default_factor():
    assert Rollback(None) == Rollback(factor=None) == Rollback() != Rollback(0.5)
