"""The processes that all call `tune`, in whichever framework the program has started them.

`tune` must know them before `train` has built a scheduler, so it cannot ask an adapter.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple


class AllRanks(NamedTuple):
    """Several processes that train together.

    Attributes:
        is_first: Whether this process is the first of them.
        broadcast: Gives the bytes that the first passed. Every rank must call it.
    """

    is_first: bool
    broadcast: Callable[[bytes], bytes]


def current_ranks() -> AllRanks | None:
    """None if this process trains alone. It imports no framework that is not in use."""
    if "torch" in sys.modules:
        import torch.distributed as dist

        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            return AllRanks(dist.get_rank() == 0, _broadcast_in_torch)
    if "jax" in sys.modules:
        import jax

        # Counting the hosts starts JAX's backend, which takes GPU memory. JAX 0.4 cannot ask first.
        is_distributed = getattr(jax.distributed, "is_initialized", lambda: True)
        if is_distributed() and jax.process_count() > 1:
            return AllRanks(jax.process_index() == 0, _broadcast_in_jax)
    return None


def _broadcast_in_torch(content: bytes) -> bytes:
    import torch.distributed as dist

    group = dist.new_group(backend="gloo")  # NCCL would need this rank's GPU, which is not known.
    messages = [content]
    dist.broadcast_object_list(messages, src=0, group=group)
    dist.destroy_process_group(group)
    return messages[0]


def _broadcast_in_jax(content: bytes) -> bytes:
    import numpy as np
    from jax.experimental.multihost_utils import broadcast_one_to_all

    length = int(broadcast_one_to_all(np.int32(len(content))))
    padded = content.ljust(length + 1)[: length + 1]  # Of one size on all ranks, and never empty.
    received = broadcast_one_to_all(np.frombuffer(padded, np.uint8))
    return np.asarray(received, np.uint8).tobytes()[:length]
