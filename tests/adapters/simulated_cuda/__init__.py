"""A simulated CUDA device for a CPU build of torch, so that CI runs paceline's code for devices.

A real device runs its work some time after the host has queued it. This one runs it as late as
CUDA allows: only when the host waits. So code that lacks a wait reads wrong numbers, and a needless
wait is counted, or raises under `torch.cuda.set_sync_debug_mode("error")`.

It shows the order of copies and waits, and how much memory is pinned. It shows nothing of kernels,
of NCCL itself, of several streams or devices, or of time.

    stream.py         the queue of work, events, captured graphs and the count of waits
    pinned_memory.py  which host tensors are pinned, and what the allocator holds for them
    tensors.py        tensors on the device, and what each operation on them queues
    cuda_api.py       `torch.cuda` and NCCL, in terms of those three

`install()` changes torch for good, so call it in a process of its own.
"""

from simulated_cuda.cuda_api import DEVICE_NAME, install
from simulated_cuda.stream import STREAM

__all__ = ["DEVICE_NAME", "STREAM", "install"]
