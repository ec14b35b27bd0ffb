"""How soon do Trend and two patience rules notice that a generated curve has stopped falling?

"Raw patience" is torch's ReduceLROnPlateau on every loss. "Block patience" is optax's
reduce_on_plateau on the means of blocks of losses. Each rule is tuned on one set of curves, and
scored on another. Everything is seeded.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
import torch
from curves import NOISES, flattening
from delay_scores import TrendSettings, best_settings, first_firing, score, trend_firings
from tables import Row

FLAT_FROM = 5000  # The step at which the curves stop falling.
LENGTH = 10_000
FALLS = [5, 20]  # How far the curves fall, in standard deviations of the noise.
TUNING_CURVES = 300
TEST_CURVES = 1000
CURVES_CHECKED_ON_PEER = 3

# The lengths, in steps, from which the windows, the blocks and the patiences are chosen.
SPANS = np.unique(np.geomspace(30, 5000, 60).astype(int))
TREND_WINDOWS = SPANS[SPANS > 100].tolist()
DEFAULT_CONFIDENCE = 0.51
CONFIDENCES = [DEFAULT_CONFIDENCE, 0.9, 0.999]
BLOCK_SIZES = SPANS[SPANS < 1500].tolist()
TOLERANCES = [0, 0.01, 0.03, 0.1, 0.3]
SHORT_PATIENCES = range(1, 10)


class PatienceSettings(NamedTuple):
    block_size: int  # How many losses are averaged into one value.
    atol: float  # A value must beat the best by more than this.
    patience: int  # How many values in a row must fail to.


def longest_failure_streaks(curves: np.ndarray, block_size: int, atol: float) -> np.ndarray:
    """For each curve and block, the most blocks in a row so far that failed to beat the best."""
    whole_blocks = curves[:, : LENGTH // block_size * block_size]
    block_means = whole_blocks.reshape(len(curves), -1, block_size).mean(2)

    # These have one entry for each curve, so that all the curves advance together.
    best = np.full(len(curves), np.inf)
    streak = np.zeros(len(curves), int)
    streaks = []
    for means in block_means.T:
        improved = means < best - atol
        best = np.where(improved, means, best)
        streak = np.where(improved, 0, streak + 1)
        streaks.append(streak)
    return np.maximum.accumulate(np.transpose(streaks), axis=1)


def patience_firings(longest_streaks: np.ndarray, settings: PatienceSettings) -> np.ndarray:
    """For each curve, the last step of the block in which the patience runs out, or `LENGTH`."""
    blocks_before_firing = (longest_streaks < settings.patience).sum(1)
    return np.minimum((blocks_before_firing + 1) * settings.block_size - 1, LENGTH)


def patience_trials(
    curves: np.ndarray, block_sizes: Sequence[int]
) -> Iterator[tuple[PatienceSettings, np.ndarray]]:
    """All the settings that are tried for a patience rule, with their firings."""
    for block_size, atol in itertools.product(block_sizes, TOLERANCES):
        longest_streaks = longest_failure_streaks(curves, block_size, atol)
        spans_in_blocks = (SPANS // block_size).tolist()
        patiences = {*SHORT_PATIENCES, *spans_in_blocks} - {0}
        for patience in sorted(patiences):
            settings = PatienceSettings(block_size, atol, patience)
            yield settings, patience_firings(longest_streaks, settings)


def torch_firing(losses: np.ndarray, settings: PatienceSettings) -> int:
    """The step at which the real ReduceLROnPlateau first cuts. The block size must be 1."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    # torch cuts one failure after its patience has been used up.
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, patience=settings.patience - 1, threshold=settings.atol, threshold_mode="abs"
    )
    has_cut = []
    for loss in losses:
        scheduler.step(loss)
        has_cut.append(scheduler.get_last_lr()[0] < 1)
    return first_firing(np.array(has_cut))


def optax_firing(losses: np.ndarray, settings: PatienceSettings) -> int:
    """The step at which the real reduce_on_plateau first cuts."""
    rule = optax.contrib.reduce_on_plateau(
        patience=settings.patience,
        rtol=1e-12,
        atol=settings.atol,
        accumulation_size=settings.block_size,
    )

    def take_loss(state: optax.OptState, loss: jax.Array) -> tuple[optax.OptState, jax.Array]:
        _, state = rule.update({}, state, value=loss)
        return state, state.scale < 1

    first_state = rule.init({"weight": np.float32(0)})
    _, has_cut = jax.lax.scan(take_loss, first_state, losses)
    return first_firing(np.asarray(has_cut))


def tune_trends(curves: np.ndarray) -> tuple[TrendSettings, TrendSettings]:
    """The best Trend at any confidence, and the best at the default confidence."""
    trials = []
    default_trials = []
    for window, confidence in itertools.product(TREND_WINDOWS, CONFIDENCES):
        settings = TrendSettings(window, confidence)
        trial = (settings, trend_firings(curves, settings))
        trials.append(trial)
        if confidence == DEFAULT_CONFIDENCE:
            default_trials.append(trial)
    return best_settings(trials, FLAT_FROM), best_settings(default_trials, FLAT_FROM)


def tuned_patience_firings(
    tuning_curves: np.ndarray,
    test_curves: np.ndarray,
    block_sizes: Sequence[int],
    peer_firing: Callable[[np.ndarray, PatienceSettings], int],
) -> np.ndarray:
    """Tune a patience rule, and return its firings on the test curves."""
    settings = best_settings(patience_trials(tuning_curves, block_sizes), FLAT_FROM)
    longest_streaks = longest_failure_streaks(test_curves, settings.block_size, settings.atol)
    firings = patience_firings(longest_streaks, settings)

    # Those come from a vectorised copy of the peer's rule, so some are checked on the real one.
    checked_curves = test_curves[:CURVES_CHECKED_ON_PEER]
    real_firings = [peer_firing(losses, settings) for losses in checked_curves]
    assert real_firings == firings[:CURVES_CHECKED_ON_PEER].tolist()
    return firings


def score_cell(firings: np.ndarray) -> str:
    """The mean delay in steps, and the share of false alarms."""
    false_alarms, delay = score(firings, FLAT_FROM)
    return f"{delay:.0f} ({false_alarms:.1%})"


def table() -> Iterator[Row]:
    rules = ["Trend", "Default confidence", "Raw patience", "Block patience"]
    yield "Noise", "Fall", *rules
    for noise, fall in itertools.product(NOISES, FALLS):
        tuning_curves = flattening(noise, fall, FLAT_FROM, LENGTH, TUNING_CURVES, seed=0)
        test_curves = flattening(noise, fall, FLAT_FROM, LENGTH, TEST_CURVES, seed=1)
        best_trend, default_trend = tune_trends(tuning_curves)
        firings_by_rule = [
            trend_firings(test_curves, best_trend),
            trend_firings(test_curves, default_trend),
            tuned_patience_firings(tuning_curves, test_curves, [1], torch_firing),
            tuned_patience_firings(tuning_curves, test_curves, BLOCK_SIZES, optax_firing),
        ]
        cells = [score_cell(firings) for firings in firings_by_rule]
        yield noise, fall, *cells
