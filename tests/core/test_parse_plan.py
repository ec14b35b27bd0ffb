import contextlib
import pickle

import pytest
import strategies
from hypothesis import given, strategies as st

import paceline as pace
from paceline import Anneal, Controller, Cut, Patience, Rule, Trend
from paceline._parser.reader import PLAN_NAMES

pytestmark = pytest.mark.filterwarnings("ignore:.*(takes lower for better|counts steps)")


@given(strategies.plans, st.text(min_size=1, max_size=8), st.lists(strategies.losses, max_size=9))
def test_a_plans_text_gives_the_same_plan_unstarted(plan, metric, losses):
    def build():
        return Controller(plan[0], *plan[1], Rule(Patience(2), metric=metric))

    started = build()
    for loss in losses:
        started.advance(loss)
    assert pace.parse_plan(repr(started)).state_dict() == build().state_dict()


@pytest.mark.parametrize("metric", ["val/loss", "a#b", "it's", "[" * 30, "$'''", "é\n\\", '"'])
def test_a_metrics_name_is_only_text(metric):
    plan = Controller(1, *[Rule(Patience(2), metric=metric)] * 2)
    assert pace.parse_plan(f"{plan!r}  # it's [a comment").metrics == (metric,)


def test_a_schedules_text_is_a_plan_too_but_a_plans_is_no_schedule():
    assert repr(pace.parse_plan("0.1")) == repr(Controller("0.1")) == "Controller(constant(0.1))"
    with pytest.raises(ValueError, match="use parse_plan"):
        pace.parse("Controller(0.1)")


def test_names_are_numbers_and_round_where_an_argument_must_be_whole():
    text = """Controller(
        cosine(lr, 0, total, warmup=0.05 * total),  # Fractional steps are fine here.
        Rule(Trend(total / 4), Anneal(-0.1 * -total), cooldown=epoch / 2),
    )"""
    rule = Rule(Trend(7), Anneal(3), cooldown=5)
    expected = Controller(pace.cosine(3e-4, 0, 27, warmup=0.05 * 27), rule)
    assert repr(pace.parse_plan(text, lr=3e-4, total=27, epoch=9)) == repr(expected)
    assert pace.parse("width * step", width=2) == 2 * pace.step
    assert pace.parse("wsd(1, total, warmup=0.1 * total, decay=0.9 * total)", total=13)(13) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "cosine(lr, 0, total)",
            r"'total' has no value.*parse_plan\(text, total=...\), at column 15",
        ),
        ("Controller(1,\n  Rule(Trnd(5)))", "unknown name 'Trnd'.*line 2, column 8: 'Trnd"),
        ("  Controller(1, Rule(Trend(2.5)))", "window must be a whole number.*column 22: 'Trend"),
        ("Controller(1, Rule(Trend(5), Cut(2)))", "below 1, got 2, at column 30"),
        (
            "Controller(1, Rule(Trend(5), metric='é', x=1))",
            "unexpected keyword argument 'x'.*column 15",
        ),
        ("Controller(1 Rule(Trend(5)))", "comma.*column 12"),
        ("Controller(1, Rule(Trend(5), metric='val))", 'unexpected "\'", at column 37'),
        ("Rule(Trend(5))", r"Put it in Controller\(schedule"),
        ("Controller(1).advance", "no prefix"),
        ("Controller(1)(2)", "can be called"),
        ("Rule(Trend(5), metric=f'{1}')", "unexpected"),
        ("Rule(Trend(5), metric='''x''')", "unexpected"),
        ("Controller(1, " + "Rule(LastK(10**7)), " * 1000 + ")", "at most 30000000"),
        ("Controller(1, " + "Rule(LastK(1)), " * 1001 + ")", "at most 1000"),
    ],
    ids=lambda text: text[:40],
)
def test_what_is_wrong_is_a_value_error_that_points_at_the_place(text, message):
    with pytest.raises(ValueError, match=message) as caught:
        pace.parse_plan(text, lr=0.1)
    assert str(caught.value).isprintable()


def test_a_bad_name_is_refused():
    with pytest.raises(ValueError, match="'step' already has a meaning"):
        pace.parse("step", step=1)
    with pytest.raises(ValueError, match="total must be finite"):
        pace.parse("total", total=float("inf"))
    with pytest.raises(TypeError, match="lr must be a number, got str"):
        pace.parse("lr", lr="__import__('os')")


def test_the_most_rules_read_back_beside_a_large_schedule():
    schedule = pace.chain([(start, pace.step + 1) for start in range(3000)])
    plan = Controller(schedule, *[Rule(Trend(5, mode="max"), Cut(0.5, floor=0.1))] * 1000)
    assert repr(pace.parse_plan(repr(plan))) == repr(plan)


def test_log_is_the_natural_logarithm_and_refuses_zero():
    s = pace.log(pace.step)
    assert s([1, 2.718281828459045]).tolist() == [0, 1]
    assert pickle.loads(pickle.dumps(s)) == s
    with pytest.raises(ValueError, match="at step 0 must be finite"):
        s(0)


WORDS = [*(f"{name}(" for name in PLAN_NAMES), *"()))[],,,-*'#\n", "total", "3", "0.5", "'max'"]
WORDS += ["mode=", "metric=", "None"]
SEED = ["Controller(", "0.5", ",", "Rule(", "Trend(", "3", ")", ",", "Cut(", "0.5", ")", ")", ")"]


@given(
    st.lists(st.tuples(st.integers(0, 13), st.integers(0, 2), st.sampled_from(WORDS)), max_size=4)
)
def test_fuzzed_text_gives_a_plan_or_a_value_error(edits):
    words, plan = list(SEED), None
    for place, length, word in edits:
        words[place : place + length] = [word]
    with contextlib.suppress(ValueError):
        plan = pace.parse_plan(" ".join(words), total=100)
    assert plan is None or repr(pace.parse_plan(repr(plan))) == repr(plan)
