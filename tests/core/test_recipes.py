import re

import numpy as np
import pytest
from pytest import approx

import paceline as pace

DECAYS = {
    "linear": (pace.linear, lambda p: 1 - p),
    "cosine": (pace.cosine, lambda p: (1 + np.cos(np.pi * p)) / 2),
    "rex": (pace.rex, lambda p: (1 - p) / (1 - p / 2)),
    "polynomial": (lambda *a, **k: pace.polynomial(*a, 1.7, **k), lambda p: (1 - p) ** 1.7),
}


@pytest.mark.parametrize("warmup", [0, 20])
@pytest.mark.parametrize("name", DECAYS)
def test_a_decay_peaks_at_its_warmup_follows_its_formula_and_then_holds(name, warmup):
    recipe, kept = DECAYS[name]
    s = recipe(0.3, 0.1, 100, warmup=warmup)
    assert [s(warmup), s(100), s(200), s(1e12)] == [0.3, 0.1, 0.1, 0.1]
    t = np.arange(warmup, 100)
    assert s(t) == approx(0.1 + 0.2 * kept((t - warmup) / (100 - warmup)), rel=1e-14)
    assert s(range(warmup)) == approx([0.3 * i / warmup for i in range(warmup)], rel=1e-15)


@pytest.mark.parametrize("name", DECAYS)
def test_a_warmup_may_fill_the_whole_run(name):
    assert DECAYS[name][0](1, 0.25, 10, warmup=10)([5, 10, 11]).tolist() == [0.5, 0.25, 0.25]


def test_the_inputs_that_peers_get_wrong():
    assert pace.cosine(0.1, 0, 100)(200) == 0
    assert pace.cosine(0.1, 0, 100, warmup=20)([20, 100]).tolist() == [0.1, 0]
    assert pace.one_cycle(0.1, 10)(11) == approx(4e-7, rel=1e-15)
    assert pace.linear(0.1, 0, 1e12)(75 * 10**10) == 0.025
    assert pace.piecewise([(0, 0.1), (10, 0)])(15) == 0
    assert pace.warmup(pace.cosine(0.1, 0, 90), 10, 0.001)(50) == approx(0.0586824, abs=5e-8)


def test_wsd_decays_over_its_last_steps_in_the_given_shape():
    s = pace.wsd(1, 200, warmup=0, decay=100, low=0.2, shape="sqrt")
    assert s([0, 100, 125, 200, 201]) == approx([1, 1, 0.6, 0.2, 0.2])
    assert pace.wsd(1, 10, warmup=2, decay=0)([9, 10]).tolist() == [1, 0]


def test_inverse_sqrt_follows_the_paper():
    t = np.arange(1, 20_000)
    paper = 512**-0.5 * np.minimum(t**-0.5, t * 4000**-1.5)
    assert pace.inverse_sqrt((512 * 4000) ** -0.5, 4000)(t) == approx(paper, rel=1e-14)


def test_scale_for_batch_takes_a_number_or_a_schedule():
    assert pace.scale_for_batch(0.1, 1024, rule="sqrt") == 0.2
    assert pace.scale_for_batch(pace.linear(1, 0, 10), 64, 128)(5) == 0.25


def test_the_logged_gpt2_rates_are_reproduced(data):
    logged = re.findall(r"s:(\d+) trl:\S+ lr:(\S+)", (data / "llmc-gpt2-124m.log").read_text())
    knots = [(0, 6e-4 / 700), (699, 6e-4), (700, 6e-4), (19_560, 0)]
    s = pace.piecewise(knots, ["linear", "hold", "cosine"])
    assert len(logged) == 19_560
    # Half a unit in the sixth decimal, and the float32 that the run computed in.
    assert s([int(t) for t, _ in logged]) == approx([float(lr) for _, lr in logged], abs=5.001e-7)


def test_the_logged_wsd_rates_are_reproduced(data):
    steps, logged, _ = np.loadtxt(data / "llm-100m-wsd.csv", delimiter=",", skiprows=1).T
    s = pace.wsd(3e-4, 24_000, warmup=0, decay=4000, low=3e-5, shape="geometric")
    assert s(steps) == approx(logged, rel=1e-12)
