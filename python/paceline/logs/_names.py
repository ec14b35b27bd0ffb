"""What names mean: the step, the training loss, the reward, the validation metrics and the rate.

Which way a metric improves is in the core's metric_names.cpp, which the rules share.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from paceline import _core


def _any_word(words: str) -> re.Pattern[str]:
    """To search the result of `_words` with."""
    return re.compile(f"(?<![a-z])({'|'.join(words.split())})(?![a-z])")


# Whole names, most telling first. They are compared without their case and punctuation.
_STEPS = (
    *("globalstep", "trainerglobalstep", "trainglobalstep", "currentsteps", "numupdates"),
    *("timetotaltimesteps", "totaltimesteps", "step", "episode", "timesteps", "steps"),
    *("trainstep", "iteration", "iter", "iters", "iterations", "it", "s"),
)
_EPOCHS = ("epoch", "epochnum", "epochs", "ep")
_LOSSES = (
    *("trainlossstep", "lossstep", "batchloss"),
    *("trainloss", "trainingloss", "losstrain", "trl", "traintotalloss", "trainlosstotal"),
    *("loss", "totalloss", "losstotalloss", "losstotal", "lossall", "lmloss", "trainlmloss"),
    *("totalcost", "cost", "损失"),
)
_RATES = ("learningrate", "lr", "trainlr", "trainlearningrate", "学习率")
# Their text says whether a row is of validation, or what its `value` is.
PHASE_KEYS = ("mode", "split", "phase", "stage", "set")
NAME_KEYS = ("tag", "key", "metric", "name", "variable")

_LOSS = re.compile(r"loss(?!less|ar|y)|(?<![a-z])(nll|xent|cross.?entropy)(?![a-z])|^tel$")
_ERROR = _any_word(
    r"err\w* r?mse\w? ma[ep]e? smape l[12] ce bce [wc]er eer ppl perplexity bp[bcd] kl fid lpips "
    r"brier distance"
)
_RATE = re.compile(r"(^|[^a-z])(lr|learning.?rate)($|[^a-z])(?!.*_m(in|ax)$)")
# llm.c calls its test loss `tel`, and Ultralytics puts its evaluation under `metrics/`.
_HELD_OUT = re.compile(
    r"(^|[^a-z])(val(i|id|idation|idate|idating)?|eval(uation|uate|uating)?|test(ing)?|dev)"
    r"($|[^a-z]|loss|acc|err)|^tel$|^metrics/(?!train)"
)
_DERIVED = re.compile(r"__m(in|ax)$|scale|weights?$|(^|[^a-z])best")
_HALF_A_METRIC = _any_word("precision recall sensitivity specificity p r")
_REWARD = _any_word(r"rewards? rew eprewmean (?<=[_ ])returns? returns?(?=[_ ])")
# All that may stand beside it in the name of the whole reward, and not of a part or a spread.
_BESIDE_REWARD = _any_word(
    r"mean avg average total running ep episod\w+ train\w* val\w* eval\w* test rlhf"
)
# Losses that do not add up: means of one loss, or those of opponents, actors and critics.
_NOT_A_PART = _any_word(
    r"avg average mean running smooth(ed)? ema min max std epoch step batch d g gen\w* dis\w* "
    r"real fake actor critic policy value pg q\w?"
)
# Clocks, counts and speeds: they are logged beside the metrics, and say nothing of the model.
_BOOKKEEPING = _any_word(
    r"(run|wall)?time(stamp)? eta elapsed duration sec(ond)?s? ms dt mem(ory)? [ftwu]ps mfu num "
    r"count index idx batch(es)? samples tokens updates? steps? iter(ation)?s? epochs? rank data$"
)
_COPY = re.compile(r" \(\d+\)$")
_DECISION = re.compile(r"(.*/|)paceline/([a-z]+)(?:_(.+))?")


class DecisionKey(NamedTuple):
    """The parts of a name such as `train/paceline/cut_eval_loss`."""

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


def epochs_among(names: Iterable[str]) -> list[str]:
    return _named(names, _EPOCHS)


def counters_among(names: Iterable[str]) -> list[str]:
    """The names that can give the step, best first."""
    return _named(names, _STEPS + _EPOCHS)


def higher_is_better(name: str) -> bool:
    return _core.higher_is_better(name.encode(errors="replace").decode())


def is_held_out(name: str) -> bool:
    """Whether it speaks of validation or test data."""
    return _HELD_OUT.search(_words(name)) is not None and not decision_key(name)


def is_loss(name: str) -> bool:
    words = _words(name)
    return bool(_LOSS.search(words) or bare(name) in _LOSSES) and not _DERIVED.search(words)


def is_metric(name: str) -> bool:
    """Whether it says which way is better. Only then is there a best value."""
    is_known = is_loss(name) or _ERROR.search(_words(name)) or higher_is_better(name)
    return bool(is_known) and _is_own(name)


def losses_among(counts: Mapping[str, int]) -> list[str]:
    """The likeliest names for the training loss, given each series' length. One is a clear answer.

    A mean over an epoch or over the run often has the more telling name, so length comes first.
    """
    likely = [name for name in counts if is_loss(name) and _is_own(name) and not is_held_out(name)]
    known = _named(likely, _LOSSES) or [name for name in likely if bare(_leaf(name)) in _LOSSES]
    most = max((counts[name] for name in known or likely), default=0)
    longest = [name for name in known or likely if 4 * counts[name] >= 3 * most]
    if known:
        spelled = bare if bare(longest[0]) in _LOSSES else lambda name: bare(_leaf(name))
        return [name for name in longest if spelled(name) == spelled(longest[0])]
    return longest or _unnamed(counts)


def are_parts(losses: list[str]) -> bool:
    """Whether these are the terms of one model's loss, with no total among them."""
    folders = {re.sub(r"(^|/| - )((?!/| - ).)*$", "", name) for name in losses}
    is_other = any(_is_total(name) or _NOT_A_PART.search(_words(_leaf(name))) for name in losses)
    return len(losses) > 1 and len(folders) == 1 and not is_other


def rewards_among(names: Iterable[str]) -> list[str]:
    """The likeliest names for the reward of reinforcement learning. One is a clear answer."""
    stems = {name: _words(_leaf(name.removesuffix("/mean"))) for name in names if _is_own(name)}
    found = [
        name
        for name, stem in stems.items()
        if _REWARD.search(stem) and not bare(_BESIDE_REWARD.sub("", _REWARD.sub("", stem)))
    ]
    found = [name for name in found if not is_held_out(name)] or found
    return [name for name in found if stems[name] == stems[found[0]]]


def validation_among(names: Iterable[str]) -> list[str]:
    """The metrics of held-out data: those of validation before those of a test, losses first.

    The parts of a loss that has no total come last, since one part alone says little.
    """
    metrics = [name for name in names if is_held_out(name) and is_metric(name)]
    metrics = [name for name in metrics if is_loss(name) or not _is_bookkeeping(name)]
    is_in_parts = are_parts([name for name in metrics if is_loss(name) and " + " not in name])

    def rank(name: str) -> tuple[bool, ...]:
        is_late = is_loss(name) == is_in_parts
        is_half = _HALF_A_METRIC.search(_words(name)) is not None
        return "test" in name.casefold(), is_late, not _is_total(name), is_half

    return sorted(metrics, key=rank)


def rates_among(names: Iterable[str]) -> list[str]:
    """The likeliest names for the learning rate."""
    names = [name for name in names if not (_COPY.search(name) or decision_key(name))]
    partial = [name for name in names if _RATE.search(name.casefold()) and not is_held_out(name)]
    return _named(names, _RATES) or partial or _named(names, ("rate",)) or _unnamed(names)


def by_likelihood(names: Iterable[str]) -> list[str]:
    """For a user to choose a metric from, without what cannot be one."""
    names = [name for name in names if not (_RATE.search(_words(name)) or decision_key(name))]
    names = [name for name in names if is_metric(name) or not _is_bookkeeping(name)]
    return sorted(names, key=lambda n: (not is_metric(n), is_held_out(n), higher_is_better(n)))


def _named(names: Iterable[str], known: tuple[str, ...]) -> list[str]:
    found = [name for name in names if bare(name) in known]
    return sorted(found, key=lambda name: known.index(bare(name)))


def _is_own(name: str) -> bool:
    """And not derived from another series, or the second to use its name."""
    return not (_DERIVED.search(_words(name)) or _COPY.search(name) or decision_key(name))


def _is_total(name: str) -> bool:
    stem = re.sub("val(idation|id|i)?|eval(uation)?|test|dev", "", bare(_leaf(name)), count=1)
    return stem in _LOSSES or " + " in name


def _is_bookkeeping(name: str) -> bool:
    """In `val_acc_epoch` and `epoch_accuracy`, the counter says only how often it was logged."""
    return _BOOKKEEPING.search(re.sub(r"_(epoch|step)$|epoch_", "", _words(name))) is not None


def _words(name: str) -> str:
    """In lower case, with `valLoss` as two words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).casefold()


def _leaf(name: str) -> str:
    return name.rpartition("/")[2]


def _unnamed(names: Iterable[str]) -> list[str]:
    """A bare column, or a TensorBoard export, holds one series and does not say which."""
    others = [name for name in names if not (counters_among([name]) or _is_bookkeeping(name))]
    return _named(others, ("value",)) if len(others) == 1 else []
