"""What several benchmarks share."""

import ctypes

import numpy as np
import torch

BOTH_COUNTS = (
    "{0}.count_steps_without_decrease(held), {0}.count_steps_without_decrease_robust(held)"
)
DLIB = "dlib's two counts"


def curve(kind, size):
    noise = 3 + 0.05 * np.random.default_rng(0).standard_normal(size)
    return {
        "flat noise": lambda: noise.tolist(),
        "bfloat16 ties": lambda: torch.tensor(noise).bfloat16().tolist(),
        "falling": lambda: (noise + np.linspace(size / 1000, 0, size)).tolist(),
    }[kind]()


def allocated_bytes():
    """By malloc's own count. It needs glibc."""

    class Usage(ctypes.Structure):
        _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Usage
    usage = mallinfo()
    return usage.field4 + usage.field7  # Mapped blocks, and those in use on the heap.


def figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def duration(seconds):
    units = [("s", 1), ("ms", 1e-3), ("µs", 1e-6)]
    unit, size = next((each for each in units if seconds >= each[1]), ("ns", 1e-9))
    return f"{figure(seconds / size)} {unit}"
