"""The report and the forecast agree on whether a run has diverged or overfitted."""

import pickle
import re

import numpy as np
import pytest
from logs.commands import noise, write
from pytest import approx
from scipy import stats

import paceline as pace
from paceline import logs
from paceline._diagnosis.trend import mann_kendall_p_value, theil_sen_slope

STEPS = np.arange(10, 4001, 10)
HEALTHY = 2 + 20 / np.sqrt(STEPS + 30)
CONSTANT = pace.constant(1e-3)
RESTARTS = pace.sgdr(1e-3, 0, 1800, growth=1)


def after(step):
    return step < STEPS


def rising_from(step, by):
    """0 up to that step, and then a straight line up to `by` at the end."""
    return by * np.maximum(STEPS - step, 0) / (STEPS[-1] - step)


def trouble_in_report(log, **options):
    found = logs.report(log, **options)
    if found.verdict == "diverged":
        return "diverged"
    return "overfitted" if found.overfitted else None


def trouble_in(forecast):
    """Call a forecast, and return what its refusal says of the run."""
    try:
        forecast()
    except ValueError as error:
        assert str(error).startswith("no forecast")
        if re.match(r"no forecast: (the run|'.+') has diverged\.", str(error)):
            return "diverged"
        if str(error).startswith("no forecast: the run is overfitting."):
            return "overfitted"
    return None


@pytest.fixture
def run(tmp_path):
    def read_run(training, validation, schedule=CONSTANT):
        """The loss is logged every 10 steps, and the validation loss every 100."""
        evaluations = np.where(STEPS % 100 == 0, validation + noise(400, 0.002, seed=1), "")
        columns = STEPS, training + noise(400, 0.01), evaluations, schedule(STEPS)
        return logs.read(write(tmp_path / "log.csv", "step,loss,val_loss,lr", *columns))

    return read_run


NAN = np.where(after(3950), np.nan, HEALTHY)
RESTARTED = HEALTHY + 300 * RESTARTS(STEPS)
RUNS = {
    "healthy": (None, HEALTHY, HEALTHY),
    "NaN at the end": ("diverged", NAN, NAN),
    "an explosion at the end": ("diverged", HEALTHY + 1e4 * after(3990), HEALTHY),
    "a lasting rise": ("diverged", HEALTHY + after(2500), HEALTHY + after(2500)),
    "a rise that passed": (None, HEALTHY + after(1000) - after(1400), HEALTHY),
    "a spike under way": (None, HEALTHY + 2 * after(3960), HEALTHY + 2 * after(3960)),
    "overfitting": ("overfitted", HEALTHY, HEALTHY + rising_from(2000, 0.4)),
    "overfitting from the start": ("overfitted", HEALTHY, 2 + rising_from(0, 1)),
    "both get a little worse": (None, *[HEALTHY + rising_from(3000, 0.1)] * 2),
    "a warm restart": (None, RESTARTED, RESTARTED, RESTARTS),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_report_and_the_forecast_find_the_same_trouble(run, name):
    expected, *curves = RUNS[name]
    log = run(*curves)
    assert trouble_in_report(log) == expected
    assert trouble_in(lambda: logs.forecast(log, cooldown=400)) == expected
    in_validation = trouble_in(lambda: logs.forecast(log, cooldown=400, metric="val_loss"))
    if expected != "diverged":  # The forecast of any loss is refused if the training loss diverged.
        assert in_validation == trouble_in_report(log, metric="val_loss")


@pytest.mark.parametrize("name", RUNS)
def test_a_forecast_from_arrays_calls_a_loss_diverged_when_the_report_does(run, name):
    expected, training, validation, *schedule = RUNS[name]
    used = schedule[0] if schedule else CONSTANT
    steps, losses = run(training, validation, used).series("loss")
    found = trouble_in(lambda: pace.forecast(steps, losses, used, total=5000))
    assert (found == "diverged") == (expected == "diverged")


@pytest.mark.parametrize("name", ["a spike under way", "both get a little worse"])
def test_a_loss_that_has_risen_for_no_clear_cause_is_refused_as_a_setback(run, name):
    _, *curves = RUNS[name]
    with pytest.raises(ValueError, match="the run has had a setback"):
        logs.forecast(run(*curves), cooldown=400)


def test_a_training_loss_that_is_named_is_forecast_while_the_run_overfits(run):
    _, *curves = RUNS["overfitting"]
    assert logs.forecast(run(*curves), total=5000, metric="loss").loss < HEALTHY[-1]


def test_an_accuracy_that_overfits_refuses_the_forecast_too(tmp_path):
    accuracy = 0.9 - ((STEPS - 2000) / 5000) ** 2
    columns = STEPS, HEALTHY, accuracy, CONSTANT(STEPS)
    log = logs.read(write(tmp_path / "log.csv", "step,loss,val_acc,lr", *columns))
    assert logs.report(log).overfitted
    with pytest.raises(ValueError, match=r"overfitting\. 'val_acc' was best at 2,000"):
        logs.forecast(log, total=5000)


def first_part(log, share):
    """The log up to that share of each series' steps."""
    series = {}
    for name in log.names:
        whole = log._series[name]
        kept = whole.steps <= share * whole.steps[-1]
        series[name] = whole._replace(steps=whole.steps[kept], values=whole.values[kept])
    return logs.Log(series, None)


@pytest.mark.parametrize(
    ("name", "troubles"),
    [
        ("llmc-gpt2-124m.log", set()),
        ("keras-plateau-unet-polyp.csv", set()),
        ("lightning-cement-metrics.csv", {"overfitted"}),
        ("timm-resnet50-summary.csv", set()),
        ("mae-pretrain-log.jsonl", set()),
        ("spikes/llama-124m-diverges.json", {"diverged"}),
        ("spikes/algoperf-wmt-spikes.csv", set()),
        ("spikes/algoperf-deepspeech-collapses.csv", set()),
        ("spikes/pythia-14m-seed8-drift.tsv", {"diverged"}),
        ("spikes/pythia-160m-seed4-spike.tsv", set()),
        ("spikes/pythia-410m-seed5-calm.tsv", set()),
    ],
)
def test_they_agree_all_along_the_real_logs(data, name, troubles):
    whole = logs.read(data / name)
    used = None if whole.rate else 1
    seen = set()
    for share in 0.25, 0.4, 0.7, 1:
        log = first_part(whole, share)
        trouble = trouble_in_report(log)
        assert trouble_in(lambda log=log: logs.forecast(log, cooldown=5, used=used)) == trouble
        seen.add(trouble)
    assert troubles <= seen


@pytest.mark.parametrize("count", [2, 3, 5, 8, 24])
@pytest.mark.parametrize("decimals", [0, 9], ids=["ties", "no ties"])
def test_the_trend_statistics_are_scipys(count, decimals):
    positions = np.linspace(0, 1, count)
    for seed in range(30):
        values = (seed / 5 * positions + noise(count, 1, seed)).round(decimals)
        if np.ptp(values) == 0:
            continue
        assert theil_sen_slope(positions, values) == stats.theilslopes(values, positions)[0]
        assert mann_kendall_p_value(values) == approx(stats.kendalltau(positions, values)[1])


@pytest.mark.parametrize(
    "path",
    [
        "curves.Curve",
        "decisions.Decision",
        "endings.Ending",
        "endings.NonFinite",
        "firings.Episode",
        "outlook.Outlook",
        "progress.Pace",
        "recognition.Resemblance",
        "report.Report",
        "validation.Best",
    ],
)
def test_the_types_in_an_older_pickled_report_are_still_found(path):
    module, name = path.split(".")
    reference = f"cpaceline.logs._analysis.{module}\n{name}\n."
    assert pickle.loads(reference.encode()).__name__ == name
