import csv

import numpy as np
import pytest
from support import ROOT, lists, run_python

from paceline.logs import CsvLog, last_logged, read

pytestmark = pytest.mark.filterwarnings("error")

COLUMNS = ["epoch", "loss", "lr"]
WHOLE = "my run\nepoch,loss,lr\n1,-0.5,0.0001\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.csv"


def test_each_row_is_flushed_and_the_header_is_written_once(path):
    with CsvLog(path, COLUMNS, title="my run") as log:
        log.write(epoch=np.int64(1), loss=np.float32(-0.5), lr=1e-4)
        assert path.read_text() == WHOLE
    with CsvLog(path, COLUMNS, title="resumed") as log:
        log.write(lr=5e-5, epoch=2)
    assert path.read_text() == WHOLE + "2,,5e-05\n"
    assert last_logged(path) == (2, 5e-5)


@pytest.mark.parametrize("torn", ["2", "2,0.4,5", "2,0.4,5e-05"])
def test_a_row_without_its_newline_is_torn(path, torn):
    path.write_text(WHOLE + torn)
    with pytest.warns(UserWarning, match="torn"):
        assert last_logged(path) == (1, 1e-4)
    with pytest.warns(UserWarning, match=f"torn, and is removed: '{torn}'"):
        CsvLog(path, COLUMNS).close()
    assert path.read_text() == WHOLE


@pytest.mark.parametrize("size", [0, 3, 7, 12, 20])
def test_a_torn_header_is_finished(path, size):
    path.write_bytes(WHOLE[:size].encode())
    with CsvLog(path, COLUMNS, title="my run") as log:
        log.write(epoch=1, loss=-0.5, lr=1e-4)
    assert path.read_text() == WHOLE


def test_a_log_that_a_spreadsheet_saved_again_is_appended_to(path):
    path.write_bytes(b"\xef\xbb\xbfEpoch, Loss, LR\r\n1,2,0.1\r\n")
    with CsvLog(path, COLUMNS) as log:
        log.write(epoch=2, loss=1, lr=0.05)
    assert lists(read(path).series("lr")) == [[1, 2], [0.1, 0.05]]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"epoch,lr,loss\n1,2", "does not have the header"), (WHOLE.encode("utf-16"), "as UTF-8")],
)
def test_another_file_is_refused_and_left_whole(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        CsvLog(path, COLUMNS)
    assert path.read_bytes() == content


def test_a_bad_row_writes_nothing(path):
    with CsvLog(path, COLUMNS) as log, pytest.raises(ValueError, match="no column is named los"):
        log.write(epoch=1, los=2)
    assert path.read_text() == "epoch,loss,lr\n"


def test_no_cell_becomes_a_formula_or_a_second_line(path):
    with CsvLog(path, ["=a", "note"], title="@SUM(1)") as log:
        for note in "=1+1", " +x", "-x", "\t=x", "a;=x", "a,\n=x":
            log.write(note=note)
    CsvLog(path, ["=a", "note"]).close()
    cells = [row[-1] for row in csv.reader(path.read_text().splitlines())]
    assert cells == ["'@SUM(1)", "note", "'=1+1", "' +x", "'-x", r"\t=x", "a;'=x", r"a,\n=x"]
    assert "'=a" in path.read_text()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no whole row"),
        ("title\nepoch,lr\n", "no whole row"),
        ("epoch,loss\n1,2\n", "does not have exactly one rate. It has: epoch, loss"),
        (WHOLE + "2,0.5,\n", "line 4, its last whole row, does not have exactly one rate"),
    ],
)
def test_with_nothing_to_resume_from_the_error_says_so(path, content, message):
    path.write_text(content)
    with pytest.raises(ValueError, match=message):
        last_logged(path)


def test_the_example_resumes_from_its_log_as_if_unbroken(tmp_path):
    example = ROOT / "examples" / "resume_from_log.py"
    run_python(example, tmp_path, 14)
    unbroken = read(tmp_path / "log.csv")
    lines = (tmp_path / "log.csv").read_text().splitlines(keepends=True)
    (tmp_path / "log.csv").write_text("".join(lines[:9]) + lines[9][:-3])  # As a kill leaves it.
    assert "Resuming after epoch 7" in run_python(example, tmp_path, 14)
    for name in "lr", "valLoss":
        assert lists(read(tmp_path / "log.csv").series(name)) == lists(unbroken.series(name))
    assert len(set(unbroken.series("lr")[1][7:])) > 1


@pytest.mark.parametrize(
    "text",
    [
        "run\r\nEpoch;Loss;LR\r\n1;2,5;0,1\r\n2;1,5;0,05\r\n\r\n",
        "epoch\tloss\tlr\n2\t1\t0.05\n",
        "epoch,lr\n1,0.1\nlr,epoch\n0.05,2\nepoch,lr\n",
    ],
)
def test_the_last_row_is_found_under_its_own_header_however_it_was_saved(path, text):
    path.write_bytes(text.encode("utf-16"))
    assert last_logged(path) == (2, 0.05)
