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
        ({"value": 9, "time": 9}, "value"),
        ({"value": 9, "line": 9}, None),
        ({"train_nll": 9, "acc": 9}, "train_nll"),
        ({"box_loss": 9, "cls_loss": 9}, "box_loss + cls_loss"),
        ({"box_loss": 9, "cls_loss": 8}, "box_loss + cls_loss"),
        ({"loss_D": 9, "loss_G": 9}, None),
        ({"policy_loss": 9, "value_loss": 9}, None),
        ({"ctc_loss": 9, "avg_ctc_loss": 9}, None),
        ({"a/box_loss": 9, "b/cls_loss": 9}, None),
        ({"a/loss": 9, "b/loss": 9}, None),
        *(({name: 9}, None) for name in ["val_loss", "lr", "epoch", "tokens", "error", "glossary"]),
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
    [(["base_lr", "lr"], "lr"), (["lr-Adam"], "lr-Adam"), (["lr/pg0", "lr/pg1"], "lr/pg0")],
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
    assert found.series("acc")[1].tolist() == [4]
    with pytest.raises(KeyError, match=r"which 'x' is meant\? Give one of: a/x, b/x"):
        found.series("x")
    with pytest.raises(KeyError, match="no series 'loss'"):
        log("step,val/loss\n1,2\n").series("loss")


def test_a_validation_metric_needs_a_name_that_says_which_way_is_better(log):
    names = ["eval_gen_len", "eval_logps", "test images", "val/fps", "val_recall", "val_mae"]
    assert log(table(**dict.fromkeys(names, 3))).validation_metrics == ["val_mae", "val_recall"]
