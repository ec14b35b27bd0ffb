"""How soon does each rule notice that a generated curve has stopped falling? Seeded."""

import itertools

import jax
import numpy as np
import optax
import torch
from curves import NOISES, flattening
from plateau_delays import best_of, first, score, trend_firings

FLAT_FROM, LENGTH = 5000, 10_000
TUNING, TESTING = 300, 1000
SIZES = np.unique(np.geomspace(30, 5000, 60).astype(int))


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
    for noise, fall in itertools.product(NOISES, [5, 20]):
        tuning = flattening(noise, fall, FLAT_FROM, LENGTH, TUNING, 0)
        testing = flattening(noise, fall, FLAT_FROM, LENGTH, TESTING, 1)
        grid = itertools.product(SIZES[SIZES > 100].tolist(), [0.51, 0.9, 0.999])
        trials = [(each, trend_firings(tuning, *each)) for each in grid]
        defaults = [each for each in trials if each[0][1] == 0.51]
        choices = best_of(trials, FLAT_FROM), best_of(defaults, FLAT_FROM)
        results = [trend_firings(testing, *settings) for settings in choices]
        for blocks, peer in ([1], torch_firing), (SIZES[SIZES < 1500].tolist(), optax_firing):
            block, atol, patience = best_of(patience_trials(tuning, blocks), FLAT_FROM)
            results.append(patience_firings(failure_runs(testing, block, atol), block, patience))
            # The sweep uses a vectorised copy of the peer's rule, so check it against the real one.
            real = [peer(each, block, atol, patience) for each in testing[:3]]
            assert real == results[-1][:3].tolist()
        scores = [score(firings, FLAT_FROM) for firings in results]
        cells = [f"{delay:.0f} ({alarms:.1%})" for alarms, delay in scores]
        print(f"| {noise} | {fall} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
