"""What several speed benchmarks share: their inputs, a count of memory, and formats for figures."""

import ctypes
from typing import NamedTuple

import numpy as np
import torch

# An expression for both of dlib's counts of the list `held`. Format it with the name of the module
# to call, "dlib" or "pace".
BOTH_COUNTS = (
    "{0}.count_steps_without_decrease(held), {0}.count_steps_without_decrease_robust(held)"
)
# The name of that peer in the table.
DLIB = "dlib's two counts"


class Side(NamedTuple):
    """One side of a `race`: our code, or the peer's.

    Attributes:
        statement: The Python code that is timed.
        runs: How many times the statement runs in a round.
        units: How many units of work, such as updates, one run does. Times are given per unit.
    """

    statement: str
    runs: int = 1
    units: int = 1


def curve(kind: str, size: int) -> list[float]:
    """`size` seeded losses near 3, with Gaussian noise.

    Args:
        kind: "flat noise"; "bfloat16 ties", which is the same rounded so that many values are
            equal; or "falling", which drops by about 0.001 a step.
        size: The number of losses.
    """
    flat = 3 + 0.05 * np.random.default_rng(0).standard_normal(size)
    if kind == "flat noise":
        return flat.tolist()
    if kind == "bfloat16 ties":
        return torch.tensor(flat).bfloat16().tolist()
    if kind == "falling":
        return (flat + np.linspace(size / 1000, 0, size)).tolist()
    raise ValueError(f"unknown kind of curve: {kind!r}")


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("arena", ctypes.c_size_t),
        ("ordblks", ctypes.c_size_t),
        ("smblks", ctypes.c_size_t),
        ("hblks", ctypes.c_size_t),
        ("hblkhd", ctypes.c_size_t),  # The bytes in blocks that were allocated with mmap.
        ("usmblks", ctypes.c_size_t),
        ("fsmblks", ctypes.c_size_t),
        ("uordblks", ctypes.c_size_t),  # The bytes that are in use on the heap.
        ("fordblks", ctypes.c_size_t),
        ("keepcost", ctypes.c_size_t),
    )


def allocated_bytes() -> int:
    """The bytes that this process has allocated, by malloc's own count. It needs glibc."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return info.hblkhd + info.uordblks


def figure(number: float) -> str:
    """`number` to three significant digits, or as a whole number from 100 up."""
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def duration(seconds: float) -> str:
    """A time in the largest unit that suits it, such as "12.5 µs"."""
    for unit, size in [("s", 1), ("ms", 1e-3), ("µs", 1e-6)]:
        if seconds >= size:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds / 1e-9)} ns"


def large_model() -> torch.nn.Module:
    """Fourteen transformer layers of GPT-2's width, and a head: 101M weights in 170 tensors."""
    torch.manual_seed(0)
    layers = [
        torch.nn.TransformerEncoderLayer(768, 12, 3072, dropout=0, batch_first=True)
        for _ in range(14)
    ]
    return torch.nn.Sequential(*layers, torch.nn.Linear(768, 2304))
