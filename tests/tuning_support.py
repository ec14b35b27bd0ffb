"""Functions to tune. They are in a module of their own, so that other processes can import them."""

import math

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
