import json

import pytest
from logs.commands import facts, said
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from paceline.logs import read, report

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROLLBACK = {"": 0.5, "_step": 23, "_loss": 9.75, "_back_to": 16}
DECISIONS = {
    30: {f"paceline/rollback{key}": value for key, value in ROLLBACK.items()},
    50: {"paceline/cut": 0.25, "paceline/cut_step": 50, "paceline/cut_eval_loss": 2.5},
    70: {"paceline/cut": 0.125, "paceline/cut_step": 64, "paceline/cut_rewards/lr": 4},
    80: {"paceline/anneal": 0.125, "paceline/anneal_step": 71},
}
KEYS = "step", "kind", "new_rate", "metric", "value", "back_to"
EXPECTED = [
    (23, "rollback", 0.5, "loss", 9.75, 16),
    (50, "cut", 0.25, "eval_loss", 2.5, None),
    (64, "cut", 0.125, "rewards/lr", 4, None),
    (71, "anneal", 0.125, None, None, None),
]


def rows(decisions=DECISIONS):
    return [
        {"loss": 3 - step / 100, "learning_rate": 0.5, **decisions.get(step, {}), "step": step}
        for step in range(10, 101, 10)
    ]


def trainer_state(folder, history):
    path = folder / "trainer_state.json"
    path.write_text(json.dumps({"log_history": history}, indent=2))
    return path


def event_file(folder, history):
    folder.mkdir(exist_ok=True)
    with (folder / "events.out.tfevents.1").open("wb") as file:
        for row in history:
            values = [{"tag": f"train/{k}", "simple_value": row[k]} for k in row if k != "step"]
            event = Event(wall_time=1, step=row["step"], summary={"value": values})
            RecordWriter(file).write(event.SerializeToString())
    return folder


@pytest.mark.parametrize("write", [trainer_state, event_file])
def test_the_report_lists_each_decision_at_its_own_step(tmp_path, write):
    path = write(tmp_path, rows())
    found = facts("report", path)
    assert found["events"] == [dict(zip(KEYS, each, strict=True)) for each in EXPECTED]
    assert (found["count"], found["best"], found["schedule"]) == (10, None, "constant(0.5)")
    text = said("report", path)
    assert "At step 23: rollback to update 16, as 'loss' was 9.75. The rate was then 0.5." in text
    assert "At step 71: anneal. The rate was then 0.125." in text


@pytest.mark.parametrize("write", [trainer_state, event_file])
def test_a_decision_is_never_a_loss_a_rate_or_a_validation_metric(tmp_path, write):
    log = read(write(tmp_path, [{"step": step, **keys} for step, keys in DECISIONS.items()]))
    assert (log.training_loss, log.rate, log.validation_metrics) == (None, None, [])
    for name in "loss", "eval_loss", "lr":
        with pytest.raises(KeyError):
            log.series(name)
    assert log.series("paceline/cut")[1].tolist() == [0.25, 0.125]


def test_a_printed_decision_does_not_make_its_line_one_of_validation(log):
    found = log("".join(f"{row}\n" for row in rows()))
    assert (len(found.series("loss")[0]), found.validation_metrics) == (10, [])


def test_a_rate_alone_is_a_decision_on_its_rows_step(tmp_path):
    history = [*rows({}), {"paceline/stop": 0.0, "step": 100}]
    events = report(read(trainer_state(tmp_path, history))).events
    assert events == [(100, "stop", 0, None, None, None)]


def test_a_decision_on_the_closing_summary_counts_and_its_mean_loss_does_not(tmp_path):
    summary = {"train_runtime": 9, "train_loss": 7, "paceline/stop": 0, "step": 104}
    log = read(trainer_state(tmp_path, [*rows({}), summary]))
    assert [each[:2] for each in report(log).events] == [(104, "stop")]
    assert "train_loss" not in log.names


def test_a_nan_that_set_a_decision_off_is_null(tmp_path):
    path = trainer_state(
        tmp_path, rows({40: {"paceline/stop": 0, "paceline/stop_loss": float("nan")}})
    )
    [event] = facts("report", path)["events"]
    assert (event["metric"], event["value"]) == ("loss", None)


def test_each_run_in_a_folder_has_its_own_decisions(tmp_path):
    event_file(tmp_path / "a", rows())
    event_file(tmp_path / "b", rows({}))
    log = read(tmp_path)
    assert report(log, metric="a/train/loss", rate="a/train/learning_rate").events == EXPECTED
    assert report(log, metric="b/train/loss", rate="b/train/learning_rate").events == []


def test_in_tensorboard_a_resume_replaces_the_decisions_that_it_goes_back_over(tmp_path):
    event_file(tmp_path, rows() + rows({})[5:])
    with pytest.warns(UserWarning, match="the steps rewind"):
        log = read(tmp_path)
    assert report(log).events == EXPECTED[:2]


def test_printed_decisions_are_listed_and_a_programs_own_words_are_not(log):
    lines = [f"step {step}: loss {3 - step / 100}" for step in range(1, 100)]
    lines[40:40] = ["INFO paceline: step 40: anneal", "step 40: stop words removed"]
    lines.append("\x1b[33mstep 99: cut (val_loss = 2.5), rate 0.1 -> 0.05\x1b[0m")
    anneal, cut = report(log("\n".join(lines) + "\n")).events
    assert (anneal[:2], cut) == ((40, "anneal"), (99, "cut", 0.05, "val_loss", 2.5, None))
