"""Encodings, containers, files that are no logs, and what works without the `logs` extra."""

import gzip

import numpy as np
import pandas
import pytest
from support import lists, run_python

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXT = "step 10: loss 2.5, précision 0.5 €\nstep 20: loss 2.25, précision 0.75 €\n"
LOSS = [[10, 20], [2.5, 2.25]]


@pytest.mark.parametrize("packed", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_keeps_its_names_however_it_was_saved(log, encoding, packed):
    found = log(packed(TEXT.encode(encoding)))
    assert (found.names, lists(found.series("loss"))) == (["loss", "précision"], LOSS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_that_was_cut_inside_a_character_gives_its_numbers(log, encoding):
    assert lists(log(f"{TEXT}━━".encode(encoding)[:-1]).series("loss")) == LOSS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("utf-16-le"), "UTF-16 that does not open with its mark"),
        (TEXT.encode("utf-16-be"), "UTF-16 that does not open with its mark"),
        (TEXT.encode() + TEXT.encode("utf-16"), "UTF-16 that does not open with its mark"),
        (TEXT.encode("utf-16") + b"step 30: loss 2.0\n", "UTF-8 was appended to UTF-16"),
        (TEXT.encode("utf-16") + b"step 30: loss 2.05\n", "UTF-8 was appended to UTF-16"),
        (gzip.compress(TEXT.encode())[:-9], "gzip file is damaged"),
        (b"PAR1\x15 and no more", "Parquet file is damaged"),
    ],
    ids=range(7),
)
def test_what_cannot_be_read_whole_is_refused_with_its_cause(log, content, message):
    with pytest.raises(ValueError, match=message):
        log(content)


def test_gzip_is_unpacked_only_up_to_the_limit(log, monkeypatch):
    monkeypatch.setattr("paceline.logs._readers.formats.MAX_BYTES", 10_000)
    with pytest.raises(ValueError, match="at most 10,000 bytes"):
        log(gzip.compress(TEXT.encode() * 100_000))


@pytest.mark.parametrize("kind", [np.float16, np.float32, np.float64])
def test_weights_are_refused_as_not_text(log, kind):
    weights = np.random.default_rng(0).normal(0, 0.02, 50_000_000 // 8).astype(kind)
    with pytest.raises(ValueError, match="not text"):
        log(b'{"layer.0": {"shape": [1, 2]}}' * 500 + weights.tobytes())


def test_parquet_reads_as_the_same_table_would(log):
    frame = pandas.DataFrame(
        {
            "step": [10, 10, 20, 20],
            "split": pandas.Categorical(["train", "val"] * 2),
            "loss": np.float32([2.5, 3, 2.25, 4]),
            "lr": [0.1, None, 0.2, None],
            "note": list("abcd"),
        },
        index=[7, 3, 9, 1],
    )
    found, table = log(frame.to_parquet()), log(frame.to_csv(index=False))
    assert (found.names, lists(found.series("loss"))) == (["loss", "lr", "val/loss"], LOSS)
    for name in table.names:
        assert lists(found.series(name)) == lists(table.series(name))


@pytest.mark.parametrize("index", [False, True])
def test_the_header_of_a_pandas_series_is_not_its_first_value(log, index):
    with pytest.warns(UserWarning, match="header that pandas gives a Series"):
        found = log(pandas.Series([3.5, 2.5, 2.0]).to_csv(index=index))
    assert lists(found.series(found.training_loss)) == [[0, 1, 2], [3.5, 2.5, 2]]


WITHOUT_THE_EXTRA = """
import os, sys
sys.modules.update(pyarrow=None, scipy=None, regex=None)
from paceline import ControlFile, logs
os.chdir(sys.argv[1])
with logs.CsvLog("log.csv", ["epoch", "note", "lr"], title="epoch 1, again") as log:
    log.write(epoch=1, note='a, "b"', lr=0.1)
print(logs.last_logged("log.csv"), ControlFile("control.txt").values())
for path in "log.csv", "train.log":
    try:
        logs.report(logs.read(path))
    except ImportError as error:
        print(str(error).split()[-1])
"""


def test_resuming_needs_no_extra_and_the_rest_names_it(tmp_path):
    (tmp_path / "control.txt").write_text("stop: no\n")
    lines = [f"step {step}: loss {9 - step}, lr 0.{9 - step}\n" for step in range(8)]
    (tmp_path / "train.log").write_text("".join(lines))  # Its rates need SciPy to be fitted.
    lines = run_python("-c", WITHOUT_THE_EXTRA, tmp_path).splitlines()
    assert lines == ["(1, 0.1) {'stop': 0.0}", "paceline[logs]", "paceline[logs]"]
