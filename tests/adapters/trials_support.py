"""Small transformers and Lightning jobs with dropout and shuffled data, for `tune`."""

import random

import numpy as np
import torch


def seed(value=0):
    for each in random.seed, np.random.seed, torch.manual_seed:
        each(value)


def draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


def examples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=generator)
    return x, x[:, 0] * x[:, 1] + x[:, 2] + 0.3 * torch.randn(count, generator=generator)


def network():
    layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU(), torch.nn.Dropout(0.1)
    return torch.nn.Sequential(*layers, torch.nn.Linear(8, 1), torch.nn.Flatten(0))


def weights_of(model):
    return [each.tolist() for each in model.state_dict().values()]


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
