"""How soon does each rule notice that a generated curve has stopped falling? Seeded."""

import itertools

import jax
import numpy as np
import optax
import torch
from scipy.signal import lfilter

import paceline as pace

FLAT_FROM, LENGTH = 5000, 10_000
TUNING, TESTING, FALSE_ALARMS = 300, 1000, 0.04  # A margin, so that fresh curves stay near 5%.
SIZES = np.unique(np.geomspace(30, 5000, 60).astype(int))


def curves(noise, fall, count, seed):
    """They fall in a line by `fall` standard deviations of the Gaussian noise, then stay flat."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((count, LENGTH))
    if noise == "spiky":
        values += (rng.random(values.shape) < 0.01) * rng.exponential(10, values.shape)
    elif noise == "autocorrelated":
        values = lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], values)
    return 10 + values + fall * np.maximum(1 - np.arange(LENGTH) / FLAT_FROM, 0)


def first(flags):
    return flags.argmax() if flags.any() else LENGTH


def trend_firings(data, window, confidence):
    return np.array([first(pace.Trend(window, confidence=confidence).scan(each)) for each in data])


def failure_runs(data, block, atol):
    """For each block's mean, the longest run of failures to improve up to then."""
    means = data[:, : LENGTH // block * block].reshape(len(data), -1, block).mean(2)
    best, run, runs = np.full(len(data), np.inf), np.zeros(len(data), int), []
    for values in means.T:
        improved = values < best - atol
        best, run = np.where(improved, values, best), np.where(improved, 0, run + 1)
        runs.append(run)
    return np.maximum.accumulate(np.transpose(runs), axis=1)


def patience_firings(runs, block, patience):
    return np.minimum(((runs < patience).sum(1) + 1) * block - 1, LENGTH)


def score(firings):
    """The share of false alarms, and the mean delay of the others."""
    late = firings[firings >= FLAT_FROM]
    return 1 - len(late) / len(firings), late.mean() - FLAT_FROM if len(late) else np.inf


def best_of(trials):
    """The settings with the least delay, among those with few enough false alarms."""
    scored = [(*score(firings), settings) for settings, firings in trials]
    return min((delay, settings) for alarms, delay, settings in scored if alarms <= FALSE_ALARMS)[1]


def patience_trials(data, blocks):
    for block, atol in itertools.product(blocks, [0, 0.01, 0.03, 0.1, 0.3]):
        runs = failure_runs(data, block, atol)
        for patience in sorted({*range(1, 10), *(SIZES // block).tolist()} - {0}):
            yield (block, atol, patience), patience_firings(runs, block, patience)


def torch_firing(values, _, atol, patience):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, patience=patience - 1, threshold=atol, threshold_mode="abs"
    )
    return first(np.array([scheduler.step(v) or scheduler.get_last_lr()[0] < 1 for v in values]))


def optax_firing(values, block, atol, patience):
    options = {"patience": patience, "rtol": 1e-12, "atol": atol, "accumulation_size": block}
    rule = optax.contrib.reduce_on_plateau(**options)

    def update(state, value):
        state = rule.update({}, state, value=value)[1]
        return state, state.scale < 1

    return first(np.asarray(jax.lax.scan(update, rule.init({"weight": np.float32(0)}), values)[1]))


def main():
    print("| Noise | Fall | Trend | Default confidence | Raw patience | Block patience |")
    print("|---|---|---|---|---|---|")
    for noise, fall in itertools.product(["Gaussian", "spiky", "autocorrelated"], [5, 20]):
        tuning, testing = curves(noise, fall, TUNING, 0), curves(noise, fall, TESTING, 1)
        grid = itertools.product(SIZES[SIZES > 100].tolist(), [0.51, 0.9, 0.999])
        trials = [(each, trend_firings(tuning, *each)) for each in grid]
        choices = best_of(trials), best_of(each for each in trials if each[0][1] == 0.51)
        results = [trend_firings(testing, *settings) for settings in choices]
        for blocks, peer in ([1], torch_firing), (SIZES[SIZES < 1500].tolist(), optax_firing):
            block, atol, patience = best_of(patience_trials(tuning, blocks))
            results.append(patience_firings(failure_runs(testing, block, atol), block, patience))
            # The sweep uses a vectorised copy of the peer's rule, so check it against the real one.
            real = [peer(each, block, atol, patience) for each in testing[:3]]
            assert real == results[-1][:3].tolist()
        cells = [f"{delay:.0f} ({alarms:.1%})" for alarms, delay in map(score, results)]
        print(f"| {noise} | {fall} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
