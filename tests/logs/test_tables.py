import contextlib
import gzip
import math
import re
import warnings

import numpy as np
import pytest
from hypothesis import given, strategies as st
from support import lists, run_python

from paceline.logs import read

pytestmark = pytest.mark.filterwarnings("error")

HEADER = "step,loss,lr\n"
ROWS = ["0,2.5,0.001\n", "10,1.234,0.0005\n", "20,-0.75,5e-05\n", "30,0.5,5e-05\n"]
CLEAN = HEADER + "".join(ROWS)
LOSS = [[0, 10, 20, 30], [2.5, 1.234, -0.75, 0.5]]


TITLE = "run 7, seed=1\n"
VARIANTS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "cp1252": ("café\n" + CLEAN).encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": "# " + CLEAN.replace(",", "   "),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": '"'
    + CLEAN.strip().replace(",", '","').replace("\n", '"\n"').replace(".", ",")
    + '"\n',
    "decimal commas in one column": re.sub(r"(0;-?\d)\.", r"\1,", CLEAN.replace(",", ";")),
    "decimal points in one column": CLEAN.replace(",", ";").replace("0.00", "0,00"),
    "decimal commas until a resume": CLEAN.replace(",", ";")
    .replace(".", ",", 2)
    .replace("1.234", "1.2340"),
    "padding": CLEAN.replace(",", "  ,   ").replace("\n", " \n"),
    "upper case": CLEAN.upper(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "title": TITLE + CLEAN,
    "wide title": "my,fine,run\nseed,42,\n" + CLEAN,
    "comments": HEADER + "# note, 5, 6\n" + "".join(ROWS),
    "repeated header": HEADER + ROWS[0] + ROWS[1] + HEADER.upper() + ROWS[2] + ROWS[3],
    "repeated title": TITLE + HEADER + ROWS[0] + "resumed at 12:30\n" + HEADER + "".join(ROWS[1:]),
    "header that changes": HEADER + "".join(ROWS[:3]) + "lr,step,loss,new\n5e-05,30,0.5,1\n",
    "newest first": HEADER + "".join(ROWS[::-1]),
    "text column": "note," + HEADER + "".join('"lr=1, a\nb",' + row for row in ROWS),
    "zero bytes": CLEAN + "\0" * 50,
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_reads_as_the_clean_one_however_it_was_saved(log, variant):
    found = log(VARIANTS[variant])
    assert lists(found.series("loss")) == LOSS
    assert found.series("LR")[1].tolist() == [0.001, 0.0005, 5e-05, 5e-05]
    assert found.series("loss")[0].dtype == np.int64


@pytest.mark.parametrize(
    ("content", "name", "expected"),
    [
        ("3\n2.5\n", "value", [[0, 1], [3, 2.5]]),
        ("a,b,c\nnote,loss,x\nhi,3,1\n", "loss", [[0], [3]]),
        ("loss\n3\n2,5\n1,25\n", "loss", [[0, 1, 2], [3, 2.5, 1.25]]),
        ("Wall time,Step,Value\n1.7e9,5,0.5\n1.8e9,9,0.25\n", "value", [[5, 9], [0.5, 0.25]]),
        ('"Step","a - loss","a - loss__MIN"\n"1","2.5","2"\n', "a - loss", [[1], [2.5]]),
        (",epoch,loss\n0,0.5,3\n1,1.0,2\n", "loss", [[0.5, 1], [3, 2]]),
        ("epoch,loss\n0,3\n0,2\n1,1\n1,0\n", "loss", [[0, 0, 1, 1], [3, 2, 1, 0]]),
        ("epoch,step,loss\n0,0,3\n0,1,2\n1,0,1\n1,1,0\n", "loss", [[0, 1, 2, 3], [3, 2, 1, 0]]),
        ("step,loss\n0,NA\n1,tensor(0.5)\n2,-inf\n", "loss", [[1, 2], [0.5, -math.inf]]),
        ('step,loss\n"1,000",0.5\n"2,000",0.25\n', "loss", [[1000, 2000], [0.5, 0.25]]),
        ("step;loss;lr\n0;1.234,5;0.5\n1;2 000,25;0.25\n", "loss", [[0, 1], [1234.5, 2000.25]]),
        ('a,b,loss\n0.5,0.1,"2,5"\n0.5,0.1,"1,234"\n', "loss", [[0, 1], [2.5, 1.234]]),
    ],
)
def test_other_layouts(log, content, name, expected):
    assert lists(log(content).series(name)) == expected


def test_a_column_keeps_its_decimal_mark_through_a_long_file(log):
    found = log("loss;lr\n2,5;0.1\n" + "1,234;0.1\n" * 60_000)
    assert found.series("loss")[1].tolist() == [2.5] + [1.234] * 60_000


def test_text_in_one_column_costs_no_other(log):
    found = log(CLEAN.replace("0.0005", "oops"))
    assert lists(found.series("loss")) == LOSS
    with pytest.raises(ValueError, match="line 3 has 'oops' under 'lr'"):
        found.series("lr")


def test_each_rewind_is_judged_by_itself(log):
    places = [(epoch, step) for epoch in range(5) for step in range(100)]
    rows = [f"{epoch},{step},{100 * epoch + step}\n" for epoch, step in places]
    for resumed_at in 230, 170:  # In the epoch that was cut short, and in the one before it.
        with pytest.warns(UserWarning, match="rewind"):
            found = log("epoch,step,loss\n" + "".join(rows[:260] + rows[resumed_at:]))
        assert lists(found.series("loss")) == [list(range(500))] * 2


def use_blocks_of(monkeypatch, size):
    monkeypatch.setattr("paceline.logs._readers.table.BLOCK", size)


@given(
    st.lists(st.sampled_from("rrrrhnqcbt"), min_size=3, max_size=40),
    st.integers(1, 60),
    st.booleans(),
)
def test_a_table_reads_alike_wherever_its_blocks_end(log, monkeypatch, kinds, size, is_noted):
    use_blocks_of(monkeypatch, size)
    header, text, steps = ["step", "loss", "note"], "step,loss,note\n0,0.5,\n1,1.5,\n", [0, 1]
    for step, kind in enumerate(kinds, 2):
        if kind == "n":
            header = header[::-1] if len(header) > 3 else [*header, "new"]
        if kind in "hncb":
            text += {"c": "# a, 1\n", "b": "\n"}.get(kind, ",".join(header) + "\n")
        else:
            cells = {
                "step": step,
                "loss": step + 0.5,
                "note": '"a,\nb"' if kind == "q" else "x" * is_noted,
            }
            text += (
                ",".join(str(cells.get(name, 1)) for name in header) + "," * (kind == "t") + "\n"
            )
            steps.append(step)
    assert lists(log(text).series("loss")) == [steps, [step + 0.5 for step in steps]]


def test_a_long_column_of_text_hides_no_comment_or_header(log, monkeypatch):
    use_blocks_of(monkeypatch, 2000)
    rows = [f"day {i},{i},{i}.5\n" for i in range(3000)]
    rows[2000:2000] = ["# note,5,6\n"]
    rows[2500:2500] = ["date,step,loss\n"]
    found = log("date,step,loss\n" + "".join(rows))
    assert (found.names, found.series("loss")[0].tolist()) == (["loss"], list(range(3000)))


def test_a_very_wide_table_is_read_in_pieces(log, monkeypatch):
    monkeypatch.setattr("paceline.logs._readers.table._MAX_RESERVED", 30)
    found = log("step,loss,note\n" + "".join(f"{i},{i}.5,a\n" for i in range(20)))
    assert lists(found.series("loss")) == [list(range(20)), [i + 0.5 for i in range(20)]]


def test_progress_is_told_of_a_block_that_a_new_header_cuts_short(log):
    first, done = "step,loss\n0,1\n1,2\nloss,step\n", []
    log(first + "3,2\n", progress=done.append)
    assert done == [len(first), len(first) + 4]


def test_floats_are_read_exactly(log):
    values = np.random.default_rng(0).standard_normal(50_000) * 10.0 ** np.arange(-25, 25).repeat(
        1000
    )
    found = log("loss\n" + "".join(f"{value!r}\n" for value in values.tolist()))
    assert found.series("loss")[1].tolist() == values.tolist()


@pytest.mark.parametrize("missing", ["", "NA", "n/a", "#N/A", "null", "None", "-", '"NA"', " NA"])
def test_missing_cells_are_passed_over_in_every_block(log, monkeypatch, missing):
    use_blocks_of(monkeypatch, 64)
    rows = (f"{i},{'nan' if i == 90 else i},{missing if i % 50 else i}\r\n" for i in range(200))
    found = log("step,loss,val_loss\r\n" + "".join(rows))
    assert lists(found.series("val_loss")) == [[0, 50, 100, 150]] * 2
    assert np.flatnonzero(np.isnan(found.series("loss")[1])).tolist() == [90]


@pytest.mark.parametrize("size", [1, 7, 30, 200])
@pytest.mark.parametrize(
    ("row", "message"),
    [("killed", "line 62 has 1 cells"), ('60,"0.5\n61,1\n', "line 62: a cell has no end")],
)
def test_a_bad_row_is_named_by_its_line_in_any_block(log, monkeypatch, size, row, message):
    use_blocks_of(monkeypatch, size)
    rows = [f"{i},0.5" for i in range(100)]
    with pytest.raises(ValueError, match=message):
        log("\n".join(["step,loss", *rows[:60], row, *rows[62:], ""]))


def test_reading_a_table_does_not_import_pandas(tmp_path):
    (tmp_path / "log").write_text('step,loss,note\n0,NA,"a"\n1,2,b\n')
    code = "import sys, paceline.logs as p; p.read(sys.argv[1]); print('pandas' in sys.modules)"
    assert run_python("-c", code, tmp_path / "log") == "False\n"


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "log").open("wb") as file:
        file.truncate(2_000_000_001)
    with pytest.raises(ValueError, match="at most 2,000,000,000 bytes"):
        read(tmp_path / "log")


def test_nan_stays_nan(log):
    assert np.isnan(log("step,loss\n0,1\n1,NaN\n").series("loss")[1]).tolist() == [False, True]


@pytest.mark.parametrize(
    "torn", ["4", "40,0.", "40,0.4,", "40,0.4,5", "40,0.4,5e-", "40,0.4,5e-0", '40,"0.']
)
def test_a_torn_last_row_is_dropped_with_a_warning(log, torn):
    with pytest.warns(UserWarning, match="line 6 is torn"):
        assert lists(log(CLEAN + torn).series("loss")) == LOSS


def test_closing_rows_that_do_not_fit_get_one_warning(log):
    with pytest.warns(UserWarning, match="last 3 rows do not fit.* line 6 has 4 cells, not 3"):
        assert lists(log(CLEAN + "40,1,0.4,5e-05\n" * 3).series("loss")) == LOSS


def test_percentages_read_as_they_are_shown(log):
    assert log("epoch,loss,acc\n1,2,50.5%\n2,1,60 %\n").series("acc")[1].tolist() == [50.5, 60]
    assert log("epoch;loss;acc\n1;2;50,5%\n2;1;60%\n").series("acc")[1].tolist() == [50.5, 60]


@pytest.mark.parametrize(
    "text",
    [
        "\nstep loss\n---- ----\n   1  3.5\n   2  2.5\n\n",
        "| step | loss |\n|---:|:---|\n| 1 | 3.5 |\n| 2 | 2.5 |\n",
    ],
)
def test_a_rule_under_the_header_is_passed_over(log, text):
    assert lists(log(text).series("loss")) == [[1, 2], [3.5, 2.5]]


def test_a_row_torn_before_a_resume_is_dropped_with_a_warning(log):
    with pytest.warns(UserWarning, match="line 3 is torn"):
        found = log(HEADER + ROWS[0] + "10,1.\n" + HEADER + "".join(ROWS[1:]))
    assert lists(found.series("loss")) == LOSS


@pytest.mark.parametrize(
    "content",
    [
        HEADER + ROWS[0] + "10,9,9\n20,9,9\n25,9,9\n" + "".join(ROWS[1:]),
        HEADER + ROWS[0] + "10,9,9\n" + HEADER + "".join(ROWS[1:]),
    ],
)
def test_where_steps_rewind_the_later_values_win_with_a_warning(log, content):
    with pytest.warns(UserWarning, match="rewind.*loss, lr"):
        assert lists(log(content).series("loss")) == LOSS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no numbers"),
        (HEADER, "no numbers"),
        ("0,53\n0,41\n", r"line 1 has 2 columns \(0, 53\), but no header"),
        (CLEAN.replace("1.234", "oops"), "line 3 has 'oops' under 'loss'"),
        ("loss,step\n1,0\n#DIV/0!,1\n2,2\n", "line 3 has '#DIV/0!'"),
        ("#DIV/0!\n1\n2\n", "line 1 holds no number"),
        (CLEAN.replace("1.234,", ""), "line 3 has 2 cells, not 3"),
        (HEADER + "n,nats,rate\n" + "".join(ROWS), "line 2 holds no number"),
        ("step,loss,loss\n1,2,3\n", "names 'loss' 2 times"),
        ('step,loss\n1,"1,234"\n', "line 2: '1,234' is ambiguous"),
        ("step;loss\n1.000;0,5\n", "line 2: '1.000' is ambiguous"),
        ("step;lr;loss\n1.000;0.5;0,5\n", "line 2: '1.000' is ambiguous"),
        ("step;lr;loss\n1;0.5;1,234\n", "line 2: '1,234' is ambiguous"),
        ("lr\tloss\n0,5\t2.5\n0,5\t1,234\n", "line 3: '1,234' is ambiguous"),
        ("step,loss\n1,2\nnan,3\n", "line 3: 'step' must be finite"),
        ('step,loss,note\n1,2,a\n2,3,"b\n3,4,c\n', "line 3: .* quote left open"),
        ('step,loss,note\n1,2,a\n2,"3,b\n3,4,c\n', "line 3: .* quote left open"),
        (b"PK\x03\x04", "zip or Excel"),
        pytest.param(CLEAN + "9" * 1_000_001, "line 6 is longer than 1,000,000", id="long"),
        pytest.param(
            ",".join(f"c{i}" for i in range(10_001)) + "\n" + "1," * 10_000 + "1\n",
            "10,000 names",
            id="wide",
        ),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause_and_line(log, content, message):
    with pytest.raises(ValueError, match=message):
        log(content).series("loss")


def test_an_unknown_name_lists_the_columns_inertly(log):
    with pytest.raises(KeyError, match=r"no series 'acc'. It has: \\x1b\[2Jloss, lr"):
        log(CLEAN.replace("loss", "\x1b[2Jloss")).series("acc")


PIECES = [*',,,;\t\n\n\n\r "#=:{}[]-.e', "step", "loss", "epoch", "nan", "1", "2", "0.5", "1e999"]
SEEDS = [CLEAN, "s:1 loss:2.5\ns:2 loss:2\n", '{"step": 1, "a": 2}\n' * 2, '[{"step": 1, "a": 2}]']
SEEDS += ['{"step": [1, 2], "a": {"loss": [2, 3]}}', "Epoch 1/2\n1/2 [=>.] - loss: 1\n" * 2]
SEEDS += ["Epoch [1][1/2] loss 2\nTest: [1/2] loss 3\n" * 2, " 5%|#| 1/9 [0:01, 1it/s, a=2]\n" * 2]


@given(
    st.sampled_from(SEEDS),
    st.lists(st.tuples(st.integers(0, 80), st.integers(0, 6), st.sampled_from(PIECES)), max_size=8),
    st.binary(max_size=3),
)
def test_fuzzed_logs_are_read_or_refused(log, text, edits, tail):
    for place, length, piece in edits:
        text = text[:place] + piece + text[place + length :]
    with warnings.catch_warnings(), contextlib.suppress(ValueError):
        warnings.simplefilter("ignore", UserWarning)
        found = log(text.encode() + tail)
        assert all(len(steps) == len(values) for steps, values in map(found.series, found.names))
