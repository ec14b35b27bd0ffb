"""Checks for arguments that Python code takes, worded as the core words its own.

In each, `what` names the argument for the error message, as in "cosine: steps".
"""

import math
from collections.abc import Sequence
from typing import SupportsFloat, TypeGuard

_LONGEST_SHOWN_VALUE = 120  # In characters.


class Computed(float):
    """A number that a plan's text worked out from a name, such as `0.1 * total`."""

    rounds_to_whole = True  # The core looks for this, where an argument must be whole.


def is_number(value: object) -> TypeGuard[SupportsFloat]:
    """Whether `float` takes the value as a real number, and not as text."""
    return hasattr(value, "__float__") and not isinstance(value, str | bytes | complex)


def checked_finite(what: str, value: object) -> float:
    if not is_number(value):
        raise TypeError(f"{what} must be a number, got {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{what} must fit in a float, got a larger number") from None
    require(math.isfinite(number), what, "be finite", number)
    return number


def checked_positive(what: str, value: object) -> float:
    number = checked_finite(what, value)
    require(number > 0, what, "be positive", number)
    return number


def checked_in_range(what: str, value: object, least: float, most: float = math.inf) -> float:
    number = checked_finite(what, value)
    if not least <= number <= most:  # The messages are formatted only when one is needed.
        require(number >= least, what, f"be at least {least:.16g}", number)
        require(number <= most, what, f"be at most {most:.16g}", number)
    return number


def checked_whole(what: str, value: object, least: float, most: float = 2**53) -> int:
    number = checked_in_range(what, value, least, most)
    require(number.is_integer(), what, "be a whole number", number)
    return int(number)


def checked_choice(what: str, value: object, *choices: str) -> str:
    is_known = isinstance(value, str) and value in choices
    require(is_known, what, f"be one of {', '.join(choices)}", value)
    return str(value)


def to_optional_float(what: str, value: object) -> float | None:
    """A loss or a metric that is on the host, or None if there is none."""
    if value is None:
        return None
    if not is_number(value):
        raise TypeError(
            f"{what} must be a tensor, an array or a number, got {type(value).__name__}"
        )
    return float(value.item() if hasattr(value, "item") else value)


def check_one_element(what: str, shape: Sequence[int]) -> None:
    if math.prod(shape) != 1:
        raise ValueError(
            f"{what} must be one real number, got the shape {tuple(shape)}. Reduce it first, as "
            "with .mean()"
        )


def require(holds: bool, what: str, rule: str, got: object) -> None:
    """Unless the condition holds, raise ValueError: "`what` must `rule`, got `got`"."""
    if not holds:
        shown = f"{got:.16g}" if isinstance(got, float) else repr(got)[:_LONGEST_SHOWN_VALUE]
        raise ValueError(f"{what} must {rule}, got {shown}")
