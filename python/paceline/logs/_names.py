"""What names mean: the step, the training loss, the reward, the validation metrics and the rate.

Which way a metric improves is in the core's metric_names.cpp, which the rules share.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from paceline._core import higher_is_better as core_higher_is_better

SUM_SEPARATOR = " + "  # It joins the names of a loss's parts into the name of their sum.
# The text in a column with one of these names says whether a row is of training or validation.
PHASE_KEYS = ("mode", "split", "phase", "stage", "set")
# The text in a column with one of these names says which series a row's `value` belongs to.
NAME_KEYS = ("tag", "key", "metric", "name", "variable")

# These are whole names, as `simplify_name` gives them, in order of preference.
# fmt: off
_STEP_NAMES = (
    "globalstep", "trainerglobalstep", "trainglobalstep", "currentsteps", "numupdates",
    "timetotaltimesteps", "totaltimesteps", "timestepstotal", "step", "episode", "timesteps",
    "steps", "trainstep", "iteration", "iter", "iters", "iterations", "it", "s",
)
_EPOCH_NAMES = ("epoch", "epochnum", "epochs", "ep")
_TOTAL_LOSS_NAMES = (
    "trainlossstep", "lossstep", "batchloss",
    "trainloss", "trainingloss", "losstrain", "trl", "traintotalloss", "trainlosstotal",
    "loss", "totalloss", "totloss", "losstotalloss", "losstotal", "lossall", "lmloss",
    "trainlmloss", "totalcost", "cost", "损失",
)
_RATE_NAMES = ("learningrate", "lr", "trainlr", "trainlearningrate", "学习率")
# fmt: on


def _any_word(words: str) -> re.Pattern[str]:
    """Compile a pattern that finds any of these space-separated expressions as a whole word."""
    return re.compile(f"(?<![a-z])({'|'.join(words.split())})(?![a-z])")


# These patterns are searched for in a name after `_lower_case_words`.

# llm.c calls its test loss `tel`, and BasicSR's losses are named like `l_pix`.
_LOSS = re.compile(
    r"loss(?!less|ar|y)|(?<![a-z])(nll|xent|cross.?entropy)(?![a-z])|^tel$|^l_[a-z]|损失"
)
# Other metrics in which lower is better.
_ERROR_METRIC = _any_word(
    r"err\w* r?mse\w? ma[ep]e? smape l[12] ce bce [wc]er eer ppl perplexity bp[bcd] kl fid lpips "
    r"brier distance"
)
# A learning rate, but not the minimum or the maximum of one that W&B adds to its exports.
_RATE = re.compile(r"(^|[^a-z])(lr|learning.?rate)($|[^a-z])(?!.*_m(in|ax)$)")
# Validation or test data. Ultralytics puts its evaluation under `metrics/`.
_HELD_OUT = re.compile(
    r"(^|[^a-z])(val(i|id|idation|idate|idating)?|eval(uation|uate|uating)?|test(ing)?|dev)"
    r"($|[^a-z]|loss|acc|err)|^tel$|^metrics/(?!train)|验证|测试"
)
# A series that only describes another, such as `loss__max`, `loss_scale` or `best_accuracy`.
_DERIVED = re.compile(
    r"__m(in|ax)$|(^|/)m(in|ax)[ _]|(^|[^a-z])best|scale|thresh|loss.?coef|weights?$"
)
# Of several forms of one metric, trainers choose their best checkpoint by the strictest.
_LENIENT_METRIC = re.compile(
    r"(ap|map)[@_]?(0?\.)?(50?|75)(?![\d:_-]*0?\.?95)(?!\d)|(top|acc)\D?5"
    r"|(?<![a-z])[am]_acc"
)
# A metric that can be raised at the cost of its counterpart, and so says little alone.
_ONE_SIDED_METRIC = _any_word("precision recall sensitivity specificity p r")
_REWARD = _any_word(r"rewards? rew eprewmean (?<=[_ ])returns? returns?(?=[_ ])")
# The name of the whole reward has no other words than these. That of a part or a spread does.
_WORDS_BESIDE_REWARD = _any_word(
    r"mean avg average total running ep (episod|train|val|eval)[a-z]* test rlhf scores?"
)
# Losses that do not add up: means of one loss, or those of opponents, actors and critics.
_NOT_A_LOSS_PART = _any_word(
    r"avg average mean running smooth(ed)? ema min max std epoch step batch d g gen\w* dis\w* "
    r"real fake actor critic policy value pg q\w?"
)
_MEAN_WORDS = _any_word(r"avg avr average mean running smooth(ed)? ema epoch")
# Clocks, counts and speeds. They are logged beside the metrics, and say nothing of the model.
_BOOKKEEPING = _any_word(
    r"(run|wall)?time(stamp)? eta elapsed duration sec(ond)?s? ms dt mem(ory)? [ftwu]ps mfu num "
    r"count index idx batch(es)? samples tokens updates? steps? iter(ation)?s? epochs? rank data$"
)

# These patterns are matched against a name as it is.

# The ending that a reader adds where two kinds of line use one name, as in `loss (2)`.
_DUPLICATE = re.compile(r" \(\d+\)$")
_DECISION = re.compile(r"(.*/|)paceline/([a-z]+)(?:_(.+))?")
# The last part of a name, after a folder or after the run's name that W&B puts in front.
_LAST_PART = re.compile(r"(^|/| - )((?!/| - ).)*$")

# A loss can be the training loss if it has at least this share of the values of the longest one.
_LEAST_LENGTH_SHARE = 0.75


class DecisionKey(NamedTuple):
    """The parts of a name such as `train/paceline/cut_eval_loss`."""

    prefix: str  # "train/" in that example.
    kind: str  # "cut" in that example.
    detail: str  # "step", "back_to", "undone" or a metric's name. It is empty for the new rate.

    @property
    def run_folder(self) -> str:
        """transformers puts "train/" before its tags. Anything before that is a run's folder."""
        return self.prefix.removesuffix("train/")


def decision_key(name: str) -> DecisionKey | None:
    """Split a name that an adapter logged for a decision, or return None for any other.

    Such a series is neither a metric nor a rate.
    """
    if "paceline/" not in name:  # This is much quicker than the pattern.
        return None
    match = _DECISION.fullmatch(name)
    return None if match is None else DecisionKey(*match.groups(""))


@functools.lru_cache(4096)
def simplify_name(name: str) -> str:
    """Return it in lower case, without punctuation or the run's name that W&B puts in front."""
    return re.sub(r"[\W_]", "", name.rpartition(" - ")[2].casefold())


def without_number(name: str) -> str:
    """Return `loss` for `loss (2)`, which a reader calls a second series of that name."""
    return _DUPLICATE.sub("", name)


def higher_is_better(name: str) -> bool:
    """Whether the name is that of a score, such as an accuracy or a reward."""
    # A JSON key may hold a lone surrogate, which the core cannot take.
    return core_higher_is_better(name.encode(errors="replace").decode())


def is_held_out(name: str) -> bool:
    """Whether the name is that of a series of validation or test data."""
    return _has(_HELD_OUT, name) and not decision_key(name)


def is_loss(name: str) -> bool:
    """Whether the name is that of a loss, of training or of validation."""
    words = _lower_case_words(name)
    is_named_like_one = _LOSS.search(words) is not None or simplify_name(name) in _TOTAL_LOSS_NAMES
    return is_named_like_one and _DERIVED.search(words) is None


def is_metric(name: str) -> bool:
    """Whether the name says which way is better. Only then does the series have a best value."""
    has_direction = is_loss(name) or _has(_ERROR_METRIC, name) or higher_is_better(name)
    return has_direction and _is_primary(name)


def is_mean_of_total_loss(name: str) -> bool:
    """Whether it is the whole training loss or a mean of it, as `avg_loss` or `loss (2)` is."""
    stem = _MEAN_WORDS.sub("", _lower_case_words(without_number(name)))
    return is_loss(name) and not is_held_out(name) and _is_total_loss(stem)


def are_loss_parts(losses: list[str]) -> bool:
    """Whether these are the terms of one model's loss, with no total among them."""
    folders = {_LAST_PART.sub("", name) for name in losses}
    if len(losses) < 2 or len(folders) > 1:
        return False
    return not any(
        _is_total_loss(name) or _has(_NOT_A_LOSS_PART, _without_folder(name)) for name in losses
    )


def epochs_among(names: Iterable[str]) -> list[str]:
    """Return the names that count epochs, best first."""
    return _known_among(names, _EPOCH_NAMES)


def counters_among(names: Iterable[str]) -> list[str]:
    """Return the names that can give the step, best first."""
    return _known_among(names, _STEP_NAMES + _EPOCH_NAMES)


def losses_among(lengths: Mapping[str, int]) -> list[str]:
    """Return the likeliest names for the training loss. A single name is a clear answer.

    Args:
        lengths: The number of values under each name.
    """
    losses = [
        name for name in lengths if is_loss(name) and _is_primary(name) and not is_held_out(name)
    ]
    if not losses:
        return _only_unnamed_series(lengths)
    simplify: Callable[[str], str] = simplify_name
    totals = _known_among(losses, _TOTAL_LOSS_NAMES)
    if not totals:  # A total may also be in a folder, as `model/loss` is.
        simplify = _simplify_last_part
        totals = [name for name in losses if simplify(name) in _TOTAL_LOSS_NAMES]

    # A mean over an epoch or over the run often has the preferred name, so length comes first.
    candidates = totals or losses
    longest = max(lengths[name] for name in candidates)
    candidates = [name for name in candidates if lengths[name] >= _LEAST_LENGTH_SHARE * longest]
    if not totals:
        return candidates
    return [name for name in candidates if simplify(name) == simplify(candidates[0])]


def rewards_among(names: Iterable[str]) -> list[str]:
    """Return the likeliest names for the reward of reinforcement learning.

    A single name is a clear answer. The reward of training comes before that of an evaluation.
    """
    stems = {}
    for name in names:
        stem = _lower_case_words(_without_folder(name.removesuffix("/mean")))
        if _is_primary(name) and _is_whole_reward(stem):
            stems[name] = stem
    rewards = [name for name in stems if not is_held_out(name)] or list(stems)
    return [name for name in rewards if stems[name] == stems[rewards[0]]]


def validation_among(names: Iterable[str]) -> list[str]:
    """Return the metrics of held-out data: those of validation before a test's, and losses first.

    A loss in parts with no total comes after the other metrics, since one part alone says little.
    """
    metrics = [name for name in names if is_held_out(name) and is_metric(name)]
    metrics = [name for name in metrics if is_loss(name) or not _is_bookkeeping(name)]
    logged_losses = [name for name in metrics if is_loss(name) and SUM_SEPARATOR not in name]
    is_loss_in_parts = are_loss_parts(logged_losses)

    def rank(name: str) -> tuple[bool, ...]:
        """Each True puts the name later."""
        is_test = "test" in name.casefold()
        is_lesser_kind = is_loss(name) if is_loss_in_parts else not is_loss(name)
        is_partial = _has(_ONE_SIDED_METRIC, name)
        is_lenient = _has(_LENIENT_METRIC, name)
        return is_test, is_lesser_kind, not _is_total_loss(name), is_partial, is_lenient

    return sorted(metrics, key=rank)


def rates_among(names: Iterable[str]) -> list[str]:
    """Return the likeliest names for the learning rate. A single name is a clear answer."""
    names = [name for name in names if not _DUPLICATE.search(name) and not decision_key(name)]
    return (
        _known_among(names, _RATE_NAMES)
        or [name for name in names if _RATE.search(name.casefold()) and not is_held_out(name)]
        or _known_among(names, ("rate",))
        or _only_unnamed_series(names)
    )


def metric_candidates(names: Iterable[str]) -> list[str]:
    """Return the names that a user may choose a metric from, likeliest first."""
    names = [name for name in names if not _has(_RATE, name) and not decision_key(name)]
    names = [name for name in names if is_metric(name) or not _is_bookkeeping(name)]

    def rank(name: str) -> tuple[bool, ...]:
        """Each True puts the name later."""
        return not is_metric(name), is_held_out(name), higher_is_better(name)

    return sorted(names, key=rank)


def _known_among(names: Iterable[str], known: tuple[str, ...]) -> list[str]:
    """Return the names that simplify to a known one, in the order of `known`."""
    matches = [name for name in names if simplify_name(name) in known]
    return sorted(matches, key=lambda name: known.index(simplify_name(name)))


def _only_unnamed_series(names: Iterable[str]) -> list[str]:
    """A bare column or a TensorBoard export holds one series, `value`, which may have any role."""
    others = [name for name in names if not counters_among([name]) and not _is_bookkeeping(name)]
    return _known_among(others, ("value",)) if len(others) == 1 else []


def _is_primary(name: str) -> bool:
    """Whether the series is not derived from another, not a duplicate and not a decision."""
    return not (_has(_DERIVED, name) or _DUPLICATE.search(name) or decision_key(name))


def _is_total_loss(name: str) -> bool:
    held_out_word = "val(idation|id|i)?|eval(uation)?|test|dev"
    stem = re.sub(held_out_word, "", _simplify_last_part(name), count=1)
    return stem in _TOTAL_LOSS_NAMES or SUM_SEPARATOR in name


def _is_whole_reward(words: str) -> bool:
    if _REWARD.search(words) is None:
        return False
    other_words = _WORDS_BESIDE_REWARD.sub("", _REWARD.sub("", words))
    return simplify_name(other_words) == ""


def _is_bookkeeping(name: str) -> bool:
    # In `val_acc_epoch` and `epoch_accuracy`, the counter says only how often it was logged.
    words = re.sub(r"_(epoch|step)$|epoch_", "", _lower_case_words(name))
    return _BOOKKEEPING.search(words) is not None


def _has(pattern: re.Pattern[str], name: str) -> bool:
    return pattern.search(_lower_case_words(name)) is not None


def _lower_case_words(name: str) -> str:
    """Return the name in lower case, with `valLoss` as the two words `val_loss`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).casefold()


def _without_folder(name: str) -> str:
    return name.rpartition("/")[2]


def _simplify_last_part(name: str) -> str:
    return simplify_name(_without_folder(name))
