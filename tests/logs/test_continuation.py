"""A forecast carries on a schedule that was cut or annealed. A real controller gives the rates."""

import json

import numpy as np
import pytest
from logs.commands import cli, facts, noise, said, write
from pytest import approx

import paceline as pace
from paceline import logs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TOTAL = 10_000
BETWEEN_ROWS = (
    0.005  # The loss may be off by this, as a log hides where a change fell between rows.
)
COSINE = "cosine(0.0003, 0, 10000, warmup=300)"
LINEAR = "linear(0.000522, 0, 10000, warmup=500)"


def rates_under(plan, actions):
    """The rate of each step, until the run stops."""
    controller = pace.parse_plan(f"Controller({plan})")
    rates = []
    while controller.step <= TOTAL and not controller.stopped:
        if controller.step in actions:
            controller.apply(actions[controller.step])
        rates.append(controller.rate)
        controller.advance()
    return np.array([*rates, 0])


def losses_until(last_step):
    steps = np.arange(50, last_step + 1, 50)
    return steps, 2.5 + 20 / np.sqrt(steps) + noise(len(steps), 0.002)


def write_log(folder, rates, last_step, more_rows=()):
    """As transformers does, it logs the rate that the row's last update used."""
    rows = [
        {"loss": loss, "learning_rate": float(f"{rates[step - 1]:.4g}"), "step": int(step)}
        for step, loss in zip(*losses_until(last_step), strict=True)
    ]
    rows = sorted([*rows, *more_rows], key=lambda row: row["step"])
    path = folder / "trainer_state.json"
    path.write_text(json.dumps({"log_history": rows, "max_steps": TOTAL}))
    return path


def true_forecast(rates, last_step):
    schedule = pace.piecewise(list(enumerate(rates.tolist())))
    return pace.forecast(*losses_until(last_step), schedule, total=min(len(rates) - 1, TOTAL))


def anneal_at(step):
    return {"paceline/anneal": 1e-4, "paceline/anneal_step": step, "step": step}


@pytest.mark.parametrize("plan", [COSINE, LINEAR])
@pytest.mark.parametrize(
    ("actions", "words"),
    [
        ({4010: pace.Cut(0.5)}, "0.5 times {}"),
        ({1010: pace.Cut(0.5), 4880: pace.Cut(0.3)}, "0.15 times {}"),
        ({3010: pace.Rewarm(500)}, "{}"),
        ({4010: pace.Anneal(2000)}, "a line to 0 at 6,011"),
    ],
    ids=["cut", "two cuts", "rewarm", "anneal"],
)
def test_the_forecast_is_that_of_the_rates_that_will_come(tmp_path, plan, actions, words):
    rates = rates_under(plan, actions)
    expected = true_forecast(rates, 5000)
    path = write_log(tmp_path, rates, 5000)
    for options in [], ["--used", plan]:
        [answer] = facts("forecast", path, *options)["forecasts"]
        assert answer["plan"] == "the logged rates, and then " + words.format(plan)
        assert answer["total"] == approx(min(len(rates), TOTAL), abs=2)
        assert answer["loss"] == approx(expected.loss, abs=BETWEEN_ROWS)
    assert facts("report", path)["forecast"]["loss"] == approx(expected.loss, abs=BETWEEN_ROWS)


def test_a_logged_anneal_is_carried_on_after_a_cut(tmp_path):
    rates = rates_under(COSINE, {2010: pace.Cut(0.5), 4010: pace.Anneal(2000)})
    [answer] = facts("forecast", write_log(tmp_path, rates, 5000, [anneal_at(4010)]))["forecasts"]
    assert answer["total"] == approx(6010, abs=2)


@pytest.mark.parametrize("step", [4990, 5010], ids=["one row since", "no row since"])
def test_a_logged_cut_counts_at_once(tmp_path, step):
    rates = rates_under(COSINE, {step: pace.Cut(0.5)})
    cut = {"paceline/cut": rates[step], "paceline/cut_step": step, "step": step}
    path = write_log(tmp_path, rates, 5000, [cut])
    for options in [], ["--used", COSINE]:
        [answer] = facts("forecast", path, *options)["forecasts"]
        assert answer["plan"] == f"the logged rates, and then 0.5 times {COSINE}"


@pytest.mark.parametrize("last_step", range(4200, 6001, 150))
def test_an_anneal_is_carried_on_from_any_point(tmp_path, last_step):
    path = write_log(tmp_path, rates_under(LINEAR, {4010: pace.Anneal(2000)}), last_step)
    assert facts("forecast", path)["forecasts"][0]["total"] == approx(6010, abs=3)


def test_compare_knows_an_annealed_run_to_have_finished_and_a_cut_one_its_peak(tmp_path):
    runs = {"annealed": (pace.Anneal(2000), 6000), "cut": (pace.Cut(0.5), TOTAL)}
    for name, (action, last_step) in runs.items():
        (tmp_path / name).mkdir()
        write_log(tmp_path / name, rates_under(LINEAR, {4010: action}), last_step)
    found = facts("compare", *(tmp_path / name for name in runs))["runs"]
    assert [(run["state"], run["peak"]) for run in found] == [("finished", 0.000522)] * 2


def test_used_gives_a_decay_that_has_not_begun_and_the_log_its_cut(tmp_path):
    plan = "wsd(0.0003, 10000, warmup=300, decay=2000)"
    rates = rates_under(plan, {3010: pace.Cut(0.5)})
    found = logs.forecast(logs.read(write_log(tmp_path, rates, 5000)), used=plan)
    assert found.loss == approx(true_forecast(rates, 5000).loss, abs=BETWEEN_ROWS)


def test_used_wins_over_a_logged_rate_that_never_moves(tmp_path):
    plan = "cosine(0.0003, 0, 10000)"
    path = write_log(tmp_path, np.full(TOTAL, 3e-4), 5000)
    with pytest.warns(UserWarning, match="leave the given schedule at 500"):
        found = logs.forecast(logs.read(path), used=plan)
    assert found == pace.forecast(*losses_until(5000), plan, total=TOTAL)


@pytest.mark.parametrize(
    ("actions", "more_rows"),
    [
        ({4990: pace.Cut(0.5)}, []),
        ({4010: pace.Rewarm(3000)}, []),
        ({4010: pace.Anneal(2000, "cosine")}, []),
        ({4900: pace.Anneal(2000, "cosine")}, [anneal_at(4900)]),
        ({}, [anneal_at(5010)]),
        ({}, [{"paceline/rewarm": 0, "paceline/rewarm_step": 5010, "step": 5010}]),
    ],
    ids=["one row", "rising", "curved", "hardly begun", "anneal to come", "rewarm to come"],
)
def test_a_change_that_does_not_show_how_it_goes_on_is_refused(tmp_path, actions, more_rows):
    path = write_log(tmp_path, rates_under(COSINE, actions), 5000, more_rows)
    for options in [], ["--used", COSINE]:
        assert "cannot be carried on" in cli("forecast", path, *options, status=2).stderr
    assert facts("report", path)["forecast"] is None


def test_a_decay_that_was_cut_early_is_named_only_if_its_length_is_known(tmp_path):
    steps = np.arange(20, 1230, 20)
    rates = [f"{rate:.2e}" for rate in rates_under(COSINE, {1030: pace.Cut(0.5)})[steps - 1]]
    path = write(tmp_path / "log.csv", "step,loss,lr", steps, 2.5 + 20 / np.sqrt(steps), rates)
    assert f"0.5 times {COSINE}" in said("forecast", path, "--total", TOTAL)
    assert "times" not in facts("forecast", path, "--cooldown", 100)["forecasts"][0]["plan"]


def test_a_longer_plan_is_not_advised_to_one_who_has_given_it(tmp_path):
    path = write_log(tmp_path, rates_under(COSINE, {}), 5000)
    assert "give it with --plan" in said("forecast", path, "--total", 20_000)
    longer = ["--plan", "cosine(lr, 0, total, warmup=300)"]
    assert "--plan" not in said("forecast", path, "--total", 20_000, *longer)
