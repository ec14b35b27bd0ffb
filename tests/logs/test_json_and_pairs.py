import json
import math

import pytest
from support import lists

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RECORDS = [{"step": 1, "loss": 2.5, "ok": True}, {"step": 2, "loss": 1e-05, "note": "x"}]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
STATE = {"log_history": [*RECORDS, {"step": 2, "train_runtime": 9, "loss": 1}], "max_steps": 7}


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        ("my run\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-16"),
        json.dumps(STATE),
        "// saved\n" + json.dumps(STATE, indent=2),
        '[{"epoch_num": 7, "global_step": 1, "loss": 2.5}, {"global_step": 2, "loss": 1e-05}]',
        "step:1 loss:2.5\nstep:2 loss:1e-05",
        '{\n  "seed": 1\n}\nSTEP=1, LOSS=2.5\nSTEP=2, LOSS=1E-05\n',
        "[12:00:01] INFO: step 1/9 | loss: 2.5.\n\x1b[1mINFO\x1b[0m: step 2/9 | loss: 1e-05\n",
        "{'loss': 2.5, 'step': 1}\n{'loss': '1e-05', 'step': 2}\n",
    ],
)
def test_json_and_text_logs(log, content):
    assert lists(log(content).series("loss")) == [[1, 2], [2.5, 1e-05]]


def test_nested_records_non_finite_values_and_two_word_keys(log):
    found = log('{"a": {"b": Infinity}, "lr": [0.1]}\n{"a": {"b": "-inf"}, "lr": null}\n')
    assert (found.names, found.series("a/b")[1].tolist()) == (["a/b", "lr"], [math.inf, -math.inf])
    assert log("step 5: train loss 1, train loss: 3, val loss: 4\n").names == [
        "train loss",
        "val loss",
    ]


@pytest.mark.parametrize(
    "content",
    [
        LINES + '{"step": 3, "lo',
        *(
            "s:1 loss:2.5\ns:2 loss:1e-05\n" + torn
            for torn in ["s:3 lo", "s:3 loss:1", "s:3 loss:1e-"]
        ),
    ],
)
def test_a_torn_last_line_is_dropped_with_a_warning(log, content):
    with pytest.warns(UserWarning, match="line 3 is torn"):
        assert lists(log(content).series("loss")) == [[1, 2], [2.5, 1e-05]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"step": 0, "lo\n' + LINES, "line 1 is not valid JSON"),
        (json.dumps(STATE, indent=2)[:-30], r"line \d+ is not valid JSON"),
        ('{"loss": [3, 2, 1],}', "line 1 is not valid JSON"),
        ("s:1 loss:0,5\n", "line 1: '0,5' is ambiguous"),
        ("s:1 loss:1 loss:2\n", "line 1 gives 'loss' two different values"),
        ('{"a":' * 33 + "1" + "}" * 33, "nested more than 32 deep"),
        pytest.param("[" * 500_000, "nested more than 32 deep", id="deep"),
    ],
)
def test_what_is_damaged_is_refused(log, content, message):
    with pytest.raises(ValueError, match=message):
        log(content)


def test_validation_records_that_count_epochs_are_no_rewind(log):
    records = []
    for epoch in 1, 2, 3:
        records += [{"step": 100 * epoch + i, "loss": 1, "time": 2} for i in (-50, 0)]
        records += [{"step": epoch, "val_acc": 0.5, "time": 3}]
    found = log("".join(json.dumps(record) + "\n" for record in records))
    assert found.series("loss")[0].tolist() == [50, 100, 150, 200, 250, 300]
    assert lists(found.series("time")) == [[50, 100, 150, 200, 250, 300], [2] * 6]
    assert lists(found.series("time (2)")) == [[1, 2, 3], [3] * 3]
    assert lists(found.series("val_acc")) == [[1, 2, 3], [0.5] * 3]
    assert (found.unit("loss"), found.unit("val_acc")) == ("steps", "epochs")


def test_a_resume_that_logs_other_keys_is_still_a_rewind(log):
    before = "".join(f'{{"step": {step}, "loss": 1}}\n' for step in range(10))
    with pytest.warns(UserWarning, match="rewind"):
        found = log(before + '{"step": 2, "loss": 2, "lr": 0.1}\n')
    assert lists(found.series("loss")) == [[0, 1, 2], [1, 1, 2]]


def test_records_of_a_validation_phase_are_kept_apart(log):
    line = '{{"mode": "{}", "step": {}, "loss": {}}}\n'.format
    found = log(line("train", 1, 3) + line("val", 1, 4) + line("train", 2, 2))
    assert lists(found.series("loss")) == [[1, 2], [3, 2]]
    assert lists(found.series("val/loss")) == [[1], [4]]


@pytest.mark.parametrize(
    ("document", "steps"),
    [
        ({"loss": [3, 2, 1], "val_loss": [4], "seed": 1}, [0, 1, 2]),
        ({"epoch": [1, 2, 3], "loss": [3, 2, 1]}, [1, 2, 3]),
        ({"loss": [[10, 3], [20, 2], [30, 1]]}, [10, 20, 30]),
        ({"step": {"0": 5, "1": 6, "2": 7}, "loss": {"0": 3, "1": 2, "2": 1}}, [5, 6, 7]),
        ({"history": [{"iter": 4 - loss, "loss": loss} for loss in (3, 2, 1)]}, [1, 2, 3]),
        (
            {
                "config": {"betas": [0.9, 0.99], "lr": 0.1},
                "summary": {"loss": 1},
                "history": {
                    "val": {"iter": [0], "loss": [9], "unused": []},
                    "train": {"iter": [50, 100, 150], "loss": [3, 2, 1]},
                },
            },
            [50, 100, 150],
        ),
        ([3, 2, 1], [0, 1, 2]),
        ({"loss": [3, None, 2, 1]}, [0, 2, 3]),
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_lists_of_values_are_series(log, document, steps, indent):
    found = log(json.dumps(document, indent=indent))
    assert lists(found.series(found.training_loss)) == [steps, [3, 2, 1]]


def test_text_in_one_json_series_costs_no_other(log):
    found = log('{"a": 1, "loss": 3}\n{"a": "oops", "loss": 2}\n')
    assert found.series("loss")[1].tolist() == [3, 2]
    with pytest.raises(ValueError, match="line 2 has 'oops' under 'a'"):
        found.series("a")
