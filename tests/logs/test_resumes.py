import json

import pytest
from support import lists

# Steps 0 to 7, and then again from step 4. The first run's values are 1, and the second's are 2.
RUN = [(step, 1) for step in range(8)] + [(step, 2) for step in range(4, 12)]


def table(rows):
    lines = (f"{step},{value},{value if is_tested else 'NA'}\n" for step, value, is_tested in rows)
    return "step,loss,val_loss\n" + "".join(lines)


def sparse_table(rows):
    lines = (f"{s},{value},\n" + f"{s},,{value}\n" * is_tested for s, value, is_tested in rows)
    return "step,loss,val_loss\n" + "".join(lines)


def json_lines(rows):
    records = ({"step": s, "loss": v, **({"val_loss": v} if t else {})} for s, v, t in rows)
    return "\n".join(map(json.dumps, records))


def printed(rows):
    return "".join(f"step {s}: loss {v}.0\n" + f"val_loss: {v}.0\n" * t for s, v, t in rows)


@pytest.mark.parametrize("written", [table, sparse_table, json_lines, printed])
@pytest.mark.parametrize(
    ("tested", "length", "expected"),
    [
        ({3, 7, 11}, 16, [[3, 7, 11], [1, 2, 2]]),
        ({1, 4, 9}, 16, [[1, 4, 9], [1, 2, 2]]),
        ({1, 3, 7}, 10, [[1, 3], [1, 1]]),  # The resumed run has yet to be evaluated.
    ],
)
def test_a_resume_drops_the_abandoned_evaluations(log, written, tested, length, expected):
    with pytest.warns(UserWarning, match="dropped from loss, val_loss"):
        found = log(written([(step, value, step in tested) for step, value in RUN[:length]]))
    assert lists(found.series("val_loss")) == expected


def test_the_checkpoints_own_evaluation_is_kept(log):
    """nanoGPT evaluates at a step, saves, and then trains on that step."""
    lines = [f"step {s}: val loss 3.{s}\n" * (s in (0, 4) and v == 1) for s, v in RUN]
    text = "".join(f"{line}iter {s}: loss {v}.0\n" for line, (s, v) in zip(lines, RUN, strict=True))
    with pytest.warns(UserWarning, match="dropped from loss$"):
        assert log(text).series("val loss")[0].tolist() == [0, 4]


@pytest.mark.parametrize(
    ("logged", "expected"),
    [
        ([100, 200], [100, 200, 300, 400, 500, 600]),
        ([1, 2], [1, 2, 3, 4, 5, 6]),
        ([0, 1], [0, 1, 2, 3, 4, 5]),
    ],
)
def test_an_epoch_is_no_shorter_than_its_last_step(log, logged, expected):
    rows = "".join(f"{epoch},{step},1.5\n" for epoch in range(3) for step in logged)
    assert log("epoch,step,loss\n" + rows).series("loss")[0].tolist() == expected


def test_a_series_that_was_wholly_abandoned_says_so(log):
    with pytest.warns(UserWarning, match="rewind"):
        found = log(table([(step, value, step == 7) for step, value in RUN[:10]]))
    with pytest.raises(ValueError, match="'val_loss' has values only where a resume went back"):
        found.series("val_loss")
