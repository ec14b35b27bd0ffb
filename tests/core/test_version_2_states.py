"""States that format version 2 saved in mid-run load, and carry on as an unbroken run does.

The files in tests/frozen/v2-detectors never change. `save_all` wrote them, under paceline 0.1.0.
"""

import json
import math
import pickle

import pytest
from support import ROOT

import paceline as pace

FROZEN = ROOT / "tests" / "frozen" / "v2-detectors"
WATCH = "Controller(sgdr(0.1, 0, 700), Rule(Divergence()), Rule(Spike()), Rule(NonFinite(3)))"
RESCUE = "Controller(0.1, Rule(Divergence(), Rollback(0.5)))"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:The saved plan differs")


def wobble(update):
    return update * 7919 % 101 / 101 - 0.5


def troubled(update, _):
    """A jump over 1,000 to 1,300, NaNs over 1,800 to 1,810, and a jump from 2,500 on."""
    jump = 1000 <= update < 1300 or update >= 2500
    loss = 3 + 8 / math.sqrt(1 + update / 10) + 0.1 * wobble(update) + 6 * jump
    return math.nan if 1800 <= update < 1810 else loss


def dies_twice(update, _):
    """NaNs at 100, and then a model that stays at its untrained loss."""
    return troubled(update, _) if update < 100 else math.nan if update < 105 else 11


def kl_term(update, _):
    return 1e-5 * max(update - 20, 0) * (1 + wobble(update))


def follows_the_rate(update, rate):
    """Lowest at a rate of 0.01, and for as long as it is used."""
    return 1 + 3 / (1 + rate / 1e-3) + 25 * rate + 0.02 * wobble(update)


# Each with its plan, its losses, and the updates done when it was saved.
RUNS = {
    "no values yet": (WATCH, troubled, 0),
    "opening": (WATCH, troubled, 10),
    "after a warm restart": (WATCH, troubled, 715),
    "rising": (WATCH, troubled, 1002),
    "in a spike": (WATCH, troubled, 1021),
    "in an episode": (WATCH, troubled, 1203),
    "in NaNs": (WATCH, troubled, 1802),
    "in an episode of NaNs": (WATCH, troubled, 1808),
    "after a rollback": (RESCUE, dies_twice, 110),
    "policy gradient": (WATCH, kl_term, 22),
    "fast climb": ("auto(2000)", follows_the_rate, 50),
    "slow climb": ("auto(2000)", follows_the_rate, 250),
    "hold": ("auto(2000)", follows_the_rate, 1000),
    "hold with no length": ("auto()", follows_the_rate, 1500),
    "cooldown": ("auto()", follows_the_rate, 5500),
}


def run(plan, loss_at, until):
    rates = []
    while plan.updates < until and not plan.stopped:
        rates.append(plan.advance(loss_at(plan.updates, plan.rate)))
        plan.take_rollback()
    return rates


def unbroken(name):
    text, loss_at, saved_at = RUNS[name]
    plan = pace.parse_plan(text)
    run(plan, loss_at, saved_at)
    return plan


def save_all():
    states = {name: unbroken(name).state_dict() for name in RUNS}
    (FROZEN / "states.json").write_text(json.dumps(states, separators=(",", ":")) + "\n")
    detectors = [rule.detector for rule in unbroken("in a spike").rules]
    detectors += [rule.detector for rule in unbroken("in an episode").rules]
    plans = pace.Rollback(), pace.auto(2000, pace.Rule(pace.Divergence(), pace.Rollback(limit=2)))
    (FROZEN / "objects.pickle").write_bytes(pickle.dumps((detectors, plans)))


def resumed(name, text=None):
    state = json.loads((FROZEN / "states.json").read_text())[name]
    assert state["version"] == 2
    plan = pace.parse_plan(text or RUNS[name][0])
    plan.load_state_dict(state)
    return plan


@pytest.mark.parametrize("name", RUNS)
def test_it_carries_on_as_an_unbroken_run_does(name):
    plan, twin = resumed(name), unbroken(name)
    assert run(plan, RUNS[name][1], 20_000) == pytest.approx(run(twin, RUNS[name][1], 20_000))
    assert [event[:2] for event in plan.events] == [event[:2] for event in twin.events]


@pytest.mark.parametrize(
    ("name", "rule", "began"),
    [
        ("rising", 1, 1000),
        ("in a spike", 0, 1000),
        ("in a spike", 1, 1000),
        ("in an episode", 0, 1000),
        ("in NaNs", 0, 1800),
        ("in NaNs", 2, 1800),
        ("in an episode of NaNs", 0, 1800),
    ],
)
def test_it_knows_when_its_trouble_began(name, rule, began):
    since = resumed(name).rules[rule].detector.trouble_since
    assert began - 32 <= since <= began  # Divergence errs early, by up to two blocks of 16.


def test_a_program_that_still_says_rollback_has_not_changed_its_plan():
    plan = resumed("after a rollback", RESCUE.replace("0.5", ""))
    assert (plan.rate, plan.rules[0].action.factor) == (0.05, None)


def test_pickles_keep_their_episodes_and_their_factor():
    detectors, (rollback, search) = pickle.loads((FROZEN / "objects.pickle").read_bytes())
    twins = [
        rule.detector for name in ("in a spike", "in an episode") for rule in unbroken(name).rules
    ]
    rest = [troubled(update, 0) for update in range(1203, 3000)]
    for detector, twin in zip(detectors, twins, strict=True):
        assert detector.scan(rest).tolist() == twin.scan(rest).tolist()
    assert rollback == pace.Rollback(0.5)
    assert search.rules[0].action == pace.Rollback(0.5, limit=2)
