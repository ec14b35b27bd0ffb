import csv
import json

import pytest
from support import lists

from paceline.logs import last_logged

pytestmark = pytest.mark.filterwarnings("error")

PHASES = """epoch,phase,loss,acc,lr
0,train,3.0,,0.1
0,val,3.5,0.6,0.1
1,train,2.0,,0.05
1,val,3.6,0.7,0.05
"""


def test_a_phase_sets_validation_apart(log):
    found = log(PHASES)
    assert found.names == ["loss", "acc", "lr", "val/loss"]
    assert lists(found.series(found.training_loss)) == [[0, 1], [3.0, 2.0]]
    assert lists(found.series(found.validation_metrics[0])) == [[0, 1], [3.5, 3.6]]


def test_the_last_row_may_be_of_any_phase(tmp_path):
    (tmp_path / "log").write_text(PHASES)
    assert last_logged(tmp_path / "log") == (1, 0.05)


@pytest.mark.parametrize("steps", [2, 30_000])
def test_a_long_table_has_a_series_for_each_tag(log, steps):
    rows = (f"{i},loss,{i}.5\n{i},lr,0.1\n{i},step,7\n" for i in range(steps))
    found = log("step,tag,value\n" + "".join(rows))
    assert found.names == ["loss", "lr", "step (2)"]
    assert lists(found.series("loss")) == [list(range(steps)), [i + 0.5 for i in range(steps)]]
    assert found.series(found.rate)[1].tolist() == [0.1] * steps


@pytest.mark.parametrize("as_json", [False, True])
def test_tags_and_phases_combine(log, as_json):
    rows = "0,train,loss,3\n0,val,loss,4\n0,train,acc,0.5\n0,val,acc,0.25\n"
    text = "step,split,metric,value\n" + rows
    found = log("\n".join(map(json.dumps, csv.DictReader(text.splitlines()))) if as_json else text)
    values = {name: found.series(name)[1].item() for name in found.names}
    assert values == {"loss": 3, "val/loss": 4, "acc": 0.5, "val/acc": 0.25}


@pytest.mark.parametrize(
    "text",
    [
        "step,key,value\n0,loss,3\n1,loss,2\n",
        "step,name,value\n0,first,3\n1,second,2\n",
        "step,split,value\n0,val,3\n1,val,2\n",
        "step,stage,value\n0,warmup,3\n0,warmup,\n1,decay,2\n",
    ],
)
def test_a_column_of_one_kind_keeps_its_name(log, text):
    assert lists(log(text).series("value")) == [[0, 1], [3, 2]]


def test_a_name_that_only_validation_records_have_has_their_prefix(log):
    found = log('{"step": 1, "loss": 3}\n{"step": 1, "mode": "val", "loss": 4, "acc": 0.5}\n')
    assert found.names == ["loss", "val/loss", "val/acc"]
