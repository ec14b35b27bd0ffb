"""Recognising the step, the training loss and the rate by their names."""

import re
from collections.abc import Iterable

# Most telling first. Names are compared without their case and punctuation.
_STEPS = ("globalstep", "trainerglobalstep", "step", "steps", "trainstep", "iteration", "iter")
_SHORT_STEPS = ("iters", "iterations", "it", "s")
_EPOCHS = ("epoch", "epochnum", "epochs", "ep")
_LOSSES = (
    ("trainlossstep", "lossstep", "batchloss"),
    ("trainloss", "trainingloss", "losstrain", "trl", "traintotalloss"),
    ("loss", "totalloss", "losstotalloss", "losstotal", "totalcost", "cost"),
)
_RATES = ("learningrate", "lr", "trainlr", "trainlearningrate")
_NOT_TRAINING = re.compile(r"(^|[^a-z])(val|eval|test|dev)|__m(in|ax)$|scale")


def _bare(name: str) -> str:
    """Also without the run's name, which W&B puts in front."""
    return re.sub(r"[^a-z0-9]", "", name.rpartition(" - ")[2].casefold())


def _named(names: Iterable[str], known: Iterable[str]) -> list[str]:
    bare = {name: _bare(name) for name in names}
    return [name for each in known for name in bare if bare[name] == each]


def epochs_among(names: Iterable[str]) -> list[str]:
    return _named(names, _EPOCHS)


def counters_among(names: Iterable[str]) -> list[str]:
    """The names that can give the step, best first."""
    return _named(names, _STEPS + _SHORT_STEPS + _EPOCHS)


def losses_among(names: list[str]) -> list[str]:
    """The likeliest names for the training loss. It is clear only if there is just one."""
    for tier in _LOSSES:
        if found := _named(names, tier):
            return found
    training = [name for name in names if not _NOT_TRAINING.search(name.casefold())]
    likely = [name for name in training if "loss" in name.casefold()] or _unnamed(names)
    return likely or (training if len(names) == 1 and not rates_among(names) else [])


def rates_among(names: list[str]) -> list[str]:
    """The likeliest names for the learning rate."""
    pattern = re.compile(r"(^|[^a-z])(lr|learning.?rate)($|[^a-z])(?!.*_m(in|ax)$)")
    partial = [name for name in names if pattern.search(name.casefold())]
    return _named(names, _RATES) or partial or _unnamed(names)


def _unnamed(names: list[str]) -> list[str]:
    """A bare column, or a TensorBoard export, does not say what it holds."""
    return _named(names, ["value"])
