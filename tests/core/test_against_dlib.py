import re

import dlib
import numpy as np
import pytest
from pytest import approx

import paceline as pace


def check_every_window(values, window, confidence=0.51, trim=0.1):
    """Compare with dlib on each window, and return the positions where both counts are full."""
    values = [float(value) for value in values]
    verdicts = pace.Trend(window, confidence=confidence, trim=trim).scan(values)
    assert not verdicts[: window - 1].any()
    for end in range(window, len(values) + 1):
        held = values[end - window : end]
        plain = dlib.count_steps_without_decrease(held, confidence)
        robust = dlib.count_steps_without_decrease_robust(held, confidence, trim)
        assert pace.count_steps_without_decrease(held, confidence) == plain, end
        assert pace.count_steps_without_decrease_robust(held, confidence, trim) == robust, end
        assert verdicts[end - 1] == (plain == robust == window), end
    return np.flatnonzero(verdicts)


@pytest.mark.parametrize(("window", "first"), [(500, 9449), (1000, 17_681), (2000, 18_780)])
def test_every_window_of_gpt2_gets_dlibs_verdict(data, window, first):
    losses = re.findall(r"trl:(\S+)", (data / "llmc-gpt2-124m.log").read_text())
    assert check_every_window(losses, window)[0] == first


@pytest.mark.parametrize(
    ("name", "column", "window"),
    [
        ("dqn-car-loss-headerless.csv", None, 300),
        ("lightning-cement-metrics.csv", 0, 200),
        ("llm-100m-wsd.csv", 2, 5),
        ("timm-resnet50-summary.csv", 2, 10),
        ("ultralytics-yolov8-results.csv", 1, 10),
        ("keras-plateau-unet-polyp.csv", 9, 4),
    ],
)
def test_every_window_of_the_other_real_curves_gets_dlibs_verdict(data, name, column, window):
    rows = (data / name).read_text().splitlines()
    cells = rows if column is None else [row.split(",")[column] for row in rows[1:]]
    check_every_window([cell for cell in cells if cell], window)


def test_every_window_of_the_real_json_curves_gets_dlibs_verdict(data):
    for name in "mae-pretrain-log.jsonl", "hf-deepspeed-log-warmup-trainer-state.json":
        check_every_window(re.findall(r'loss": ([\d.]+)', (data / name).read_text()), 10)


def generate_curves():
    rng = np.random.default_rng(7)
    noise = rng.standard_normal(1200)
    curve = 2 * np.exp(-np.arange(1200) / 150) + 1 + 0.05 * noise
    spiked = curve.copy()
    spiked[[100, 700]] = 1e30
    return {
        "constant": np.full(400, 2.5),
        "zero": np.zeros(400),
        "noisy": curve,
        "negative": curve - 10,
        "tied": np.round(curve * 16) / 16,
        "two values": 1.0 + (noise > 1.3),
        "offset": curve + 1e6,
        "tiny": curve * 1e-12,
        "spiked": spiked,
        "falling": np.linspace(5, 1, 400),
        "rising": np.linspace(1, 5, 400),
    }


CURVES = generate_curves()


@pytest.mark.parametrize("window", [3, 4, 15, 16, 17, 32, 48, 101, 257])
@pytest.mark.parametrize("kind", CURVES)
def test_generated_curves_get_dlibs_verdict(kind, window):
    check_every_window(CURVES[kind], window)


@pytest.mark.parametrize("trim", [0, 0.03, 0.5, 0.97, 1])
@pytest.mark.parametrize("confidence", [0.500001, 0.7, 0.99, 0.999999])
def test_other_settings_get_dlibs_verdict(confidence, trim):
    check_every_window(CURVES["tied"][:600], 70, confidence, trim)


@pytest.mark.parametrize("kind", CURVES)
def test_probabilities_and_counts_of_a_trend_are_dlibs(kind):
    values = CURVES[kind][:350].tolist()
    trend = pace.Trend(100)
    for end, value in enumerate(values, 1):
        trend.update(value)
        held = values[max(end - 100, 0) : end]
        assert trend.steps_without_decrease() == dlib.count_steps_without_decrease(held)
        assert trend.steps_without_decrease(True) == dlib.count_steps_without_decrease_robust(held)
        if end >= 3:
            increasing = dlib.probability_that_sequence_is_increasing
            ours = pace.probability_that_sequence_is_increasing(np.array(held))
            assert ours == approx(increasing(held), abs=1e-6)
            assert trend.probability_of_decrease == approx(increasing(held[::-1]), abs=1e-6)


def test_the_drop_ins_take_dlibs_keywords_and_short_series():
    for series in [], [1], (2, 1), np.array([1, 2, 3], np.float32), range(5):
        floats = [float(value) for value in series]
        assert pace.count_steps_without_decrease(
            time_series=series, probability_of_decrease=0.6
        ) == dlib.count_steps_without_decrease(floats, 0.6)
        assert pace.count_steps_without_decrease_robust(
            series, quantile_discard=0.2
        ) == dlib.count_steps_without_decrease_robust(floats, 0.51, 0.2)


@pytest.mark.parametrize(
    "function",
    [
        pace.count_steps_without_decrease,
        pace.count_steps_without_decrease_robust,
        pace.probability_that_sequence_is_increasing,
    ],
)
def test_the_drop_ins_refuse_what_dlib_reads_as_progress(function):
    with pytest.raises(ValueError, match=r"time_series\[100\] must be finite, got nan"):
        function([*range(100), float("nan")])
