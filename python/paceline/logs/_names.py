"""Recognising the step, the training loss, the validation metrics and the rate by their names."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

# Most telling first. Names are compared without their case and punctuation.
_STEPS = (
    *("globalstep", "trainerglobalstep", "trainglobalstep", "numupdates", "step", "steps"),
    *("trainstep", "iteration", "iter", "iters", "iterations", "it", "s"),
)
_EPOCHS = ("epoch", "epochnum", "epochs", "ep")
_LOSSES = (
    *("trainlossstep", "lossstep", "batchloss"),
    *("trainloss", "trainingloss", "losstrain", "trl", "traintotalloss"),
    *("loss", "totalloss", "losstotalloss", "losstotal", "lmloss", "trainlmloss"),
    *("totalcost", "cost"),
)
# Their text says whether a row is of validation, or what its `value` is.
PHASE_KEYS = ("mode", "split", "phase", "stage", "set")
NAME_KEYS = ("tag", "key", "metric", "name", "variable")
_RATES = ("learningrate", "lr", "trainlr", "trainlearningrate")
_RATE = re.compile(r"(^|[^a-z])(lr|learning.?rate)($|[^a-z])(?!.*_m(in|ax)$)")
_HELD_OUT = re.compile(
    r"(^|[^a-z])((val(id(ation|ate|ating)?)?|eval(uation|uate|uating)?|test(ing)?|dev)"
    r"($|[^a-z]|loss|acc|err)|tel$)"
)
_DERIVED = re.compile(r"__m(in|ax)$|scale|weight$|(^|[^a-z])best")
# Clocks, counts and speeds: they are logged beside the metrics, and say nothing of the model.
_BOOKKEEPING = re.compile(
    r"(^|[^a-z])((run|wall)?time(stamp)?|eta|elapsed|duration|sec(ond)?s?|ms|mem(ory)?|[twu]ps|mfu"
    r"|num|count|index|idx|batch(es)?|samples|tokens|updates?|steps?|iter(ation)?s?|epochs?|rank"
    r"|data$)($|[^a-z])"
)
_COPY = re.compile(r" \(\d+\)$")
_DECISION = re.compile(r"(.*/|)paceline/([a-z]+)(?:/(.+))?")


class DecisionKey(NamedTuple):
    """The parts of a name such as `train/paceline/cut/eval_loss`."""

    prefix: str
    kind: str
    detail: str  # "step", "back_to" or a metric's name. Empty for the new rate.


def decision_key(name: str) -> DecisionKey | None:
    """None unless an adapter logged it for a decision. Such a series is no metric and no rate."""
    found = _DECISION.fullmatch(name) if "paceline/" in name else None
    return None if found is None else DecisionKey(*found.groups(""))


@functools.lru_cache(4096)
def bare(name: str) -> str:
    """In lower case, without punctuation, and without the run's name, which W&B puts in front."""
    return re.sub(r"[\W_]", "", name.rpartition(" - ")[2].casefold())


def _named(names: Iterable[str], known: tuple[str, ...]) -> list[str]:
    found = [name for name in names if bare(name) in known]
    return sorted(found, key=lambda name: known.index(bare(name)))


def epochs_among(names: Iterable[str]) -> list[str]:
    return _named(names, _EPOCHS)


def counters_among(names: Iterable[str]) -> list[str]:
    """The names that can give the step, best first."""
    return _named(names, _STEPS + _EPOCHS)


def is_held_out(name: str) -> bool:
    """Whether it speaks of validation or test data."""
    return _HELD_OUT.search(_words(name)) is not None and not decision_key(name)


def is_loss(name: str) -> bool:
    """llm.c calls its test loss `tel`."""
    return "loss" in name.casefold() or bare(name) == "tel"


def losses_among(counts: Mapping[str, int]) -> list[str]:
    """The likeliest names for the training loss, given each series' length. One is a clear answer.

    A mean over an epoch or over the run often has the more telling name, so length comes first.
    """
    counts = {name: count for name, count in counts.items() if not decision_key(name)}
    training = [
        name
        for name in counts
        if not (is_held_out(name) or _DERIVED.search(_words(name)) or _COPY.search(name))
    ]
    likely = [name for name in training if "loss" in name.casefold() or bare(name) in _LOSSES]
    known = _named(likely, _LOSSES) or [name for name in likely if bare(_leaf(name)) in _LOSSES]
    most = max((counts[name] for name in known or likely), default=0)
    longest = [name for name in known or likely if 4 * counts[name] >= 3 * most]
    if known:
        spelled = bare if bare(longest[0]) in _LOSSES else lambda name: bare(_leaf(name))
        return [name for name in longest if spelled(name) == spelled(longest[0])]
    if longest or (longest := _unnamed(training)):
        return longest
    is_alone = len(counts) == 1 and not rates_among(training) and not counters_among(training)
    return [name for name in training if is_alone and not _BOOKKEEPING.search(_words(name))]


def validation_among(names: Iterable[str]) -> list[str]:
    """The metrics of held-out data: those of validation before those of a test, losses first."""
    metrics = [
        name
        for name in names
        if is_held_out(name)
        and not (_RATE.search(_words(name)) or _DERIVED.search(_words(name)))
        and ("loss" in name.casefold() or not _is_bookkeeping(name))
    ]
    return sorted(metrics, key=lambda n: ("test" in n.casefold(), "loss" not in n.casefold()))


def rates_among(names: Iterable[str]) -> list[str]:
    """The likeliest names for the learning rate."""
    names = [name for name in names if not (_COPY.search(name) or decision_key(name))]
    partial = [name for name in names if _RATE.search(name.casefold()) and not is_held_out(name)]
    return _named(names, _RATES) or partial or _named(names, ("rate",)) or _unnamed(names)


def _is_bookkeeping(name: str) -> bool:
    """In `val_acc_epoch` and `epoch_accuracy`, the counter says only how often it was logged."""
    return _BOOKKEEPING.search(re.sub(r"_(epoch|step)$|epoch_", "", _words(name))) is not None


def _words(name: str) -> str:
    """In lower case, with `valLoss` as two words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).casefold()


def _leaf(name: str) -> str:
    return name.rpartition("/")[2]


def _unnamed(names: list[str]) -> list[str]:
    """A bare column, or a TensorBoard export, does not say what it holds."""
    return _named(names, ("value",))
