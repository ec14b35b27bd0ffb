"""Finding where a run stopped, from its CSV log."""

import os

from paceline._support.text import inert, listing
from paceline.logs._names import epochs_among, rates_among
from paceline.logs._readers.formats import read_table, text_in
from paceline.logs._readers.lines import tidied, warn_torn


def last_logged(path: str | os.PathLike[str]) -> tuple[int, float]:
    """The epoch and the rate in a CSV log's last whole row, which is one that ends in a newline.

    >>> with CsvLog("log.csv", ["epoch", "lr"]) as log:
    ...     log.write(epoch=1, lr=0.1)
    >>> last_logged("log.csv")
    (1, 0.1)
    """
    shown = inert(path, 200)
    try:
        with open(path, "rb") as file:
            whole, newline, tail = tidied(text_in(file)).rpartition("\n")
        if tail.strip():
            warn_torn(whole.count("\n") + len(newline) + 1, tail)
        columns = read_table(whole + newline, lambda done: None).numeric()
    except ValueError as error:
        raise ValueError(f"{shown} has no whole row to resume from: {error}") from None
    ends = {name: int(column.arrays()[0].max(initial=0)) for name, column in columns.items()}
    last_row = max(ends.values(), default=0)
    found = []
    for what, names in ("epoch", epochs_among(columns)), ("rate", rates_among(columns)):
        if len(names) == 1 and columns[names[0]].trouble:
            raise ValueError(f"{shown}: {columns[names[0]].trouble}")
        if len(names) != 1 or ends[names[0]] != last_row:
            filled = listing(name for name in columns if ends[name] == last_row)
            raise ValueError(
                f"{shown}: line {last_row}, its last whole row, does not have exactly one {what}. "
                f"It has: {filled}"
            )
        found.append(float(columns[names[0]].arrays()[1][-1]))
    if not found[0].is_integer():
        raise ValueError(f"{shown}: line {last_row} has the epoch {found[0]}, not a whole one")
    return int(found[0]), found[1]
