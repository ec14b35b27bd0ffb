"""The names in braces that a trial's command has filled in, and the rates that `--start` names."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from paceline.cli._wording import quote

DEFAULT_START = 1e-3
_UNNAMED_RATE = "lr"
_OTHER_PLACEHOLDERS = ("steps", "warmup", "slot")


def read_start(texts: Sequence[str]) -> float | dict[str, float]:
    """Return one rate, or several by their names, from the values of `--start`."""
    if not texts:
        return DEFAULT_START
    if len(texts) == 1 and "=" not in texts[0]:
        return _read_rate(texts[0])

    rates = {}
    for text in texts:
        name, equals_sign, rate = text.partition("=")
        if not equals_sign:
            raise ValueError("each of several rates needs a name, as in --start adamw=3e-4")
        if name in rates or name in _OTHER_PLACEHOLDERS:
            raise ValueError(f"--start: the name {quote(name)} is already in use")
        rates[name] = _read_rate(rate)
    return rates


def check_placeholders(command: Sequence[str], rate_names: Collection[str]) -> None:
    """Refuse a command that would not get each rate and its length."""
    text = " ".join(command)
    needed = [_in_braces(name) for name in [*(rate_names or [_UNNAMED_RATE]), "steps"]]
    unused = [placeholder for placeholder in needed if placeholder not in text]
    if unused:
        raise ValueError(
            f"the command does not use {' or '.join(unused)}. Each trial needs its own rate and "
            f"length, as in: python train.py --lr {needed[0]} --max-iters {{steps}}"
        )
    unnamed = _in_braces(_UNNAMED_RATE)
    if unnamed in text and unnamed not in needed:
        raise ValueError(f"the rates have names, so it is not clear which of them {unnamed} is")


def fill_placeholders(
    command: Sequence[str],
    peak: float,
    rates: Mapping[str, float],
    steps: int,
    warmup: int,
    slot: int,
) -> list[str]:
    """Return the command with its placeholders filled in. Other braces stay."""
    values = {"steps": str(steps), "warmup": str(warmup), "slot": str(slot)}
    for name, rate in (rates or {_UNNAMED_RATE: peak}).items():
        # A rate has a point and no exponent, since YAML would take `1e-3` for text.
        values[name] = np.format_float_positional(rate, trim="0")
    arguments = list(command)
    for name, value in values.items():
        arguments = [argument.replace(_in_braces(name), value) for argument in arguments]
    return arguments


def _in_braces(name: str) -> str:
    return "{" + name + "}"


def _read_rate(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"--start must be a rate or NAME=RATE, got {quote(text)}") from None
