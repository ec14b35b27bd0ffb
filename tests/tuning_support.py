"""Functions to tune. They are in a module of their own, so that other processes can import them."""

import math
from concurrent.futures import Executor, Future
from functools import partial

import numpy as np


def peak_and_length(plan):
    steps = plan.rules[0].detector.steps
    return plan.schedule(np.arange(steps)).max(), steps


def bowl(best, total, plan):
    """A parabola in the log of the rate, whose bottom goes as the length to the power -0.25."""
    peak, steps = peak_and_length(plan)
    return 1 + math.log(peak / (best * (steps / total) ** -0.25)) ** 2


def regression(plan):
    """SGD on noisy least squares, judged by its losses."""
    rng = np.random.default_rng(0)
    truth, weights = rng.standard_normal(20), np.zeros(20)
    with np.errstate(all="ignore"):
        while not plan.stopped:
            x = rng.standard_normal((8, 20))
            error = x @ (weights - truth) + rng.standard_normal(8)
            weights -= plan.rate * x.T @ error / 8
            plan.advance(np.mean(error**2))


def bowls(best, weights, total, plan, **rates):
    """A sum of such parabolas. `best` and `weights` are by the rates' names."""
    scale = (plan.total / total) ** -0.25
    return 1 + sum(
        weights[name] * math.log(rates[name] / (best[name] * scale)) ** 2 for name in best
    )


class LastFirst(Executor):
    """Runs nothing until a result is wanted, and then the latest trial first."""

    def __init__(self):
        self.waiting, self.futures = [], []

    def submit(self, function, /, *arguments):
        def result():
            while self.waiting:
                waiting, call = self.waiting.pop()
                waiting.set_result(call())
            return Future.result(future)

        future = Future()
        future.result = result
        self.waiting.append((future, partial(function, *arguments)))
        self.futures.append(future)
        return future
