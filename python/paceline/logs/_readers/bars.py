"""Progress bars, which print a line again each time that they are drawn."""

import re
from typing import Literal, NamedTuple

_TQDM = re.compile(
    r"(?:\d{1,3}%\|[^|]{0,400}\|\s*(?P<done>[\d.]+[kM]?)/(?P<total>[\d.]+[kM]?)"
    r"|(?<![\w.])(?P<count>\d+)[a-z]{1,8})"
    r" ?\[\d[\d:]*(?:<[^,\]]*)?,[^,\]]*(?:, ?(?P<values>(?:[^\[\]]|\[[^\[\]]*\])*))?\]"
)
_KERAS = re.compile(
    r" *(?P<done>\d{1,18})/(?P<total>\d+|Unknown) (?:\[[=>.]+\]|[^\x00-\x7f]\S{9,}|-? ?\d+m?s\b)"
)


_TIME_LEFT = re.compile(r"ETA: \S+")


class Drawing(NamedTuple):
    text: str  # Without the bar itself.
    # A "latest" value is that of one step. A "mean" runs over an epoch, so only its last counts.
    # A bar with no values shows only a "count".
    shows: Literal["latest", "mean", "count", None] = None
    done: int = 0  # Of a count such as 1.2k, only its being 0 or not is kept.
    total: str = ""
    values: str = ""


def drawings_in(line: str) -> list[Drawing] | None:
    """None if the line has no bar. What is printed after one, with no newline, is set apart."""
    if "/" not in line:
        return None
    if bar := _KERAS.match(line):
        values = _TIME_LEFT.sub("", line[bar.end() :])
        return [Drawing(" |" + values, "mean", int(bar["done"]), bar["total"])]
    if ("/s" not in line and "s/" not in line) or not (bar := _TQDM.search(line, 0, 2000)):
        return None
    title, values, after = line[: bar.start()].rstrip(": "), bar["values"], line[bar.end() :]
    done = int(re.sub(r"\D", "", bar["done"] or bar["count"])[:18] or 0)
    if not values and not re.search(r"\d\.\d", title):
        if not title.strip() and f"{bar['done']}{bar['total']}".isdecimal():
            return [Drawing("", "count", done, bar["total"]), Drawing(after)]
        return [Drawing(title if "epoch" in title.casefold() else ""), Drawing(after)]
    place = f"batch {bar['count']}" if bar["count"] else f"[{bar['done']}/{bar['total']}]"
    text = f"{place} | {title} | {values or ''} |"
    return [Drawing(text, "latest", done, bar["total"] or "", values or ""), Drawing(after)]
