"""A small run with all that a branch must put back, for the tests of one rank and of two."""

import random

import numpy as np
import torch

from paceline.torch import Scheduler

PLAN = "Controller(warmup(lr, 5), Rule(Trend(10), Cut(0.7)), Rule(Divergence(), Rollback()))"


class Run:
    def __init__(self, plan=PLAN, wrap=None, optimizer=torch.optim.AdamW, seed=0, **options):
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2)
        model = torch.nn.Sequential(*layers, torch.nn.Linear(8, 1))
        self.model = wrap(model) if wrap else model
        for each in random.seed, np.random.seed, torch.manual_seed:
            each(seed)
        first, *rest = self.model.parameters()
        self.optimizer = optimizer([{"params": [first], "lr": 0.02}, {"params": rest}], lr=0.1)
        self.scaler, self.rates = options.get("scaler"), []
        self.scheduler = Scheduler(self.optimizer, plan, model=self.model, **options)

    def loss(self):
        x = torch.randn(16, 4) + random.random() + np.random.rand()
        return (self.model(x)[:, 0] - x[:, 0] - torch.randn(16)).square().mean()

    def train(self, updates=10_000, factor=1.0):
        """Gradients are cleared last, so any that a branch left would show."""
        for _ in range(updates):
            if self.scheduler.stopped:
                break
            self.rates.append([float(group["lr"]) for group in self.optimizer.param_groups])
            loss = self.loss() * factor
            if self.scaler:
                self.scaler.scale(loss).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
            else:
                loss.backward()
                self.optimizer.step()
            self.scheduler.step(loss)
            self.optimizer.zero_grad()
        return self

    def state(self):
        moments = [each for one in self.optimizer.state.values() for each in one.values()]
        tensors = [*self.model.state_dict().values(), *filter(torch.is_tensor, moments)]
        values = [getattr(each, "to_local", each.detach)().tolist() for each in tensors]
        return values, self.scheduler.state_dict(), self.scaler and self.scaler.state_dict()
