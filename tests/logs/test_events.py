import pytest
from hypothesis import given, strategies as st
from support import lists, posix_only
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from paceline.logs import read

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def scalar(tag, step, value):
    return Event(wall_time=1, step=step, summary={"value": [{"tag": tag, "simple_value": value}]})


def write(path, events):
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        for event in events:
            RecordWriter(file).write(event.SerializeToString())
    return path


def write_events(path, steps, loss=None):
    return write(path, [scalar("loss", step, step if loss is None else loss) for step in steps])


def test_a_folder_of_runs_with_a_resume_and_a_torn_record(tmp_path):
    write_events(tmp_path / "train" / "events.out.tfevents.1", [0, 1, 2])
    last = write_events(tmp_path / "train" / "events.out.tfevents.2", [1, 2, 3], loss=9)
    last.write_bytes(last.read_bytes()[:-3])
    write_events(tmp_path / "val" / "events.out.tfevents.1", [2])
    with pytest.warns(UserWarning, match="torn"), pytest.warns(UserWarning, match="rewind"):
        found = read(tmp_path)
    assert found.names == ["train/loss", "val/loss"]
    assert lists(found.series("train/loss")) == [[0, 1, 2], [0, 9, 9]]


def test_tensorflow_2s_scalars_are_read_and_its_other_tensors_are_not(tmp_path):
    def tensor(tag, value, plugin):
        metadata = {"plugin_data": {"plugin_name": plugin}}
        return {"tag": tag, "tensor": make_tensor_proto(value), "metadata": metadata}

    values = [
        tensor("loss", 0.25, "scalars"),
        tensor("weights", [0.5, 1.5], "histograms"),
        tensor("note", "text", "text"),
        tensor("settings", 0.0, "hparams"),
    ]
    found = read(
        write(tmp_path / "events", [Event(wall_time=1, step=7, summary={"value": values})])
    )
    assert (found.names, lists(found.series("loss"))) == (["loss"], [[7], [0.25]])


@given(st.integers(13, 100), st.integers(1, 255))
def test_any_changed_byte_in_an_event_file_is_noticed(tmp_path, place, change):
    path = write_events(tmp_path / "renamed", [1, 2, 3])
    content = bytearray(path.read_bytes())
    content[place] ^= change
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged at byte"):
        read(path)


def test_a_tag_named_epoch_leaves_the_other_steps_as_written(tmp_path):
    events = [
        event
        for epoch in range(3)
        for event in (scalar("loss", 10 * epoch + 9, 1), scalar("epoch", epoch, epoch))
    ]
    found = read(write(tmp_path / "events", events))
    assert found.series("loss")[0].tolist() == [9, 19, 29]
    assert lists(found.series("epoch")) == [[0, 1, 2], [0, 1, 2]]


@pytest.mark.parametrize("unwritten", [0, 2, 10, 35])
def test_a_tail_of_zeros_is_a_torn_record(tmp_path, unwritten):
    path = write_events(tmp_path / "events", [1, 2, 3])
    content = path.read_bytes()
    path.write_bytes(content[: len(content) - unwritten] + bytes(4096))
    with pytest.warns(UserWarning, match="torn"):
        assert read(path).series("loss")[0].tolist() == ([1, 2] if unwritten else [1, 2, 3])


def test_the_attributes_that_macos_leaves_are_passed_over(tmp_path):
    write_events(tmp_path / "events.out.tfevents.1", [1, 2])
    (tmp_path / "._events.out.tfevents.1").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X" * 9)
    assert lists(read(tmp_path).series("loss")) == [[1, 2], [1, 2]]


@posix_only
def test_a_linked_run_is_read_and_a_circle_of_links_ends(tmp_path):
    write_events(tmp_path / "elsewhere" / "events.out.tfevents.1", [5])
    runs = tmp_path / "runs"
    runs.mkdir()
    write_events(runs / "a" / "events.out.tfevents.1", [1])
    (runs / "b").symlink_to(tmp_path / "elsewhere")
    (runs / "a" / "up").symlink_to(runs)
    assert read(runs).names == ["a/loss", "b/loss"]


def test_a_purge_drops_every_tag_of_its_run_from_its_step_on(tmp_path):
    first = [scalar(tag, step, 1) for step in range(5) for tag in ("loss", "acc")]
    purge = Event(wall_time=1, step=2, session_log={"status": SessionLog.START})
    write(tmp_path / "a" / "events.out.tfevents.1", first)
    write(tmp_path / "a" / "events.out.tfevents.2", [purge, scalar("loss", 4, 9)])
    write(tmp_path / "b" / "events.out.tfevents.1", first)
    found = read(tmp_path)
    assert lists(found.series("a/loss")) == [[0, 1, 4], [1, 1, 9]]
    assert [len(found.series(name)[0]) for name in ("a/acc", "b/acc")] == [2, 5]


def test_keras_tags_count_epochs(tmp_path):
    for run in "train", "validation":
        write(tmp_path / run / "events.out.tfevents.1", [scalar("epoch_loss", 0, 1)])
    found = read(tmp_path)
    assert (found.training_loss, found.unit("train/epoch_loss")) == ("train/epoch_loss", "epochs")
    assert found.validation_metrics == ["validation/epoch_loss"]


def test_a_pattern_is_refused_for_events(tmp_path):
    with pytest.raises(ValueError, match="a pattern reads a file of text"):
        read(write_events(tmp_path / "events", [1]), pattern="(?P<loss>.+)")


@pytest.mark.parametrize("stored", [{"half_val": [0x4020]}, {"tensor_content": b"\x20\x40"}])
def test_a_bfloat16_scalar_is_read(tmp_path, stored):
    value = {"tag": "loss", "tensor": {"dtype": "DT_BFLOAT16", **stored}}
    path = write(tmp_path / "events", [Event(wall_time=1, step=7, summary={"value": [value]})])
    assert lists(read(path).series("loss")) == [[7], [2.5]]
