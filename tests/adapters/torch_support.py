"""Helpers for the tests of the torch adapters."""

import functools
import io

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import paceline as pace

HALVING = 0.1 * 0.5**pace.step


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__.partition(".")[0])
        return func(*args, **(kwargs or {}))


def weight(device="cpu"):
    return torch.nn.Parameter(torch.zeros(1, dtype=torch.float64, device=device))


def sgd(*rates, **options):
    groups = [{"params": [weight()], "lr": rate} for rate in rates or [0.1]]
    return torch.optim.SGD(groups, **options)


def used_rates(optimizer):
    """Make one update with gradients of 1, and return how far each group's weight moved."""
    weights = [group["params"][0] for group in optimizer.param_groups]
    for each in weights:
        each.data.zero_()
        each.grad = torch.ones_like(each)
    optimizer.step()
    return [-each.item() for each in weights]


def train(optimizer, scheduler, losses):
    """The rate that each update really used, in the first group."""
    rates = []
    for loss in losses:
        rates.append(used_rates(optimizer)[0])
        scheduler.step(loss)
    return rates


def through_disk(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def cutting(schedule=0.1, window=5):
    return pace.Controller(schedule, pace.Rule(pace.Trend(window), pace.Cut(0.5)))


def bytes_in_snapshots(scheduler):
    """Counted from the memory that their copies are in, and not from what they say they take."""
    kept = scheduler._session._guard._store.kept
    copies = [pieces for entry in kept for pieces in entry.snapshot.storage.pieces]
    storages = [piece.untyped_storage() for pieces in copies for piece in pieces]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@functools.cache
def lazy_device():
    """Its backend can be started only once."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return "lazy"
