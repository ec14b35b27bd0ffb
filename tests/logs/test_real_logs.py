import csv
import json
import re

import numpy as np
import pytest
from support import lists, run_python

from paceline.logs import read

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("keras-plateau-unet-polyp.csv", "epoch"),
        ("lightning-cement-metrics.csv", "step"),
        ("llm-100m-wsd.csv", "step"),
        ("timm-resnet50-summary.csv", "epoch"),
        ("ultralytics-yolov8-results.csv", "epoch"),
        ("spikes/algoperf-wmt-spikes.csv", "global_step"),
        ("spikes/algoperf-deepspeech-collapses.csv", "global_step"),
        ("spikes/pythia-14m-seed8-drift.tsv", "step"),
        ("spikes/pythia-160m-seed4-spike.tsv", "step"),
        ("spikes/pythia-410m-seed5-calm.tsv", "step"),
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
    elif name.endswith(".tsv"):
        rows = list(csv.DictReader(text.splitlines(), delimiter="\t"))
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


def test_the_real_lists_nested_in_a_document(data):
    path = data / "spikes" / "llama-124m-diverges.json"
    history, found = json.loads(path.read_text())["history"], read(path)
    for part, name in ("train", "train_loss"), ("train", "train_lr"), ("val", "val_loss"):
        assert lists(found.series(name)) == [history[part]["iter"], history[part][name]]


@pytest.mark.parametrize(
    ("name", "loss", "validation", "rate", "unit"),
    [
        ("llmc-gpt2-124m.log", "trl", "tel", "lr", "steps"),
        ("keras-plateau-unet-polyp.csv", "loss", "val_loss", "lr", "epochs"),
        ("timm-resnet50-summary.csv", "train_loss", "eval_loss", None, "epochs"),
        ("spikes/algoperf-wmt-spikes.csv", "loss", "validation/loss", None, "steps"),
        (
            "spikes/llama-124m-diverges.json",
            *("history/train/train_loss", "history/val/val_loss", "history/train/train_lr"),
            "steps",
        ),
    ],
)
def test_the_real_logs_know_their_series(data, name, loss, validation, rate, unit):
    found = read(data / name)
    assert (found.training_loss, found.validation_metrics[0]) == (loss, validation)
    assert (found.rate, found.unit(loss)) == (rate, unit)
