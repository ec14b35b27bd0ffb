"""What the numbers on a printed line are called, judged by the text between them."""

import functools
import re
from typing import Literal, NamedTuple

from paceline.logs._names import (
    counters_among,
    epochs_among,
    is_held_out,
    rates_among,
    simplify_name,
)

# Splitting at this gives a line's text and its numbers in turn, with None for a date or a time.
NUMBERS = re.compile(
    r"""(?=[-+.\dnNiI])(?<![\w.@])(?<![^\W\d]-)(?:
        \d{4}[-/]\d\d[-/]\d\d(?:[T_-][\d:.-]+)? | \d\d/\d\d(?:/\d{2,4})?(?=\ \d\d:)
      | \d+(?::\d\d)+(?:[.,]\d+)? | \d+(?:\.\d+){2,}
      | ([-+]?(?:(?:\d+(?:,\d+)*(?:\.\d+)?|\.\d+)(?:\.?[eE][-+]?\d+|[kKM](?!\w))?
                |(?<!of\ )(?i:nan|inf(?:inity)?)(?![\w:=/-])))
    )""",
    re.VERBOSE,
)
_MAX_PHRASE = 200
_MAX_WORDS = 6
_LEAD_IN = re.compile(
    r"""(?P<aside>\ ?\([^()]{1,30}\))?["']?
        (?:\s*(?P<sign>[:=])\s*["']?(?:tensor\(|array\(|np\.float\d+\()?|\ is\ |\s*)
        (?P<bracket>[\[(]\s*)?\#?$""",
    re.VERBOSE,
)
_BREAK = re.compile(r"[^\w/.@+ -]|  | [-+/.@]+ |\.+ |\b(?:INFO|DEBUG|WARNING)\b")
_UNIT = re.compile(
    r"^(?:[a-zA-Zµ%/]+| (?:[mµun]?s|secs?|seconds|min|[KMG]i?B|\w+/s(?:ec)?)(?= \w))"
)
_PHASE = re.compile(r"(?<![\w./-])[A-Za-z]+(?![\w/-]|\.\w)")
_HEADING = re.compile(r"\W{0,40}([A-Za-z]+)[A-Za-z ]{0,20}:")
_WORDED = re.compile(r"(\w+) ?[:=] ?([^\s,|]+)")
_LOOSE_ENDS = {"from", "to", "at", "of", "in", "on", "by", "for", "with", "after", "than", "and"}
_LOOSE_ENDS |= {"every", "line", "lineno"}
_SOURCE_LINE = re.compile(r"\| [\w.]+:[\w<>]+:$")  # As loguru prints it: "module:function:".
_NOT_A_COUNT = {"per", "of", "every", "each", "max", "best", "last", "save", "warmup", "decay"}
_BATCHES = {"batch", "batchidx", "batchid", "minibatch"}

Role = Literal["step", "epoch", "batch", "total", "epochs"]


class Fields(NamedTuple):
    """The shape of a line. Each int is the place of a number among those on the line."""

    values: tuple[tuple[str, int], ...]
    # `total` is what a step or a batch is counted out of, and `epochs` what an epoch is.
    counters: tuple[tuple[Role, int], ...]
    label: str  # With the roles of the counters, this tells one kind of line from another.
    is_held_out: bool
    shows_means: bool  # Whether its values are running means over an evaluation's batches.
    worded: tuple[tuple[str, str], ...]  # Names that are followed by a word, and that word.


class _Phrase(NamedTuple):
    name: str
    counter: str  # The word that makes it a step, an epoch or a batch, if there is one.
    rest: str  # The text before the name, and any aside after it.


def fields_of(texts: tuple[str, ...], is_number: list[bool], phase: str = "") -> Fields:
    """`texts[i]` stands before number i. After a word such as "validation", names get a prefix."""
    values: list[tuple[str, int]] = []
    counters: dict[str, tuple[int, str]] = {}
    fractions: list[int] = []
    for i, text in enumerate(texts[:-1]):
        if i and _is_over(text):
            continue
        phrase = _phrase_of(text[-_MAX_PHRASE:], follows_number=i > 0)
        if phrase.name.casefold() == "train" and _is_over("".join(texts[i + 2 : i + 3])):
            phrase = phrase._replace(counter="epoch")  # "Train: 3 [50/1251]"
        is_fraction = i + 1 < len(is_number) and _is_over(texts[i + 1])
        is_place = is_fraction and (not phrase.name or not values)
        opens = (
            phrase.counter or is_place or (" " in phrase.name and not rates_among([phrase.name]))
        )
        phase = _phase_after(phrase.rest + " " + (phrase.name if opens else ""), phase)
        if not is_number[i]:
            continue
        if phrase.counter:
            # A word with a digit is a host or a job, which changes at a restart.
            words = (word for word in phrase.name.casefold().split() if not re.search(r"\d", word))
            counters.setdefault(phrase.counter, (i, " ".join(words)))
        elif is_place:
            fractions.append(i)
        elif phrase.name:
            is_marked = not phase or is_held_out(phrase.name) or rates_among([phrase.name])
            values.append((phrase.name if is_marked else f"{phase}/{phrase.name}", i))
    roles, label = _roles_of(counters, fractions, texts)
    # "Test: [1/2] Loss 3.6 (3.3)" has the batch's value, and then the mean so far.
    means = {i for _, i in values if phase and "total" in roles and _is_bracketed(texts, i + 1)}
    values = [(name, i + (i in means)) for name, i in values]
    return Fields(
        tuple(values),
        tuple(roles.items()),
        label if roles else "".join(name for name, _ in values[:1]),
        bool(phase) and all(is_held_out(name) or rates_among([name]) for name, _ in values),
        bool(means),
        tuple(pair for text in texts for pair in _WORDED.findall(text[:_MAX_PHRASE]) if roles),
    )


def phase_announced_by(line: str) -> str:
    """A heading such as "Test error:" speaks for the line below it."""
    heading = _HEADING.match(line)
    return _phase_after(heading[1], "") if heading else ""


def _is_bracketed(texts: tuple[str, ...], place: int) -> bool:
    return texts[place].strip() == "(" and "".join(texts[place + 1 : place + 2])[:1] == ")"


def _is_over(text: str) -> bool:
    return text.strip() in ("/", "of")


@functools.lru_cache(4096)
def _phrase_of(text: str, *, follows_number: bool) -> _Phrase:
    text = _UNIT.sub("", text) if follows_number else text
    text = text.replace("'s ", " ")  # "valid_1's auc"
    lead_in = _LEAD_IN.search(text)
    assert lead_in is not None
    before, aside = text[: lead_in.start()], lead_in["aside"] or ""
    name = _BREAK.split(before)[-1].lstrip(" -+/.@")
    name = " ".join(name.split()[-_MAX_WORDS:])
    words = name.casefold().split()
    rest = before[: len(before) - len(name)] + aside
    is_source = _SOURCE_LINE.search(text) or re.search(r"\.(py|cc|cpp)$|[-/.]$", name)
    if not words or words[-1] in _LOOSE_ENDS or is_source:
        return _Phrase("", "", text)
    if counter := _counter_in(words) if not aside or _PHASE.search(aside) else "":
        return _Phrase(name, counter, rest)
    if text.endswith("#") or (not lead_in["sign"] and text.endswith((" [", " ("))):
        return _Phrase("", "", text)
    return _Phrase(name + aside, "", rest)


def _counter_in(words: list[str]) -> str:
    """In "validation loss at iteration", but not in "time per iteration" or "skipped steps"."""
    whole, last = simplify_name("".join(words)), simplify_name(words[-1])
    if counters_among([whole]) or whole in _BATCHES:
        return whole
    is_counter = last in ("step", "iter", "iteration", "epoch", "batch", "globalstep")
    return last if is_counter and not _NOT_A_COUNT.intersection(words[-2:-1]) else ""


@functools.lru_cache(4096)
def _phase_after(text: str, phase: str) -> str:
    # PaddleOCR reports an evaluation as its "cur metric".
    for word in _PHASE.findall(text.casefold().replace("cur metric", "val")):
        if word in ("train", "training"):
            phase = ""
        elif word.startswith(("val", "eval", "test")) and is_held_out(word):
            phase = "test" if word.startswith("test") else "val"
    return phase


def _roles_of(
    counters: dict[str, tuple[int, str]], fractions: list[int], texts: tuple[str, ...]
) -> tuple[dict[Role, int], str]:
    """Also gives the words that introduce the best counter."""
    epochs = epochs_among(counters)
    named: dict[Role, list[str]] = {
        "step": [name for name in counters_among(counters) if name not in epochs],
        "batch": [name for name in counters if name in _BATCHES],
        "epoch": epochs,
    }
    roles = {role: counters[names[0]][0] for role, names in named.items() if names}
    label = next((counters[names[0]][1] for names in named.values() if names), "")
    if len(texts) > 2 and not roles and [text.strip()[:1] for text in texts[:3]] == ["[", ",", "]"]:
        roles = {"epoch": 0, "batch": 1}
    if not roles and "".join(texts[:2]).lstrip().startswith("[]\t"):  # A boosting round.
        roles = {"step": 0}
    if len(fractions) > 1 and not roles:  # "[3/25][50/1583]"
        roles["epoch"] = fractions.pop(0)
    if fractions and "step" not in roles:
        roles.setdefault("batch", fractions[0])
    counts: dict[Role, int | None] = {
        "total": roles.get("step", roles.get("batch")),
        "epochs": roles.get("epoch"),
    }
    for role, place in counts.items():
        if place is not None and place + 2 < len(texts) and _is_over(texts[place + 1]):
            roles[role] = place + 1
    return roles, label + "/" * bool(fractions)
