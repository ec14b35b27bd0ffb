"""Numbers whose names are on a line above them, or beside them in a box."""

import re

from paceline.logs._names import counters_among, is_loss, is_metric

_BAR = re.compile(r": +\d+%")
_HAS_NUMBER = re.compile(r"(?<![^\s|:=\[(])[-+.]?\d")
_GAP = re.compile(r"[\s|]{2,}|[\t|]")
_CELL = re.compile(r"[-+.]?\d|nan$|inf$", re.IGNORECASE)
_BOXED = re.compile(r"\| +(?:(\w+/) +\| +|([A-Za-z][\w/]*) +\| +([-+.\de]+|nan) +)\|$")


class Headings:
    """Is shown each line in turn, and remembers the latest names."""

    def __init__(self) -> None:
        self._names: dict[bool, list[str]] = {}  # By whether they head an evaluation.
        self._box: list[str] = []
        self._section = ""

    def named(self, line: str) -> str | None:
        """A row with a name put before each of its numbers. None for any other line."""
        if boxed := _BOXED.match(line):  # As stable-baselines3 prints. A box becomes one row.
            self._section = boxed[1] or self._section
            self._box += [f"{self._section}{boxed[2]}: {boxed[3]}"] if boxed[2] else []
            return ""
        if self._box and not line.startswith("|"):
            row, self._box, self._section = " | ".join(self._box), [], ""
            return row
        if "%" in line:
            line = _BAR.split(line, 1)[0]
        if not _HAS_NUMBER.search(line):
            self._note(_GAP.split(line.strip(" \t|")))
            return None
        if not self._names or not (cells := line.replace("|", " ").split()):
            return None
        is_evaluation = cells[0] == "all"  # Of the classes. The other rows are of one each.
        names, cells = self._names.get(is_evaluation, []), cells[is_evaluation:]
        if len(names) != len(cells) or not all(map(_CELL.match, cells)):
            return None
        return "val | " * is_evaluation + " | ".join(map("{}: {}".format, names, cells))

    def _note(self, names: list[str]) -> None:
        if not 1 < len(names) < 100 or not all(re.match(r"[A-Za-z][^:=]*$", n) for n in names):
            return
        if any(map(is_loss, names)) or counters_among(names):
            self._names[False] = names
        elif any(map(is_metric, names)):
            self._names[True] = [re.sub(r"\w*\(|\)", "", name) for name in names[1:]]
