"""paceline's own messages in what a run printed. They look like training lines, and are none.

`_driver/hooks/events.py` words them. Those of a decision are kept, as a trainer would log it.
"""

import collections
import math
import re

import numpy as np

from paceline.logs._names import decision_key
from paceline.logs._readers.columns import Columns

_DECISION_KINDS = "anneal|cut|deadline|peak|pin|rewarm|rollback|scale|shift|stop"
_EVENT_KINDS = f"{_DECISION_KINDS}|nonfinite|plateau"
_METRIC = r"[^\r\n]{1,200}?"  # The bound keeps the search linear on a long line.
_EVENT_DETAILS = (
    rf" \({_METRIC} = | \(found |, rate \S{{1,20}} -> |, back to the weights |, going back "
)
_NOTICES = "updates dropped in all|trying weights from before"
_NUMBER = r"-?(?:nan|inf|\d{1,9}(?:\.\d{1,9})?(?:e[-+]\d{1,3})?)"

# A message need not begin its line, since it may follow a progress bar. Only those that have a
# number after their step are matched.
_MESSAGE = re.compile(rf"step \d+: (?:(?:{_EVENT_KINDS})(?:{_EVENT_DETAILS})|{_NOTICES})[^\r\n]*")
_DECISION = re.compile(
    rf"step (?P<step>\d{{1,16}}): (?P<kind>{_DECISION_KINDS})"
    rf"(?: \((?:found {_NUMBER}|(?P<metric>{_METRIC}) = (?P<value>{_NUMBER}))\))?"
    r"(?:, going back to older weights does not help now)?"
    r"(?:, back to the weights after (?P<back_to>\d{1,16}) updates)?"
    r"(?:, which undoes (?P<undone>\d{1,16}) steps)?"
    rf"(?:, rate {_NUMBER} -> (?P<new_rate>{_NUMBER}))?"
    r"(?=[ \t]*(?:\x1b|$))",  # The line ends here, but for a code that ends its colour.
    re.MULTILINE,
)


def without_own_messages(text: str) -> str:
    """The text with those messages taken out. Each line keeps its number."""
    return _MESSAGE.sub("", text)


def add_decisions(columns: Columns, text: str, loss_name: str) -> None:
    """Add the printed decisions to the columns.

    A message gives its own step. In a log that counts epochs, it belongs to that of the next loss.
    """
    loss = columns.get(loss_name)
    if loss is None or loss.steps is None or len(loss) == 0:
        return
    loss_lines, _ = loss.arrays()
    entries = collections.defaultdict(list)
    for line, message in _find_decisions(text):
        place = float(message["step"])
        if loss.unit == "epochs":
            next_loss = np.searchsorted(loss_lines, line)
            place = loss.steps[next_loss] if next_loss < len(loss_lines) else loss.steps[-1] + 1
        for ending, value in _details_of(message).items():
            entries[f"paceline/{message['kind']}{ending}"].append((line, place, value))

    for name in list(columns):  # transformers prints a decision again, with its next loss.
        key = decision_key(name)
        if key is not None and f"paceline/{key.kind}" in entries:
            del columns[name]
    for name, rows in entries.items():
        lines, places, values = np.array(rows).T
        column = columns[name]
        column.extend(lines, values)
        column.steps = places
        column.unit = "epochs" if loss.unit == "epochs" else "steps"


def _find_decisions(text: str) -> list[tuple[int, re.Match[str]]]:
    """Return each with its line's number. Several ranks may print one, and the last counts."""
    latest = {}
    line = 1
    position = 0
    for message in _DECISION.finditer(text):
        line += text.count("\n", position, message.start())
        position = message.start()
        latest[message["kind"], message["step"]] = line, message
    return sorted(latest.values(), key=lambda found: found[0])


def _details_of(message: re.Match[str]) -> dict[str, float]:
    """Return its numbers, by the endings of their names."""
    details = {"": float(message["new_rate"] or math.nan)}
    for detail in "step", "back_to", "undone":
        if message[detail] is not None:
            details[f"_{detail}"] = float(message[detail])
    if message["metric"] is not None:
        details[f"_{message['metric']}"] = float(message["value"])
    return details
