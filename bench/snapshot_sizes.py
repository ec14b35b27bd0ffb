"""The table of what snapshots of large models take, by paceline's own sizing.

Nothing is trained or allocated. The models have Llama's shapes and no tied weights, AdamW's two
moments are in float32 as the weights are, and each host has 8 GPUs.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tables import Row

from paceline._state.memory import FEWEST_SNAPSHOTS, Limit
from paceline.torch._state.host_memory import HostMemory, Sizes
from paceline.torch._state.replicas import LEAST_BYTES_SPLIT, slice_length

GPUS_PER_HOST = 8
BYTES_PER_VALUE = 4
COPIES = 3  # A weight and its two moments.
SHARE_FREE = 0.8  # Of a host's memory, as training begins.
HOST_BYTES = 512 * 2**30


class Model(NamedTuple):
    layers: int
    width: int
    key_width: int
    hidden_width: int
    vocabulary: int = 32_000

    def shapes(self) -> list[tuple[int, ...]]:
        attention = [(self.width, self.width), (self.key_width, self.width)] * 2
        feed_forward = [(self.hidden_width, self.width)] * 2 + [(self.width, self.hidden_width)]
        layer = [*attention, *feed_forward, (self.width,), (self.width,)]
        return [*layer * self.layers, *[(self.vocabulary, self.width)] * 2, (self.width,)]


MODELS = {
    "1B": (Model(22, 2048, 256, 5632), 8),
    "7B": (Model(32, 4096, 4096, 11008), 8),
    "70B": (Model(80, 8192, 1024, 28672), 64),
}


def values_under_ddp(shape: tuple[int, ...], ranks: int) -> int:
    length = math.prod(shape)
    return slice_length(length, ranks) if BYTES_PER_VALUE * length >= LEAST_BYTES_SPLIT else length


def values_under_fsdp2(shape: tuple[int, ...], ranks: int) -> int:
    return math.ceil(shape[0] / ranks) * math.prod(shape[1:])


def count_kept(nbytes: int) -> int:
    limit = Limit(HOST_BYTES / GPUS_PER_HOST, SHARE_FREE * HOST_BYTES / GPUS_PER_HOST)
    return min(int(limit.bytes_for_snapshots(nbytes) / nbytes), 5)


def table() -> Iterator[Row]:
    yield "Model", "GPUs", "Layout", "One, on each rank", "Two, on each host", "Kept in 512 GiB"
    for name, (model, ranks) in MODELS.items():
        for layout, values_of in ("DDP", values_under_ddp), ("FSDP2", values_under_fsdp2):
            values = sum(values_of(shape, ranks) for shape in model.shapes())
            nbytes = HostMemory().nbytes_for(
                Sizes(pinned=COPIES * BYTES_PER_VALUE * values, plain=0)
            )
            on_host = FEWEST_SNAPSHOTS * GPUS_PER_HOST * nbytes
            cells = f"{nbytes / 1e9:.1f} GB", f"{on_host / 1e9:.0f} GB", count_kept(nbytes)
            yield name, ranks, layout, *cells
