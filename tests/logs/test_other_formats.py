import csv
import json
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import lists, run_python
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from paceline.logs import read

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
        ("s:1 loss:0,5\n", "line 1: '0,5' is ambiguous"),
        ("s:1 loss:1 loss:2\n", "line 1 gives 'loss' two different values"),
        ('{"a":' * 33 + "1" + "}" * 33, "nested more than 32 deep"),
        pytest.param("[" * 500_000, "nested more than 32 deep", id="deep"),
    ],
)
def test_what_is_damaged_is_refused(log, content, message):
    with pytest.raises(ValueError, match=message):
        log(content)


def write_events(path, steps, loss=None):
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        for step in steps:
            value = {"tag": "loss", "simple_value": step if loss is None else loss}
            event = Event(wall_time=1, step=step, summary={"value": [value]})
            RecordWriter(file).write(event.SerializeToString())
    return path


def test_a_folder_of_runs_with_a_resume_and_a_torn_record(tmp_path):
    write_events(tmp_path / "train" / "events.out.tfevents.1", [0, 1, 2])
    last = write_events(tmp_path / "train" / "events.out.tfevents.2", [1, 2, 3], loss=9)
    last.write_bytes(last.read_bytes()[:-3])
    write_events(tmp_path / "val" / "events.out.tfevents.1", [2])
    with pytest.warns(UserWarning, match="torn"), pytest.warns(UserWarning, match="rewind"):
        found = read(tmp_path)
    assert found.names == ["train/loss", "val/loss"]
    assert lists(found.series("train/loss")) == [[0, 1, 2], [0, 9, 9]]


@given(st.integers(13, 100), st.integers(1, 255))
def test_any_changed_byte_in_an_event_file_is_noticed(tmp_path, place, change):
    path = write_events(tmp_path / "renamed", [1, 2, 3])
    content = bytearray(path.read_bytes())
    content[place] ^= change
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged at byte"):
        read(path)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("keras-plateau-unet-polyp.csv", "epoch"),
        ("lightning-cement-metrics.csv", "step"),
        ("llm-100m-wsd.csv", "step"),
        ("timm-resnet50-summary.csv", "epoch"),
        ("ultralytics-yolov8-results.csv", "epoch"),
        ("mae-pretrain-log.jsonl", "epoch"),
        ("hf-linear-trainer-state.json", "step"),
        ("hf-deepspeed-log-warmup-trainer-state.json", "step"),
        ("llmc-gpt2-124m.log", "s"),
    ],
)
def test_every_series_of_the_real_logs(data, name, step):
    text = (data / name).read_text()
    if name.endswith(".csv"):
        rows = list(csv.DictReader(text.splitlines(), skipinitialspace=True))
    elif name.endswith(".jsonl"):
        rows = [json.loads(line) for line in text.splitlines()]
    elif name.endswith(".json"):
        rows = [row for row in json.loads(text)["log_history"] if "train_loss" not in row]
    else:
        rows = [dict(re.findall(r"(\w+):(\S+)", line)) for line in text.splitlines()]
    found = read(data / name)
    assert set(found.names) == {key for row in rows for key in row} - {step}
    for key in found.names:
        pairs = [(float(row[step]), float(row[key])) for row in rows if row.get(key, "") != ""]
        np.testing.assert_array_equal(np.transpose(found.series(key)), pairs)


def test_the_real_bare_column(data):
    path = data / "dqn-car-loss-headerless.csv"
    assert lists(read(path).series("value")) == [list(range(24_000)), np.loadtxt(path).tolist()]


def test_the_real_event_file_is_read_without_tensorflow(data):
    path = data / "events.out.tfevents.tf2-yolo"
    steps, rates = read(path).series("lr")
    assert (steps.tolist(), rates) == (list(range(2, 77)), pytest.approx(1e-4 * steps / 654))
    code = "import sys, paceline.logs as p; p.read(sys.argv[1]); print('tensorflow' in sys.modules)"
    assert run_python("-c", code, path) == "False\n"
