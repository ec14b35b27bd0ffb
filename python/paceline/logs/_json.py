"""JSON lines, trainer_state.json, tensorpack's stats.json and TensorBoard's JSON export."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from paceline.logs._columns import Columns
from paceline.logs._lines import warn_torn
from paceline.logs._numbers import is_missing, plain_number

MAX_NESTING = 32
MAX_DOCUMENT = 500_000_000
# Up to three lines of title, and then a list of records or a trainer's state.
_DOCUMENT = re.compile(
    r'(?:[^\n{\[]*\n){0,3}?\s{0,1000}(?=\[\s*[\[{]|\{[ \t]*[\r\n]|\{[^\n]*"log_history")'
)
_AROUND = "` \t\r\n"
_NON_FINITE = {"nan", "inf", "-inf", "infinity", "-infinity"}


def starts_a_document(start: str) -> bool:
    """Whether text that starts so is one JSON value, and not JSON lines or a log under a config."""
    if (found := _DOCUMENT.match(start)) is None:
        return False
    try:
        _, end = _DECODER.raw_decode(start, found.end())
    except (json.JSONDecodeError, RecursionError):
        return True  # It is longer than `start`, or damaged.
    return not start[end:].strip(_AROUND)


def read_document(text: str) -> Columns:
    if len(text) > MAX_DOCUMENT:
        raise ValueError(f"a JSON document may have at most {MAX_DOCUMENT:,} characters")
    try:
        found = _DOCUMENT.match(text)
        title = text[: found.end()] if found else ""
        document = _loads("\n" * title.count("\n") + text[len(title) :].rstrip(_AROUND))
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
    records = document.get("log_history") if isinstance(document, dict) else document
    if not isinstance(records, list):
        raise ValueError("the JSON is neither a list of records nor has one as 'log_history'")
    columns = Columns()
    for row, record in enumerate(records, 1):
        if isinstance(record, list) and len(record) == 3:
            record = dict(zip(["wall_time", "step", "value"], record, strict=True))
        if not isinstance(record, dict):
            raise ValueError(f"record {row} of the JSON is not an object")
        _add(columns, row, record)
    return columns


def read_json_lines(lines: Iterable[str]) -> Columns:
    columns = Columns()
    broken: tuple[int, str, str] | None = None
    for number, line in enumerate(lines, 1):
        if not line.lstrip().startswith("{"):
            continue  # A title, or something else that the job printed.
        if broken is not None:
            raise ValueError(f"line {broken[0]} is not valid JSON: {broken[2]}")
        try:
            _add(columns, number, _loads(line))
        except json.JSONDecodeError as error:
            broken = number, line, error.msg
    if broken is not None:
        warn_torn(*broken[:2])
    return columns


def _loads(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError(f"the JSON is nested more than {MAX_NESTING} deep") from None


_DECODER = json.JSONDecoder(parse_int=float)


def _add(columns: Columns, row: int, record: dict[str, Any]) -> None:
    if "train_runtime" in record:
        return  # The summary that ends a transformers run: its train_loss is the whole run's mean.
    for name, value in _flattened(record, "", 1):
        if type(value) is float:
            columns[name].add(row, value)
        elif isinstance(value, str) and not is_missing(value):
            number = plain_number(value)
            if number is not None and (math.isfinite(number) or value.casefold() in _NON_FINITE):
                columns[name].add(row, number)
            else:
                columns[name].add_word(row, value)


def _flattened(record: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MAX_NESTING:
        raise ValueError(f"the JSON is nested more than {MAX_NESTING} deep")
    for key, value in record.items():
        if type(value) is dict:
            yield from _flattened(value, f"{prefix}{key}/", depth + 1)
        else:  # A list of one, as get_last_lr() returns, is its number.
            yield prefix + key, value[0] if type(value) is list and len(value) == 1 else value
