"""Which schedule logged rates follow."""

import numpy as np
import pytest
from logs.commands import cli, said, write

import paceline as pace
from paceline.logs import read, report


def logged(tmp_path, steps, rates, spelling="{!r}"):
    texts = [spelling.format(rate) for rate in np.asarray(rates).tolist()]
    return write(tmp_path / "log", "step,loss,lr", steps, [1] * len(texts), texts)


RECIPES = [
    "constant(0.001)",
    "warmup(0.001, 300)",
    "linear(5e-05, 0, 6000)",
    "linear(0.002, 0.0002, 6000, warmup=250)",
    "cosine(0.1, 0, 6000)",
    "cosine(0.0006, 6e-05, 6000, warmup=700)",
    "warmup(cosine(0.0006, 0, 5500), 500, start=0.0001)",
    "wsd(0.003, 6000, warmup=100, decay=1200)",
    "wsd(0.003, 6000, warmup=100, decay=1200, shape='sqrt')",
    "wsd(0.0003, 6000, warmup=0, decay=1000, low=3e-05, shape='geometric')",
    "wsd(0.0003, 6000, warmup=60, decay=2000, low=3e-05, shape='cosine')",
    "polynomial(0.01, 0, 6000, 0.9)",
    "rex(0.01, 0, 6000, warmup=200)",
    "inverse_sqrt(0.0007, 400)",
    "exponential(0.01, 0.5, 1000)",
    "exponential(0.01, 0.9, 300, staircase=True)",
    "multistep(0.1, [3000, 4500], 0.1)",
    "warmup(multistep(0.1, [2500, 4000], 0.2), 500)",
    "one_cycle(0.01, 6000, rise=0.3)",
    "sgdr(0.1, 0.001, 400, growth=2)",
    "cyclic(0.001, 0.006, 500)",
]


@pytest.mark.parametrize("text", RECIPES)
@pytest.mark.parametrize(("every", "spelling"), [(1, "{!r}"), (10, "{:.4e}")])
def test_a_recipe_is_found_as_it_was_written(tmp_path, text, every, spelling):
    steps = np.arange(0, 6000, every)
    log = logged(tmp_path, steps, pace.parse(text)(steps), spelling)
    assert report(read(log)).schedule == text


@pytest.mark.parametrize("offset", [-1, 0, 1])
@pytest.mark.parametrize(
    "text", ["cosine(0.0003, 3e-05, 20000, warmup=400)", "linear(5e-05, 0, 12078, warmup=120)"]
)
def test_an_unfinished_run_shows_its_whole_schedule_at_any_offset(tmp_path, text, offset):
    steps = np.arange(50, 7000, 50)
    rates = pace.parse(text)(steps + offset).astype(np.float32)
    assert report(read(logged(tmp_path, steps, rates))).schedule == text


@pytest.mark.parametrize("text", RECIPES)
def test_what_is_found_in_roughly_printed_rates_passes_check(tmp_path, text):
    steps = np.arange(20, 5000, 20)
    log = logged(tmp_path, steps, pace.parse(text)(steps - 1), "{:.2e}")
    found = report(read(log)).schedule
    assert found is not None
    cli("check", log, found)


@pytest.mark.parametrize("at", [900, 2500, 5200])
def test_it_says_where_the_rates_leave_a_schedule(tmp_path, at):
    steps, text = np.arange(0, 6000, 10), "cosine(0.001, 0, 6000, warmup=200)"
    log = logged(tmp_path, steps, pace.parse(text)(steps) * np.where(steps < at, 1, 0.5))
    found = report(read(log))
    assert (found.schedule, found.nearest_schedule[:2]) == (None, (text, at))
    assert f"{text} The rates leave it at step {at:,}" in said("report", log)


def test_rates_that_only_resemble_a_schedule_are_not_said_to_follow_it(tmp_path):
    steps, random = np.arange(1000), np.random.default_rng(0)
    log = logged(tmp_path, steps, pace.cosine(1, 0.1, 1000)(steps) + random.uniform(0, 1e-3, 1000))
    found = report(read(log))
    assert (found.schedule, found.nearest_schedule.text) == (None, "cosine(1, 0.1, 1000)")
    assert "No recipe fits exactly" in said("report", log)
    assert "No recipe fits the rates" in said(
        "report", logged(tmp_path, steps, random.random(1000))
    )


def test_levels_that_follow_no_formula_are_spelled_out(tmp_path):
    log = logged(tmp_path, range(30), np.repeat([0.1, 0.05, 0.001], 10))
    assert report(read(log)).schedule == "piecewise([(0, 0.1), (10, 0.05), (20, 0.001)], 'hold')"


@pytest.mark.parametrize("odd", [float("nan"), -1.0, 1e308])
def test_one_odd_rate_costs_only_the_schedule(tmp_path, odd):
    found = report(read(logged(tmp_path, range(30), [0.1] * 20 + [odd] + [0.1] * 9)))
    assert (found.verdict, found.schedule) == ("flat", None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llmc-gpt2-124m.log", "cosine(0.0006, 0, 19560, warmup=700)"),
        (
            "llm-100m-wsd.csv",
            "wsd(0.0003, 24000, warmup=0, decay=4000, low=3e-05, shape='geometric')",
        ),
        ("hf-linear-trainer-state.json", "linear(5e-05, 0, 12078)"),
        ("keras-plateau-unet-polyp.csv", "multistep(0.0001, [17], 0.1)"),
        ("dqn-car-loss-headerless.csv", None),
    ],
)
def test_the_real_runs_schedules_are_found(data, name, text):
    assert report(read(data / name)).schedule == text
