"""The optimizer's own rate: the one that the program gave it, which a plan's `lr` stands for.

The rate that an optimizer shows may be another, since plans and checkpoints write over it. Each
adapter collects what is known of such writes, and `own_rate` alone works back from them.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple


class Overwrite(NamedTuple):
    """The program gave the rate `own`, and a plan or a load then wrote `written` over it."""

    own: float | None  # None if that is lost.
    written: float | None


def own_rate(shown: float, overwrites: Iterable[Overwrite]) -> float | None:
    """The rate that the program gave an optimizer which now shows this one, or None if it is lost.

    The first of `overwrites` that wrote the shown rate decides. If none did, the program did.
    """
    for overwrite in overwrites:
        if overwrite.written is not None and is_same_rate(shown, overwrite.written):
            return overwrite.own
    return shown


def is_same_rate(first: float, second: float) -> bool:
    """A rate may have been kept in float32, and a tensor rate holds 1e-30 for 0."""
    return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-29)
