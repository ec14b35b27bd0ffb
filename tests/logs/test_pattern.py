import re

import pytest
from support import lists

pytestmark = pytest.mark.filterwarnings("error")

PATTERN = r"(?P<step>\S+): (?P<loss>\S+)"


@pytest.mark.parametrize("pattern", [PATTERN, re.compile(PATTERN)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_named_groups_are_the_series(log, pattern, encoding):
    text = "start\r\n\x1b[1m1,000\x1b[0m: 3.5\r\n2K: 1e-2\r\n3K: -\r\n"
    found = log(text.encode(encoding), pattern=pattern)
    assert (found.names, lists(found.series("loss"))) == (["loss"], [[1000, 2000], [3.5, 0.01]])


def test_the_step_may_be_on_an_earlier_line(log):
    found = log("at 5\n= 3\nat 9\n= 2\n", pattern=r"at (?P<step>\d+)|= (?P<loss>\S+)")
    assert lists(found.series("loss")) == [[5, 9], [3, 2]]


def test_steps_run_on_over_epochs_and_rewind_at_a_resume(log):
    with pytest.warns(UserWarning, match="rewind"):
        found = log(
            "0 0 9\n0 1 8\n1 0 7\n1 1 0\n1 2 0\n1 1 6\n",
            pattern=r"(?P<epoch>\d) (?P<step>\d) (?P<loss>\d)",
        )
    assert lists(found.series("loss")) == [[0, 1, 2, 3], [9, 8, 7, 6]]


def test_text_in_one_group_costs_no_other(log):
    found = log("3 1\n2 x\n", pattern=r"(?P<loss>\S+) (?P<lr>\S+)")
    assert (lists(found.series("loss")), found.unit("loss")) == ([[0, 1], [3, 2]], "positions")
    with pytest.raises(ValueError, match="line 2: 'x' is not a number, under 'lr'"):
        found.series("lr")


def test_a_torn_last_line_is_dropped_with_a_warning(log):
    with pytest.warns(UserWarning, match="line 2 is torn"):
        assert lists(log("1: 5e-05\n2: 5", pattern=PATTERN).series("loss")) == [[1], [5e-05]]


@pytest.mark.parametrize(
    ("pattern", "error", "message"),
    [
        ("(?P<loss>", ValueError, "not a regular expression"),
        (r"(\d+)", ValueError, "must name a group for each series"),
        (r"(?P<step>\d+)", ValueError, "must name a group for each series"),
        ("\x1b(?P<loss>x)", ValueError, r"no line has a value for the pattern \\x1b"),
        pytest.param("a" * 10_001, ValueError, "at most 10,000 characters", id="long"),
        (b"(?P<loss>.)", TypeError, "must be a regular expression, got bytes"),
    ],
)
def test_a_bad_pattern_is_refused(log, pattern, error, message):
    with pytest.raises(error, match=message):
        log("1: 2\n", pattern=pattern)


def test_a_pattern_that_would_never_end_is_stopped(log, monkeypatch):
    monkeypatch.setattr("paceline.logs._readers.pattern._SECONDS", 0.1)
    with pytest.raises(ValueError, match="takes too long on line 2"):
        log("loss 1\n" + "a " * 50_000 + "loss \n", pattern=r"(.*\s)*loss (?P<loss>\S+)")


def test_a_compiled_pattern_keeps_its_flags(log):
    pattern = re.compile(r"loss \s (?P<loss>\S+)  # A remark.", re.IGNORECASE | re.VERBOSE)
    assert log("LOSS 2\n", pattern=pattern).series("loss")[1].tolist() == [2]
