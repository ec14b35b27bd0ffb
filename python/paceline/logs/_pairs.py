"""Lines of `key:value` or `key=value` text."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable

from paceline._text import inert
from paceline.logs._columns import Columns
from paceline.logs._lines import looks_cut, warn_torn
from paceline.logs._numbers import plain_number

_PAIR = re.compile(
    r"""(?<![\w/.@-])
    (?P<key>(?:(?:train(?:ing)?|val(?:id(?:ation)?)?|eval|test|total|global|learning)\ )?
            [a-z_][\w/.@-]{0,200})
    (?:['"]?\ {0,20}[:=]\s{0,20}
       |(?:(?<=\bstep)|(?<=\biter)|(?<=\bepoch)|(?<=\biteration))\ {1,20}(?=\d))  # "step 5"
    # The value is not consumed: in "INFO: loss: 1", it is also the next key.
    (?=['"]?(?:tensor\()?(?P<value>[-+.\w]{1,400}(?::\d+|,\d+)?))""",
    re.IGNORECASE | re.VERBOSE,
)
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


def pairs_in(line: str) -> list[tuple[str, str]]:
    return _PAIR.findall(_COLOURS.sub("", line) if "\x1b" in line else line)


def read_pairs(lines: Iterable[str]) -> Columns:
    columns = Columns()
    recent: defaultdict[str, deque[str]] = defaultdict(lambda: deque(maxlen=20))
    shapes: set[tuple[str, ...]] = set()  # The lists of keys that whole lines have had.
    for number, line in enumerate(lines, 1):
        pairs = pairs_in(line)
        keys = tuple(key for key, _ in pairs)
        if not line.endswith("\n") and _is_torn(line, pairs, shapes, recent):
            warn_torn(number, line)
            break
        if len(shapes) < 1000:
            shapes.add(keys)
        for key, text in pairs:
            column = columns[key]
            if (value := _to_number(text, number)) is None:
                column.add_word(number, text)
            elif not column.rows or column.rows[-1] != number:
                column.add(number, value)
                recent[key].append(text)
            elif value != column.values[-1]:
                raise ValueError(f"line {number} gives {inert(key)!r} two different values")
    for key, texts in recent.items():
        columns[key].note_spellings(texts)
    return columns


def _to_number(text: str, line: int) -> float | None:
    if (number := plain_number(text)) is not None:
        return number
    if re.fullmatch(r"[-+]?\d+,\d+", text):
        raise ValueError(
            f"line {line}: {text[:40]!r} is ambiguous: it may be decimals, thousands or a list"
        )
    return _to_number(text[:-1], line) if re.fullmatch(r".*\d\.", text) else None


def _is_torn(
    line: str,
    pairs: list[tuple[str, str]],
    shapes: set[tuple[str, ...]],
    recent: dict[str, deque[str]],
) -> bool:
    keys = tuple(key for key, _ in pairs)
    if not keys:
        return False
    if keys not in shapes:
        return any(shape[: len(keys)] == keys for shape in shapes)
    key, text = pairs[-1]
    return line.endswith(text) and looks_cut(text, list(recent.get(key, [])))
