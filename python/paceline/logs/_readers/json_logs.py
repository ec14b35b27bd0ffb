"""JSON lines, and JSON documents that hold a list of records or lists of values."""

import json
import math
import re
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from paceline.logs._names import (
    NAME_KEYS,
    PHASE_KEYS,
    counters_among,
    decision_key,
    epochs_among,
    is_held_out,
)
from paceline.logs._readers.columns import Column, Columns, Floats, Rows, numbered
from paceline.logs._readers.labels import Labels
from paceline.logs._readers.lines import Progress, lines_of, warn_torn
from paceline.logs._readers.numbers import is_missing, plain_number
from paceline.logs._readers.steps import to_log

MAX_NESTING = 32
MAX_DOCUMENT = 500_000_000
# The summary that ends a transformers run has this. Its train_loss is the whole run's mean.
SUMMARY_KEY = "train_runtime"

# Up to three lines of title, and then what may be a document.
_OPENING = re.compile(r"(?:[^\r\n{\[]{0,1000}(?:\r\n?|\n)){0,3}?\s{0,1000}(?=[{\[])")
# A list of records, an indented object, a trainer's state, or an object that fills the file.
_MEANT_AS_JSON = re.compile(
    r'\[\s*[\[{]\s*[\[{"\d]|\{[ \t]*[\r\n]\s*"|\{ ?"(?:[^\r\n]*"log_history"|[^\r\n]*[\r\n]*\Z)'
)
_NOTHING_MORE = re.compile(r"[`\s]*\Z")
_NON_FINITE = {"nan", "inf", "-inf", "infinity", "-infinity"}
_DECODER = json.JSONDecoder(parse_int=float)
_TOO_DEEP = f"the JSON is nested more than {MAX_NESTING} deep"


def read_document(text: str) -> Columns | None:
    """None unless the text is one JSON value: it may be JSON lines, or a log under its settings."""
    if (opening := _OPENING.match(text)) is None:
        return None
    is_meant = _MEANT_AS_JSON.match(text, opening.end(), opening.end() + 65_536)
    if is_meant and len(text) > MAX_DOCUMENT:
        raise ValueError(f"a JSON document may have at most {MAX_DOCUMENT:,} characters")
    try:
        document, end = _DECODER.raw_decode(text, opening.end())
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        if is_meant:
            raise ValueError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
        return None
    if not _NOTHING_MORE.match(text, end):
        return None
    if isinstance(document, dict) and "nbformat" in document:
        raise ValueError(
            "this is a notebook. Copy what the run printed into a text file, or give the "
            "trainer's own log, such as trainer_state.json"
        )
    if isinstance(document, dict) and "log_history" not in document:
        return _from_lists(document)
    records = document["log_history"] if isinstance(document, dict) else document
    if not isinstance(records, list):
        raise ValueError("the JSON's 'log_history' is not a list of records")
    columns = _from_records([*records, *_waiting_decisions(document)])
    length = document.get("max_steps") if isinstance(document, dict) else None
    if isinstance(length, float) and 0 < length <= 2**53:
        columns.lengths["steps"] = int(length)
    return columns


def _waiting_decisions(document: Any) -> list[dict[str, Any]]:
    """Those that a checkpoint of transformers holds for its next row, as records at its step."""
    try:
        rows = document["stateful_callbacks"]["_PacelineState"]["paceline"]["decisions"]
        return [{**row, "step": document["global_step"]} for row in rows]
    except (KeyError, TypeError):  # It is another document, or the run had no scheduler.
        return []


def read_json_lines(text: str, progress: Progress) -> Columns:
    records = _Records()
    broken: tuple[int, str, str] | None = None
    for number, line in lines_of(text, progress):
        if not line.lstrip().startswith("{") or line.lstrip().startswith("{'"):
            continue  # A title, or something else that the job printed.
        if broken is not None:
            raise ValueError(f"line {broken[0]} is not valid JSON: {broken[2]}")
        try:
            records.add(number, _DECODER.decode(line))
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None
        except json.JSONDecodeError as error:
            broken = number, line, error.msg
    if broken is not None:
        warn_torn(*broken[:2])
    return records.finished()


def _from_records(items: list[Any]) -> Columns:
    """A number is a value. A list is a step and a value, after a time in TensorBoard's export."""
    records = _Records()
    for row, record in enumerate(items, 1):
        if isinstance(record, list) and len(record) in (2, 3):
            record = dict(zip(["wall_time", "step", "value"][-len(record) :], record, strict=True))
        elif isinstance(record, list):
            raise ValueError(f"record {row} of the JSON is not an object")
        records.add(row, record if isinstance(record, dict) else {"value": record})
    return records.finished()


def _from_lists(document: dict[str, Any]) -> Columns:
    """Each list is a series. Its steps are a list beside it that is as long, such as `iter`."""
    columns = Columns()
    for prefix, items in _groups(document, "", 1):
        found = _from_records(items)
        if not found.numeric():
            continue
        if not counters_among(found):  # A null keeps its place, so that the lists stay in step.
            for each in found.values():
                each.steps, each.unit = each.arrays()[0].astype(np.float64) - 1, "positions"
        log = to_log(found)
        for name in log.names:
            series, column = log._series[name], columns[(prefix + name).removesuffix("/value")]
            column.extend(np.arange(len(series.values)), series.values)
            column.steps, column.unit = series.steps.astype(np.float64), series.unit
            column.trouble = series.trouble
    return columns if columns else _from_records([document])


def _groups(node: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, list[Any]]]:
    """Lists of records, each with the start of its series' names."""
    if depth > MAX_NESTING:
        raise ValueError(_TOO_DEEP)
    by_length: dict[int, dict[str, list[Any]]] = {}
    for key, value in node.items():
        if isinstance(value, dict) and value and all(map(str.isdecimal, value)):
            value = list(value.values())  # As pandas writes a column.
        if isinstance(value, dict) and key not in ("config", "args", "hparams", "params"):
            yield from _groups(value, f"{prefix}{key}/", depth + 1)
        elif isinstance(value, list) and value and isinstance(value[0], (dict, list)):
            if isinstance(value[0], dict) or all(type(v) is list and 1 < len(v) < 4 for v in value):
                yield f"{prefix}{key}/", value
        elif isinstance(value, list) and value:
            by_length.setdefault(len(value), {})[key] = value
    for lists in by_length.values():
        rows = zip(*lists.values(), strict=True)
        yield prefix, [dict(zip(lists, row, strict=True)) for row in rows]


class _Records:
    def __init__(self) -> None:
        self._columns = Columns()
        self._labels = {key: Labels(key) for key in NAME_KEYS}
        self._shapes: dict[tuple[str, ...], array[int]] = {}  # The rows that have each set of keys.

    def add(self, row: int, record: dict[str, Any]) -> None:
        if SUMMARY_KEY in record:
            # A decision at the run's end has no other row to be logged on.
            if not (decisions := [name for name in record if decision_key(name)]):
                return
            record = {name: record[name] for name in [*counters_among(record), *decisions]}
        for key in NAME_KEYS if "value" in record else ():
            if isinstance(record.get(key), str):
                self._labels[key].add(row, record[key])
        for key in PHASE_KEYS:
            if key in record and isinstance(record[key], str) and is_held_out(record[key]):
                counters, phase = counters_among(record), record[key]
                own = [name for name in record if name not in counters and not is_held_out(name)]
                renamed = {name: f"{phase}/{name}" for name in own}
                record = {renamed.get(name, name): value for name, value in record.items()}
                break
        if (rows := self._shapes.get(keys := tuple(record))) is None:
            rows = self._shapes[keys] = array("i")
        rows.append(row)
        self._add_values(row, record, "", 1)

    def _add_values(self, row: int, record: dict[str, Any], prefix: str, depth: int) -> None:
        if depth > MAX_NESTING:
            raise ValueError(_TOO_DEEP)
        for key, value in record.items():
            if type(value) is list and len(value) == 1:  # As get_last_lr() returns a rate.
                value = value[0]
            if type(value) is float:
                self._columns[prefix + key].add(row, value)
            elif type(value) is dict:
                self._add_values(row, value, f"{prefix}{key}/", depth + 1)
            elif isinstance(value, str) and not is_missing(value):
                number, column = plain_number(value), self._columns[prefix + key]
                if number is not None and (math.isfinite(number) or value.lower() in _NON_FINITE):
                    column.add(row, number)
                else:
                    column.add_words(prefix + key, row, value)

    def finished(self) -> Columns:
        for labels in self._labels.values():
            labels.regroup(self._columns)
        for name in counters_among(self._columns.numeric())[:1]:
            if not epochs_among([name]):
                self._set_apart(name)
        return self._columns

    def _set_apart(self, counter: str) -> None:
        """Records that count epochs under the step's name get series of their own."""
        rows, steps = self._columns[counter].arrays()
        if not np.any(steps[1:] < steps[:-1]) or not np.isfinite(steps).all():
            return
        shapes = {
            keys: np.intersect1d(each, rows)
            for keys, each in sorted(self._shapes.items(), key=lambda item: -len(item[1]))[:100]
        }
        (main_keys, main), *others = shapes.items()
        main_steps = steps[np.searchsorted(rows, main)]
        apart = [
            own
            for keys, own in others
            if not {*main_keys} <= {*keys}
            and _lags(main, main_steps, own, steps[np.searchsorted(rows, own)])
        ]
        if not apart:
            return
        rows_apart = np.concatenate(apart)
        for name, column in list(self._columns.items()):
            own, values = column.arrays()
            if column.trouble or not (moved := np.isin(own, rows_apart)).any():
                continue
            rest, target = Column(), name if moved.all() else numbered(name, 2)
            rest.extend(own[~moved], values[~moved])
            self._columns[name] = rest
            if name != counter:
                column = self._columns[target]
                column.extend(own[moved], values[moved])
                column.steps, column.unit = steps[np.searchsorted(rows, own[moved])], "epochs"


def _lags(main_rows: Rows, main_steps: Floats, rows: Rows, steps: Floats) -> bool:
    """Whether most `steps` are far behind the main ones, which go on as if nothing had happened."""
    after = np.searchsorted(main_rows, rows)
    before, following = np.append(-np.inf, main_steps)[after], np.append(main_steps, np.inf)[after]
    return 2 * int(np.count_nonzero((2 * steps <= before) & (following > before))) > len(rows)
