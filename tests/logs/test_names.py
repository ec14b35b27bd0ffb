import pytest


def table(**lengths):
    rows = [
        ",".join([str(step), *("1" if step < length else "" for length in lengths.values())])
        for step in range(max(lengths.values()))
    ]
    return "\n".join([",".join(["step", *lengths]), *rows, ""])


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ({"loss": 9, "train_loss": 9, "val_loss": 9}, "train_loss"),
        ({"loss": 9, "train_loss": 1}, "loss"),
        ({"train_loss_epoch": 3, "train_loss_step": 9}, "train_loss_step"),
        ({"lm loss": 9, "loss scale": 9, "z loss": 9}, "lm loss"),
        ({"a/ctc_loss": 9, "valLoss": 9, "best_loss": 9}, "a/ctc_loss"),
        ({"valence_loss": 9, "acc": 9}, "valence_loss"),
        ({"error": 9}, "error"),
        ({"box_loss": 9, "cls_loss": 9}, None),
        ({"a/loss": 9, "b/loss": 9}, None),
        *(({name: 9}, None) for name in ["val_loss", "lr", "epoch", "iter", "tokens", "time"]),
    ],
)
def test_the_training_loss_is_found_or_left_open(log, lengths, expected):
    assert log(table(**lengths)).training_loss == expected


def test_validation_metrics_come_with_the_most_telling_first(log):
    names = [
        "test_loss",
        "val_acc_epoch",
        "eval_runtime",
        "test/data",
        "final_val_loss",
        "val_loss",
        "interval",
    ]
    found = log(table(**{**dict.fromkeys(names, 9), "final_val_loss": 1}))
    assert found.validation_metrics == ["val_loss", "final_val_loss", "val_acc_epoch", "test_loss"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["base_lr", "lr"], "lr"), (["lr-Adam"], "lr-Adam"), (["lr/pg0", "lr/pg1"], None)],
)
def test_the_rate_is_found_or_left_open(log, names, expected):
    assert log(table(**dict.fromkeys(names, 2))).rate == expected


@pytest.mark.parametrize(
    ("header", "unit"), [("step", "steps"), ("epoch", "epochs"), ("acc", "positions")]
)
def test_a_series_says_what_its_steps_count(log, header, unit):
    assert log(f"{header},loss\n1,2\n2,1\n").unit("loss") == unit


def test_the_last_words_of_a_name_will_do_unless_they_mislead(log):
    found = log("step,lm loss,val/loss,val/acc,a/x,b/x\n1,2,3,4,5,6\n")
    assert found.series("loss")[1].tolist() == [2]
    for name in "acc", "x":
        with pytest.raises(KeyError, match="It has: lm loss, val/loss"):
            found.series(name)
