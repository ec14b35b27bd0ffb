"""Where do Trend cuts end up on two small real tasks, beside fixed schedules? Seeded."""

import itertools

import numpy as np
from sklearn.datasets import load_diabetes, load_digits
from sklearn.model_selection import train_test_split

import paceline as pace

BUDGET, WARMUP, BATCH, WEIGHT_DECAY = 6000, 100, 32, 3e-3


def cross_entropy(outputs, targets):
    """The mean loss, and each output's gradient."""
    shifted = outputs - outputs.max(1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    return -(logs * targets).sum(1).mean(), np.exp(logs) - targets


def squared_error(outputs, targets):
    return np.square(outputs - targets).mean() / 2, outputs - targets


def tasks():
    x, labels = load_digits(return_X_y=True)
    yield "digits", (train_test_split(x / 16, np.eye(10)[labels], random_state=0), cross_entropy)
    x, y = load_diabetes(return_X_y=True)
    x, y = x / x.std(0), (y[:, None] - y.mean()) / y.std()
    yield "diabetes", (train_test_split(x, y, random_state=0), squared_error)


def train(task, plan, budget, seed):
    """One hidden layer, under SGD with momentum. Returns the final losses and the steps used."""
    (x, x_test, y, y_test), loss = task
    rng, shapes = np.random.default_rng(seed), [(x.shape[1], 32), (32, y.shape[1])]
    weights = [rng.standard_normal(shape) / np.sqrt(shape[0]) for shape in shapes]
    weights += [np.zeros(shape[1]) for shape in shapes]
    momenta = [np.zeros_like(each) for each in weights]

    def forward(inputs):
        hidden = np.tanh(inputs @ weights[0] + weights[2])
        return hidden, hidden @ weights[1] + weights[3]

    while plan.step < budget and not plan.stopped:
        batch = rng.integers(len(x), size=BATCH)
        hidden, outputs = forward(x[batch])
        value, error = loss(outputs, y[batch])
        inner = error @ weights[1].T * (1 - hidden**2)
        gradients = [x[batch].T @ inner, hidden.T @ error, inner.sum(0), error.sum(0)]
        for weight, momentum, gradient in zip(weights, momenta, gradients, strict=True):
            momentum[:] = 0.9 * momentum + gradient / BATCH + WEIGHT_DECAY * weight
            weight -= plan.rate * momentum
        plan.advance(value)
    return loss(forward(x)[1], y)[0], loss(forward(x_test)[1], y_test)[0], plan.step


def five_seeds(task, *plan, budget=BUDGET):
    return np.array([train(task, pace.Controller(*plan), budget, seed) for seed in range(5)])


def main():
    print("| Task | Plan | Training loss | Test loss | Steps |")
    print("|---|---|---|---|---|")
    steady, cut = pace.warmup(0.1, WARMUP), pace.Cut(0.2, floor=8e-4, stop_at_floor=True)
    for name, task in tasks():
        results = {
            f"`Trend({window})` cuts": five_seeds(task, steady, pace.Rule(pace.Trend(window), cut))
            for window in (200, 500)
        }
        results["SGDR"] = five_seeds(task, pace.sgdr(0.1, 0, 400))
        results["constant"] = five_seeds(task, steady)
        grid = {
            (peak, steps): five_seeds(
                task, pace.cosine(peak, 0, steps, warmup=WARMUP), budget=steps
            )
            for peak, steps in itertools.product([0.01, 0.03, 0.1, 0.3], [1500, 3000, BUDGET])
        }
        best = min(
            grid, key=lambda settings: np.nan_to_num(grid[settings][:, 0].mean(), nan=np.inf)
        )
        results[f"best cosine, peak {best[0]}"] = grid[best]
        for label, runs in results.items():
            cells = [f"{each.mean():.4f} ± {each.std(ddof=1):.4f}" for each in runs.T[:2]]
            print(f"| {name} | {label} | {' | '.join(cells)} | {runs[:, 2].mean():.0f} |")


if __name__ == "__main__":
    main()
