import json

import numpy as np
import pytest
from logs.commands import cli, facts, noise, said, write
from pytest import approx
from support import ROOT

import paceline as pace
from paceline import logs
from paceline.logs._analysis.lengths import length_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STEPS = np.arange(100, 10_001, 100)
LOSSES = 2.5 + 20 / np.sqrt(STEPS) + noise(100, 0.001)
CONSTANT, COSINE = pace.constant(3e-4), pace.cosine(3e-4, 0, 20_000, warmup=500)
GPT2 = ROOT.parent / "shared" / "data" / "llmc-gpt2-124m.log"


@pytest.fixture
def run(tmp_path):
    def written(schedule=CONSTANT, **columns):
        columns = {"loss": LOSSES, **columns} | ({"lr": schedule(STEPS)} if schedule else {})
        return write(tmp_path / "log.csv", ",".join(["step", *columns]), STEPS, *columns.values())

    return written


def numbers(answer):
    return answer["loss"], answer["low"], answer["high"]


def test_a_logged_decay_is_carried_on_to_its_end(run):
    expected = pace.forecast(STEPS, LOSSES, COSINE, total=20_000)
    assert logs.forecast(logs.read(run(COSINE))) == expected
    plan = {"plan": "cosine(0.0003, 0, 20000, warmup=500)", "total": 20_000}
    answers = [plan | expected._asdict()]
    assert facts("forecast", run(COSINE)) == {"metric": "loss", "forecasts": answers}


def test_the_first_rows_of_a_decay_are_not_taken_for_cuts(run):
    schedule = pace.wsd(3e-4, 12_000, warmup=300, decay=2500) * (1 + 1e-4 * (pace.step // 5000))
    [answer] = facts("forecast", run(schedule))["forecasts"]
    assert answer["total"] == approx(12_000, rel=0.01)


def test_each_plan_and_cooldown_gets_its_answer(run):
    plan = "linear(lr, 0, total)"
    found = facts("forecast", run(), "--total", 15_000, "--plan", plan, "--cooldown", 1000)
    cooled = pace.wsd(3e-4, 11_000, warmup=0, decay=1000)
    asked = [("constant(0.0003)", CONSTANT, 15_000), (plan, plan, 15_000)]
    for answer, (text, schedule, total) in zip(
        found["forecasts"], [*asked, ("Anneal(1000)", cooled, 11_000)], strict=True
    ):
        expected = pace.forecast(STEPS, LOSSES, CONSTANT, schedule, total=total)
        assert (answer["plan"], answer["total"]) == (text, total)
        assert numbers(answer) == approx(expected[:3], abs=1e-4)


def test_a_plan_ends_where_its_own_decay_does(run):
    found = logs.forecast(logs.read(run(COSINE)), "linear(lr, 0, 30000)")
    assert found == pace.forecast(STEPS, LOSSES, COSINE, "linear(lr, 0, total)", total=30_000)


def test_a_constant_rate_gets_two_cooldowns_and_a_dip_that_a_control_file_takes(run, tmp_path):
    found = facts("forecast", run())["forecasts"]
    assert [(each["plan"], each["total"], each["is_guess"]) for each in found] == [
        ("constant(0.0003)", 12_000, False),
        ("Anneal(1000)", 11_000, True),
        ("Anneal(2000)", 12_000, True),
    ]
    text = cli("forecast", run()).stdout
    assert "ask again after 500 steps" in " ".join(text.split())
    assert len(text.splitlines()) <= 24
    (tmp_path / "control").write_text(text.splitlines(keepends=True)[-1])
    plan = pace.Controller(1)
    pace.ControlFile(tmp_path / "control").apply(plan)
    assert plan.rate == 0.3


def test_a_plan_is_called_lowest_only_if_the_intervals_show_it(run):
    assert "Plan 1 ends lowest" in said("forecast", run(), "--total", 40_000, "--cooldown", 2)
    assert "intervals overlap" in said("forecast", run(COSINE), "--plan", "cosine(lr, 0, 20500)")
    assert "The lowest is a guess" in said("forecast", run(), "--cooldown", 2000)


def test_the_validation_loss_is_preferred_if_there_is_enough_of_it(run):
    assert facts("forecast", run(val_loss=LOSSES + 1))["metric"] == "val_loss"
    assert facts("forecast", run(val_loss=LOSSES + 1), "--metric", "loss")["metric"] == "loss"
    rare = [loss if step % 2000 == 0 else "" for step, loss in zip(STEPS, LOSSES, strict=True)]
    assert facts("forecast", run(val_loss=rare))["metric"] == "loss"


def test_a_cooldown_starts_at_the_logs_last_step_and_not_at_the_last_evaluation(run):
    path = run(val_loss=[*LOSSES[:-3], "", "", ""])
    found = facts("forecast", path, "--metric", "val_loss", "--cooldown", 500)
    assert found["forecasts"][-1]["total"] == 10_500


def test_a_schedule_in_steps_is_not_applied_to_evaluations_that_count_epochs(tmp_path):
    rows = [f"{t},,{loss},\n,{t // 100},,{loss}\n" for t, loss in zip(STEPS, LOSSES, strict=True)]
    (path := tmp_path / "log.csv").write_text("step,epoch,loss,val_loss\n" + "".join(rows))
    assert facts("forecast", path, "--used", "cosine(1, 0, 20000)")["metric"] == "loss"


def test_used_stands_in_for_a_rate_that_was_not_logged(run):
    text = "cosine(3e-4, 0, 20000, warmup=500)"
    expected = pace.forecast(STEPS, LOSSES, COSINE, total=20_000)
    assert logs.forecast(logs.read(run(None)), used=text) == expected
    assert numbers(facts("forecast", run(None), "--used", text)["forecasts"][0]) == expected[:3]


def test_rates_that_follow_no_recipe_serve_for_a_cooldown_alone(run):
    path = run(lambda steps: 3e-4 * (1 + noise(len(steps), 0.05)))
    result = cli("forecast", path, "--cooldown", 500, "--json")
    assert [each["plan"] for each in json.loads(result.stdout)["forecasts"]] == ["Anneal(500)"]
    assert "cannot be carried on" in result.stderr


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"schedule": None}, [], "--used"),
        ({"schedule": pace.inverse_sqrt(1, 500)}, [], "--total"),
        ({}, ["--plan", "cosine(1, 0, 20000)"], "another peak"),
        ({}, ["--cooldown", 0], "--cooldown must be positive"),
        ({"acc": 1 / LOSSES}, ["--metric", "acc"], "higher is better"),
        ({"val_loss": LOSSES + STEPS / 10**4}, [], "overfitting"),
        ({"val_loss": LOSSES, "loss": np.where(STEPS < 9500, LOSSES, np.nan)}, [], "diverged"),
    ],
)
def test_a_refusal_is_one_line_with_its_cause(run, columns, options, message):
    error = cli("forecast", run(**columns), *options, status=2).stderr
    assert message in error and error.count("\n") == 1


def test_the_picture_names_each_future(run, tmp_path):
    cli("forecast", run(), "-o", tmp_path / "forecast.svg")
    drawn = (tmp_path / "forecast.svg").read_text()
    assert "Anneal(2000) from 10,000 (a guess)" in drawn and "constant(0.0003)" in drawn


def test_the_report_gives_a_forecast_only_for_an_unfinished_run_of_known_length(run):
    expected = pace.forecast(STEPS, LOSSES, COSINE, total=20_000)
    outlook = {"metric": "loss", "total": 20_000, **expected._asdict()}
    assert facts("report", run(COSINE))["forecast"] == outlook
    assert f"Forecast 'loss' ends at {expected.loss:.2f}" in said("report", run(COSINE))
    for schedule in CONSTANT, pace.cosine(3e-4, 0, 10_000), None:
        assert facts("report", run(schedule))["forecast"] is None


def test_a_trainers_state_gives_the_runs_length(tmp_path):
    pairs = zip(STEPS.tolist(), LOSSES, strict=True)
    history = [{"loss": loss, "learning_rate": 3e-4, "step": step} for step, loss in pairs]
    path = tmp_path / "trainer_state.json"
    path.write_text(json.dumps({"log_history": history, "max_steps": 25_000}))
    assert logs.report(logs.read(path)).forecast.total == 25_000
    assert logs.forecast(logs.read(path)) == pace.forecast(STEPS, LOSSES, 3e-4, total=25_000)


def test_python_asks_about_a_cooldown_and_chooses_the_rate_as_the_command_does(run):
    path = run(None, lr_body=CONSTANT(STEPS), lr_head=COSINE(STEPS))
    assert "paceline forecast --column lr_body" in cli("forecast", path, status=2).stderr
    answer = facts("forecast", path, "--column", "lr_body", "--cooldown", 500)["forecasts"][-1]
    assert logs.forecast(logs.read(path), cooldown=500, rate="lr_body")[:3] == numbers(answer)
    with pytest.raises(ValueError, match="give it alone"):
        logs.forecast(logs.read(path), cooldown=500, total=20_000)


def test_an_end_that_is_too_far_off_does_not_cost_the_other_answers(run):
    result = cli("forecast", run(pace.linear(3e-4, 0, 200_000)), "--cooldown", 500, "--json")
    assert [each["plan"] for each in json.loads(result.stdout)["forecasts"]] == ["Anneal(500)"]
    assert "own schedule is left out" in result.stderr


def test_it_says_when_the_run_or_its_decay_is_already_over(run):
    assert "already reaches step 10,000" in said("forecast", run(pace.cosine(3e-4, 0, 10_000)))
    assert "0 well before step 40,000" in said("forecast", run(COSINE), "--total", 40_000)
    assert len(cli("forecast", run(COSINE)).stdout.split("\n\n")) == 2


@pytest.mark.parametrize(
    ("counter", "total"),
    [
        (lambda i: f"step {i}/150", 150),
        (lambda i: f"Epoch {i}/150", 150),
        (lambda i: f"epoch {(i + 24) // 25}/6, step {i}/150", 150),
        (lambda i: f"epoch {(i + 24) // 25}/6, step {(i - 1) % 25 + 1}/25", 150),
        (lambda i: f"Epoch [{(i + 24) // 25}/6][{(i - 1) % 25 + 1}/25]", 150),
        (lambda i: f"epoch {(i + 24) // 25}, step {(i - 1) % 25 + 1}/25", None),
        (lambda i: f"epoch 1/6, step {i}/150", None),
        (lambda i: f"step {i}/{150 if i < 50 else 300}", None),
    ],
)
def test_a_printed_total_gives_the_runs_length(log, counter, total):
    lines = (f"{counter(i)} loss {loss:.4f} lr 0.001\n" for i, loss in enumerate(LOSSES, 1))
    outlook = logs.report(log("".join(lines))).forecast
    assert (outlook and outlook.total) == total


@pytest.mark.parametrize(
    ("text", "length"),
    [
        ("cosine(1, 0.1, 12345, warmup=100)", 12_345),
        ("wsd(1, 900, warmup=10, decay=20)", 900),
        ("warmup(linear(1, 0, 900), 100)", 1000),
        ("warmup(1, 100)", None),
        ("multistep(1, [500], 0.95)", None),
        ("exponential(1, 0.999)", None),
        ("inverse_sqrt(1, 100)", None),
        ("cyclic(0.1, 1, 64)", None),
    ],
)
def test_only_a_decay_that_comes_to_rest_has_a_length(text, length):
    assert length_of(pace.parse(text)) == length


@pytest.mark.skipif(not GPT2.exists(), reason="../shared/data is absent")
def test_half_of_a_real_log_foretells_its_end(log):
    found = logs.forecast(log(GPT2.read_text().partition("s:9781 ")[0]))
    assert found.loss == approx(3.2722, abs=0.02) and found.low < 3.2722 < found.high


def noisy_log(tmp_path, last_step, seed=0):
    """A batch's loss with noise of 30%, rare evaluations, and a warm-up that is a step ahead."""
    steps = np.arange(10, last_step + 1, 10)
    level = 0.4 + 0.24 * np.sqrt(350 / (steps + 100))
    rates = np.where(
        steps < 100, 3e-4 * (steps + 1) / 100, pace.cosine(3e-4, 3e-5, 3000, warmup=100)(steps)
    )
    losses = level * np.exp(noise(len(steps), 0.3, seed) - 0.045)
    lines = []
    for step, loss, rate, evaluation in zip(steps, losses, rates, level, strict=True):
        lines.append(f"step {step} | loss {loss:.4f} | lr {rate:.2e}\n")
        if step % 250 == 0:
            lines.append(f"step {step} | val loss {evaluation:.4f}\n")
    (path := tmp_path / "train.log").write_text("".join(lines))
    return path


@pytest.mark.parametrize("last_step", [1400, 2000, 2600])
def test_a_noisy_live_log_is_forecast_under_its_own_schedule(tmp_path, last_step):
    [answer] = facts("forecast", noisy_log(tmp_path, last_step), "--total", 3000)["forecasts"]
    schedule = pace.cosine(3e-4, 3e-5, 3000, warmup=100)
    assert pace.parse(answer["plan"])(STEPS) == approx(schedule(STEPS), abs=1e-6)
    assert answer["low"] < 0.4 + 0.24 * np.sqrt(350 / 3100) < answer["high"]
    outlook = facts("report", noisy_log(tmp_path, last_step), "--total", 3000)["forecast"]
    assert numbers(outlook) == numbers(answer)


def test_a_warm_up_that_multiplies_the_decay_is_carried_on(tmp_path):
    """As in Ultralytics, where the biases' rate also warms up from above."""
    epochs = np.arange(1, 41)
    decay = 0.01 * (1 - 0.99 * (epochs - 1) / 100)
    rates = np.minimum((17 * epochs - 1) / 100, 1) * decay
    biases = np.where(epochs < 6, 0.1 - epochs / 70, decay)
    columns = [[f"{rate:.6g}" for rate in group] for group in (biases, rates, rates)]
    header = "epoch,train/loss,lr/pg0,lr/pg1,lr/pg2"
    path = write(tmp_path / "results.csv", header, epochs, 1 + 2 / np.sqrt(epochs), *columns)
    [answer] = facts("forecast", path, "--total", 100)["forecasts"]
    assert pace.parse(answer["plan"])(90) == approx(0.01 * (1 - 0.99 * 89 / 100), rel=0.1)
    assert answer["low"] < 1.2 < answer["high"]


def refusal(tmp_path, steps, losses, rates, *options):
    path = write(tmp_path / "log.csv", "step,loss,lr", steps, losses, rates)
    return cli("forecast", path, *options, status=2).stderr


def test_an_interval_that_is_too_wide_to_act_on_is_refused(tmp_path):
    steps = np.arange(10, 301, 10)
    losses = 0.3 + 3 / (1 + (steps / 250) ** 6) + noise(30, 0.01)
    message = refusal(tmp_path, steps, losses, pace.cosine(1e-3, 0, 500)(steps), "--total", 500)
    assert "too uncertain to act on" in message and "tokens" not in message


def test_a_loss_that_falls_steeply_is_not_blamed_on_tokens(tmp_path):
    steps = np.arange(100, 14_001, 100)
    losses = 19 * (0.03 / 19) ** (steps / 14_000)
    message = refusal(tmp_path, steps, losses, [1e-3] * 140, "--total", 40_000)
    assert "did not foretell its latest losses" in message and "tokens" not in message


@pytest.mark.parametrize(
    ("losses", "rates", "cause"),
    [
        (2 + noise(100, 0.002), CONSTANT(STEPS), "the loss does not fall"),
        (np.exp(noise(100, 0.3)), CONSTANT(STEPS), "too noisy to show whether it falls"),
        (LOSSES, STEPS * 1e-8, "still warming up"),
        (np.where(STEPS < 9000, LOSSES, np.nan), STEPS * 1e-8, "has diverged"),
    ],
)
def test_a_refusal_names_its_true_cause(tmp_path, losses, rates, cause):
    assert cause in refusal(tmp_path, STEPS, losses, rates, "--total", 20_000)


def test_a_log_that_counts_tokens_is_forecast_with_their_number_in_an_update(tmp_path):
    size = 2**16
    path = write(tmp_path / "log.csv", "step,loss,lr", STEPS * size, LOSSES, COSINE(STEPS))
    assert "--by" in cli("forecast", path, status=2).stderr
    expected = pace.forecast(STEPS, LOSSES, COSINE, total=20_000)[:3]
    [answer] = facts("forecast", path, "--by", size)["forecasts"]
    assert numbers(answer) == approx(expected, rel=1e-3)
    assert logs.forecast(logs.read(path), by=size)[:3] == numbers(answer)


def test_a_controller_that_counts_samples_is_refused_as_the_used_schedule_with_no_by(tmp_path):
    log = logs.read(write(tmp_path / "log.csv", "step,loss", STEPS * 32, LOSSES))
    used = pace.Controller(3e-4)
    used.advance(by=32)
    with pytest.raises(ValueError, match="give by=32"):
        logs.forecast(log, used=used, total=32 * 20_000)


def test_a_log_with_tokens_and_no_steps_is_forecast_on_its_tokens(tmp_path):
    path = write(tmp_path / "log.csv", "tokens,loss,lr", STEPS * 64, LOSSES, COSINE(STEPS))
    assert "counts 'tokens'. Give the number" in cli("forecast", path, status=2).stderr
    [answer] = facts("forecast", path, "--by", 64, "--total", 20_000 * 64)["forecasts"]
    expected = pace.forecast(STEPS, LOSSES, COSINE, total=20_000)[:3]
    assert numbers(answer) == approx(expected, rel=1e-3)
