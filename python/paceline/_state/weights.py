"""Telling which frozen weights may still change, in any framework."""

import collections
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

_JUMP_FACTOR = 10


class _Shaped(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...


Weight = TypeVar("Weight", bound=_Shaped)


def by_id(weights: Iterable[Weight]) -> dict[int, Weight]:
    return {id(weight): weight for weight in weights}


def likely_averages(frozen: Sequence[Weight], trained: Iterable[Weight]) -> dict[int, Weight]:
    """A momentum teacher's weights are averages of the trained ones, and have their shapes.

    If a shape is frozen much more often than it is trained, those are a fine-tuned model's lower
    layers.
    """
    trained_shapes = collections.Counter(tuple(weight.shape) for weight in trained)
    frozen_shapes = collections.Counter(tuple(weight.shape) for weight in frozen)
    shapes = {shape for shape, count in frozen_shapes.items() if count <= 2 * trained_shapes[shape]}
    return by_id(weight for weight in frozen if tuple(weight.shape) in shapes)


def has_jumped(norm: float, earlier_norm: float | None) -> bool:
    """Whether the weights' norm has grown as only a blow-up makes it."""
    return earlier_norm is not None and norm > _JUMP_FACTOR * earlier_norm > 0
