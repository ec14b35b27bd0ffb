import os
import time
import warnings

import pytest

import paceline as pace


@pytest.fixture
def path(tmp_path):
    return tmp_path / "control.txt"


def kinds(controller):
    return [event.kind for event in controller.events]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_file_reads_however_it_was_saved(path, encoding):
    text = "# café\r\n\r\n Learning_Rate = 1E-4  # lower\r\nANNEAL:2000\r\nstop: no\r\nmy/x: 3\r\n"
    path.write_bytes(text.encode(encoding))
    expected = {"learning_rate": 1e-4, "anneal": 2000, "stop": 0, "my/x": 3}
    assert pace.ControlFile(path).values() == expected


def test_the_rate_is_pinned_while_its_line_is_there(path):
    c, orders = pace.Controller(0.1), pace.ControlFile(path)
    rates = []
    for text in None, "learning_rate: 0.3", "learning_rate: 0.3", "learning_rate: 0.4", "", None:
        path.unlink(missing_ok=True)
        if text is not None:
            path.write_text(text)
            os.utime(path, (0, 0))
        orders.apply(c)
        rates.append(c.rate)
    assert (rates, kinds(c)) == ([0.1, 0.3, 0.3, 0.4, 0.1, 0.1], ["pin"] * 3)


def test_a_pin_from_the_file_is_lifted_after_a_resume_but_the_programs_own_is_not(path):
    path.write_text("learning_rate: 0.3\n")
    c, resumed, by_hand = (pace.Controller(0.1) for _ in range(3))
    pace.ControlFile(path).apply(c)
    resumed.load_state_dict(c.state_dict())
    by_hand.pin(0.7)
    path.unlink()
    for each in resumed, by_hand:
        pace.ControlFile(path).apply(each)
    assert (resumed.rate, by_hand.rate) == (0.1, 0.7)


def test_an_anneal_starts_once_and_not_again_after_a_resume(path):
    path.write_text("anneal: 4\n")
    c, resumed, extended = pace.Controller(1), pace.Controller(1), pace.Controller(2)
    pace.ControlFile(path).apply(c)
    c.advance()
    resumed.load_state_dict(c.state_dict())
    with pytest.warns(UserWarning, match="saved plan differs"):
        extended.load_state_dict(c.state_dict())
    for each in resumed, extended:
        pace.ControlFile(path).apply(each)
    assert (resumed.advance(), kinds(resumed), extended.advance()) == (0.5, ["anneal"], 0.5)


def test_stop_ends_the_run(path):
    path.write_text("stop: 1\n")
    pace.ControlFile(path).apply(c := pace.Controller(1))
    assert c.stopped


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"learning_rate: 5e-", "line 1 must read like"),
        (b"stop: 1\nlearning_ra", "line 2 must read like"),
        (b"learning_rate: 0,001", "got 'learning_rate: 0,001'"),
        (b"learning_rate: nan", "line 1"),
        (b"learning_rate: -1", "learning_rate must be at least 0"),
        (b"anneal: 2.5", "anneal must be a whole number"),
        (b"anneal: 2.000", "2.000 may mean 2 or 2000"),
        (b"anneal: 1e300", "anneal must be at most"),
        (b"stop: 2", "stop must be 0 or 1"),
        (b"\x1b[2J\xff\x00", "line 1"),
        pytest.param(b"#" * 70_000, "longer than 65,536 bytes", id="long"),
        (None, "not a regular file"),
    ],
)
def test_a_bad_file_warns_once_and_keeps_the_last_good_orders(path, content, message):
    path.write_text("learning_rate: 0.3\n")
    c, orders = pace.Controller(0.1), pace.ControlFile(path)
    orders.apply(c)
    path.unlink()
    path.mkdir() if content is None else path.write_bytes(content)
    with pytest.warns(UserWarning, match=message) as caught:
        for _ in range(3):
            orders.apply(c)
    assert (len(caught), c.rate, c.stopped) == (1, 0.3, False)
    assert str(caught[0].message).isprintable()


def test_a_misspelt_order_is_named_and_never_kills_the_job(path, caplog):
    path.write_text("learning_rat: 0.3\n")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pace.ControlFile(path).apply(pace.Controller(0.1))
    assert "ignoring learning_rat; the orders are learning_rate, anneal, stop" in caplog.text


def written(path, text, seconds_ago=0):
    path.write_text(text)
    os.utime(path, (time.time() - seconds_ago,) * 2)


@pytest.mark.parametrize(("text", "rate"), [("learning_rate: 0.5", 0.5), ("", 0.1)])
def test_a_file_that_may_be_half_written_counts_only_once_it_has_stayed_so(path, text, rate):
    c, orders = pace.Controller(0.1), pace.ControlFile(path)
    written(path, "learning_rate: 0.3\n")
    rates = []
    for seconds_ago in None, 0, 5:
        if seconds_ago is not None:
            written(path, text, seconds_ago)
        orders.apply(c)
        rates.append(c.rate)
    assert rates == [0.3, 0.3, rate]


def test_half_of_a_number_starts_no_anneal(path):
    c, orders = pace.Controller(1), pace.ControlFile(path)
    for text in "anneal: 2", "anneal: 2000\n":
        written(path, text)
        orders.apply(c)
    assert c.advance() == 1 - 1 / 2000


@pytest.mark.parametrize("order", ["learning_rate: 1e4", "scale: 11", "learning_rate: 1\nscale: 2"])
def test_an_order_for_over_ten_times_the_peak_is_turned_down_and_the_others_stand(path, order):
    written(path, f"{order}\nanneal: 4\n")
    c = pace.Controller(pace.cosine(0.1, 0, 100))
    with pytest.warns(UserWarning, match="over 10 times the plan's peak of 0.1"):
        pace.ControlFile(path).apply(c)
    assert (c.rate, c.annealing) == (0.1, True)


def test_an_order_that_an_earlier_run_obeyed_is_only_that_runs(path):
    first = pace.Controller(0.1)
    before = first.state_dict()
    written(path, "learning_rate: 0.3\nstop: 1\n", 60)
    pace.ControlFile(path).apply(first)
    new, earlier, later = (pace.Controller(0.1) for _ in range(3))
    earlier.load_state_dict(before)
    later.load_state_dict(first.state_dict())
    for each in new, earlier:
        with pytest.warns(UserWarning, match="ignoring learning_rate, stop, which an earlier run"):
            (orders := pace.ControlFile(path)).apply(each)
    pace.ControlFile(path).apply(later)
    assert [(c.rate, c.stopped) for c in (new, earlier, later)] == [(0.1, False)] * 2 + [
        (0.3, True)
    ]
    written(path, "learning_rate: 0.3\nstop: 1\nscale: 2\n", 30)  # One more line renews no other.
    orders.apply(earlier)
    assert (earlier.rate, earlier.stopped) == (0.2, False)
    written(path, path.read_text())
    orders.apply(earlier)
    assert (earlier.rate, earlier.stopped) == (0.6, True)


@pytest.mark.parametrize("record", ["", "[1]", '[1, {"stop": "x"}]', "[1, 2]"])
def test_a_damaged_record_of_obeyed_orders_counts_as_none(path, record):
    written(path, "stop: 1\n")
    path.with_name(".control.txt.obeyed").write_text(record)
    pace.ControlFile(path).apply(c := pace.Controller(1))
    assert c.stopped
