"""The host memory of a snapshot: a few large blocks, which the copies of its tensors are cut from.

torch rounds each pinned allocation up to a power of two, which could double a snapshot's size. So
pinned blocks have such a size already, and a copy may run on from one block into the next.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

# A pinned block is at most this share of a snapshot, which bounds the unused end of the last one.
_BLOCK_SHARE = 1 / 32
_SMALLEST_BLOCK = 2**12
_LARGEST_BLOCK = 2**30
_MOST_BLOCKS = 256  # If the state grows to need more, later blocks are larger.


class Sizes(NamedTuple):
    """In bytes. Copies from CUDA need pinned memory, or the host would wait for them."""

    pinned: int
    plain: int


@dataclass
class Blocks:
    """Tensors of bytes."""

    pinned: list[Tensor] = field(default_factory=list)
    plain: list[Tensor] = field(default_factory=list)


class HostMemory:
    """One run's. Its pinned blocks have one size, so torch can hand out a freed one again."""

    def __init__(self) -> None:
        self._block_size = 0

    def nbytes_for(self, sizes: Sizes) -> int:
        """With the rounding of the pinned blocks."""
        if not sizes.pinned:
            return sizes.plain
        if sizes.pinned > _MOST_BLOCKS * self._block_size:
            power = math.floor(math.log2(_BLOCK_SHARE * sizes.pinned))
            self._block_size = int(min(max(2**power, _SMALLEST_BLOCK), _LARGEST_BLOCK))
        return math.ceil(sizes.pinned / self._block_size) * self._block_size + sizes.plain

    def resize(self, blocks: Blocks, sizes: Sizes) -> None:
        """It keeps those that fit, and frees the others before it allocates any."""
        pinned_bytes = self.nbytes_for(sizes) - sizes.plain
        count = pinned_bytes // self._block_size if pinned_bytes else 0
        blocks.pinned = [block for block in blocks.pinned if block.nbytes == self._block_size]
        del blocks.pinned[count:]
        blocks.plain = [block for block in blocks.plain if block.nbytes == sizes.plain]
        while len(blocks.pinned) < count:
            blocks.pinned.append(_new_block(self._block_size, is_pinned=True))
        if sizes.plain and not blocks.plain:
            blocks.plain.append(_new_block(sizes.plain, is_pinned=False))


class Cutter:
    """Cuts blocks into pieces, in order. Ask for wider dtypes first, so that each is aligned."""

    def __init__(self, blocks: Iterable[Tensor]) -> None:
        self._blocks = iter(blocks)
        self._block: Tensor | None = None
        self._offset = 0

    def cut(self, nbytes: int, dtype: torch.dtype) -> list[Tensor]:
        """Flat tensors that have this many bytes in all."""
        pieces = []
        while nbytes:
            if self._block is None or self._offset == self._block.nbytes:
                self._block = next(self._blocks)
                self._offset = 0
            end = min(self._offset + nbytes, self._block.nbytes)
            pieces.append(self._block[self._offset : end].view(dtype))
            nbytes -= end - self._offset
            self._offset = end
        return pieces


def _new_block(nbytes: int, *, is_pinned: bool) -> Tensor:
    try:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
    except RuntimeError as error:
        raise MemoryError(str(error)) from error
