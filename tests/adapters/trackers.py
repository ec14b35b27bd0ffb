"""Reading back what TensorBoard, MLflow and W&B have stored."""

import json
import struct
from typing import NamedTuple

import mlflow
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from wandb.proto.wandb_internal_pb2 import Record


class Stored(NamedTuple):
    config: dict
    metrics: dict  # Each name's (step, value) pairs.


def in_tensorboard(folder):
    stored = Stored({}, {})
    for path in sorted(folder.rglob("*tfevents*")):
        events = EventAccumulator(str(path), size_guidance={"tensors": 0}).Reload()
        for tag in events.Tags()["tensors"]:
            for event in events.Tensors(tag):
                if isinstance(value := make_ndarray(event.tensor_proto).item(), bytes):
                    stored.config[tag.removesuffix("/text_summary")] = value.decode()
                else:
                    name = tag.removeprefix("train/")
                    stored.metrics.setdefault(name, []).append((event.step, value))
    return stored


def in_mlflow(folder):
    mlflow.flush_async_logging()
    client = mlflow.MlflowClient((folder / "mlflow").as_uri())
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    histories = {n: client.get_metric_history(run.info.run_id, n) for n in run.data.metrics}
    metrics = {name: [(m.step, m.value) for m in each] for name, each in histories.items()}
    return Stored(run.data.params, metrics)


def in_wandb(folder, step_name):
    def values(items):
        return {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}

    stored = Stored({}, {})
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    for record in map(Record.FromString, _records_in(path.read_bytes())):
        stored.config.update(values([*record.run.config.update, *record.config.update]))
        row = values(record.history.item)
        for name, value in row.items():
            stored.metrics.setdefault(name.removeprefix("train/"), []).append(
                (row[step_name], value)
            )
    return stored


def _records_in(data):
    """LevelDB's log: blocks of 32 KiB, which hold pieces that each have a header of 7 bytes."""
    at, record = 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield record
            record = b""
