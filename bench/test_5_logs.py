import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas
import pytest

from paceline.logs import read

GPT2 = Path(__file__).resolve().parents[2] / "shared" / "data" / "llmc-gpt2-124m.log"
FORMATS = {
    "CSV": ("step,loss,lr\n", "{},{},0.001\n"),
    "key:value": ("", "s:{} loss:{} lr:0.001\n"),
    "JSON lines": ("", '{{"step": {}, "loss": {}, "lr": 0.001}}\n'),
}


def peak_bytes(path):
    tracemalloc.start()
    read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("kind", FORMATS)
def test_reading_is_linear(race, note, tmp_path, kind):
    header, row = FORMATS[kind]
    losses = np.random.default_rng(0).random(10**6).tolist()
    names = {"read": read, "long": tmp_path / "long", "short": tmp_path / "short"}
    for name, size in ("long", 10**6), ("short", 10**5):
        names[name].write_text(header + "".join(map(row.format, range(size), losses)))
    assert read(names["short"]).series("loss")[1].tolist() == losses[: 10**5]
    sides = ("read(long)", 1, 10**6), ("read(short)", 2, 10**5)
    race(f"Reading 10^6 rows of {kind}, per row", "10^5 rows", *sides, names, rounds=2, at_most=1.5)
    long, short = peak_bytes(names["long"]) / 10**6, peak_bytes(names["short"]) / 10**5
    cells = f"{long:.0f} B", f"{short:.0f} B", long / short
    note(f"Peak memory for 10^6 rows of {kind}, per row", "10^5 rows", *cells, at_most=1.5)


# In a process of its own, by the resident size: tracemalloc sees neither Arrow's memory nor all of
# pandas'. A first, tiny table loads the libraries.
GROWTH = """
import re, sys
from {} as read
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
read(sys.argv[1])
before = peak()
read(sys.argv[2])
print(peak() - before)
"""


TABLES = {
    "CSV": FORMATS["CSV"],
    "CSV with CRLF and NA": ("epoch,loss,val_loss\r\n", "{},{},NA\r\n"),
    "CSV with a column of dates": ("date,step,loss\n", "2026-01-31 10:15:00,{},{}\n"),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_beside_pandas(race, note, tmp_path, kind):
    header, row = TABLES[kind]
    losses = np.random.default_rng(0).random(10**6).tolist()
    tiny, path = tmp_path / "tiny.csv", tmp_path / "log.csv"
    tiny.write_text(header + row.format(0, 1), newline="")
    path.write_text(header + "".join(map(row.format, range(10**6), losses)), newline="")
    assert read(path).series("loss")[1].tolist() == losses
    assert np.allclose(pandas.read_csv(path)["loss"], losses)
    names = {"read": read, "read_csv": pandas.read_csv, "path": path}
    sides = ("read(path)", 1, 1), ("read_csv(path)", 1, 1)
    race(f"Reading 10^6 rows of {kind}", "pandas.read_csv", *sides, names, rounds=9, at_most=4)
    if sys.platform == "linux":
        ours, theirs = (
            int(subprocess.check_output([sys.executable, "-c", GROWTH.format(each), tiny, path]))
            for each in ("paceline.logs import read", "pandas import read_csv")
        )
        cells = f"{ours / 1e6:.0f} MB", f"{theirs / 1e6:.0f} MB", ours / theirs
        note(f"Peak memory for 10^6 rows of {kind}", "pandas.read_csv", *cells, at_most=1)


@pytest.mark.skipif(not GPT2.exists(), reason="the real logs in ../shared/data are absent")
def test_replay_beside_starting_python(race):
    def run(*arguments):
        return subprocess.check_output([sys.executable, *arguments])

    names = {"run": run, "replay": ["-m", "paceline", "replay", GPT2]}
    assert json.loads(run(*names["replay"], "--json"))["suggested_window"] == 1000
    sides = ("run(*replay)", 1, 1), ("run('-c', 'import numpy')", 1, 1)
    race("paceline replay of the GPT-2 log", "starting Python with NumPy", *sides, names, rounds=5)
