"""paceline's own messages in what a run printed. They look like training lines, and are none.

`_driver/hooks/events.py` words them. Those that restored weights are kept as decisions.
"""

import collections
import math
import re

import numpy as np

from paceline.logs._readers.columns import Columns

_EVENT_KINDS = "anneal|cut|deadline|nonfinite|peak|pin|plateau|rewarm|rollback|scale|shift|stop"
_METRIC = r"[^\r\n]{1,200}?"  # The bound keeps the search linear on a long line.
_EVENT_DETAILS = (
    rf" \({_METRIC} = | \(found |, rate \S{{1,20}} -> |, back to the weights |, going back "
)
_NOTICES = "updates dropped in all|trying weights from before"
_NUMBER = r"-?(?:nan|inf|\d{1,9}(?:\.\d{1,9})?(?:e[-+]\d{1,3})?)"

# A message need not begin its line, since it may follow a progress bar. Only those that have a
# number after their step are matched.
_MESSAGE = re.compile(rf"step \d+: (?:(?:{_EVENT_KINDS})(?:{_EVENT_DETAILS})|{_NOTICES})[^\r\n]*")
_RESTORATION = re.compile(
    r"step (?P<step>\d{1,16}): (?P<kind>rollback|stop)"
    rf"(?: \((?P<metric>{_METRIC}) = (?P<value>{_NUMBER})\))?"
    r", back to the weights after (?P<back_to>\d{1,16}) updates"
    r"(?:, which undoes (?P<undone>\d{1,16}))?"
    rf"(?:, rate {_NUMBER} -> (?P<new_rate>{_NUMBER}))?"
)


def without_own_messages(text: str) -> str:
    """The text with those messages taken out. Each line keeps its number."""
    return _MESSAGE.sub("", text)


def add_restorations(columns: Columns, text: str) -> None:
    """Add the printed rollbacks to the columns, under the names that a trainer's log gives them."""
    added = collections.defaultdict(list)
    for line, message in _find_restorations(text):
        name = f"paceline/{message['kind']}"
        if not _is_logged_later(columns, name, line):
            for suffix, value in _details_of(message).items():
                added[name + suffix].append((line, float(message["step"]), value))
    for name, entries in added.items():
        lines, steps, values = np.array(entries).T
        column = columns[name]
        column.extend(lines, values)
        column.steps = np.append([] if column.steps is None else column.steps, steps)


def _find_restorations(text: str) -> list[tuple[int, re.Match[str]]]:
    """Return each with its line's number. Several ranks may print one, and the last counts."""
    latest = {}
    line = 1
    position = 0
    for message in _RESTORATION.finditer(text):
        line += text.count("\n", position, message.start())
        position = message.start()
        latest[message["kind"], message["step"]] = line, message
    return sorted(latest.values(), key=lambda found: found[0])


def _is_logged_later(columns: Columns, name: str, line: int) -> bool:
    """transformers prints a decision again, with its next loss."""
    return name in columns and bool(np.any(columns[name].arrays()[0][-1:] >= line))


def _details_of(message: re.Match[str]) -> dict[str, float]:
    """Return its numbers, by the endings of their names."""
    details = {"": float(message["new_rate"] or math.nan)}
    for detail in "step", "back_to", "undone":
        if message[detail] is not None:
            details[f"_{detail}"] = float(message[detail])
    if message["metric"] is not None:
        details[f"_{message['metric']}"] = float(message["value"])
    return details
