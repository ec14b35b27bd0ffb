"""A generated loss that responds to the rate, and a loop that trains on it."""

import numpy as np

STEPS = 2000


class Bowl:
    """The expected loss of SGD on a noisy quadratic, which diverges above `2 / sharpness`."""

    def __init__(self, sharpness=100.0, *, offset=1.0, noise=0.02, seed=0):
        self.curvatures = sharpness * np.geomspace(1e-2, 1, 16)
        self.parts = np.full(16, 0.25)
        self.offset = offset
        self.noise = noise * np.random.default_rng(seed).standard_normal(10_007)
        self.updates = 0

    @property
    def excess(self):
        return float(self.parts.sum())

    def __call__(self, rate):
        loss = self.offset + self.excess + self.noise[self.updates % len(self.noise)]
        pull = rate * self.curvatures
        self.parts = np.minimum((1 - pull) ** 2 * self.parts + 0.5 * pull**2, 1e30)
        self.updates += 1
        return float(loss)


def train(plan, loss_at, updates=STEPS, by=1):
    """The rate that each update used."""
    rates = []
    while len(rates) < updates and not plan.stopped:
        rates.append(plan.rate)
        plan.advance(loss_at(plan.rate), by=by)
    return np.array(rates)


def peaks(plan):
    return [event.value for event in plan.events if event.kind == "peak"]
