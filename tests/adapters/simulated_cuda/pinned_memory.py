"""Pinned host memory, which is the only kind that a copy can use while the host goes on."""

import collections
import weakref


class PinnedAllocator:
    """Like torch's, it rounds each block up to a power of two, and keeps the blocks it frees."""

    def __init__(self):
        self.reserved_bytes = 0
        self._block_sizes = {}  # Of the blocks in use, by address.
        self._free_blocks = collections.Counter()  # How many there are of each size.

    def pin(self, tensor):
        """Count a new host tensor as pinned, until it is freed."""
        storage = tensor.untyped_storage()
        if storage.nbytes() == 0:
            return tensor
        size = 1
        while size < storage.nbytes():
            size *= 2
        if self._free_blocks[size]:
            self._free_blocks[size] -= 1
        else:
            self.reserved_bytes += size
        self._block_sizes[storage.data_ptr()] = size
        weakref.finalize(storage, self._free, storage.data_ptr())
        return tensor

    def is_pinned(self, host_tensor):
        return host_tensor.untyped_storage().data_ptr() in self._block_sizes

    def _free(self, address):
        size = self._block_sizes.pop(address)
        self._free_blocks[size] += 1


ALLOCATOR = PinnedAllocator()
