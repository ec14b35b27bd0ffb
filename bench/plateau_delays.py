"""How soon does Plateau notice that a generated curve has stopped falling? Seeded.

Beside it is the Trend that was tuned for each kind of curve, and so knows when it flattens.
"""

import itertools

import numpy as np
from curves import NOISES, flattening

import paceline as pace

FALSE_ALARMS = 0.04  # A margin, so that fresh curves stay near 5%.
# Where the curves flatten, their length, and how many are used for tuning and for testing.
SETTINGS = [
    (300, 1200, 300, 1000),
    (1000, 3000, 200, 1000),
    (3000, 6000, 100, 500),
    (10_000, 16_000, 50, 300),
    (100_000, 150_000, 25, 100),
]


def first(flags):
    return flags.argmax() if flags.any() else len(flags)


def trend_firings(data, window, confidence):
    return np.array([first(pace.Trend(window, confidence=confidence).scan(each)) for each in data])


def score(firings, flat_from, average=np.mean):
    """The share of false alarms, and the average delay of the others."""
    late = firings[firings >= flat_from]
    return 1 - len(late) / len(firings), average(late) - flat_from if len(late) else np.inf


def best_of(trials, flat_from, average=np.mean):
    """The settings with the least delay, among those with few enough false alarms."""
    scored = [(*score(firings, flat_from, average), settings) for settings, firings in trials]
    return min((delay, settings) for alarms, delay, settings in scored if alarms <= FALSE_ALARMS)[1]


def tuned_trend(data, flat_from):
    """Its window and confidence. A longer window only adds delay, once one is quiet enough."""
    trials = []
    for confidence in 0.51, 0.9:
        for window in np.geomspace(4 * flat_from**0.4, 2 * flat_from, 24).astype(int).tolist():
            # The first few curves are enough to rule out most short windows.
            if (trend_firings(data[:6, :flat_from], window, confidence) < flat_from).sum() > 2:
                continue
            trials.append(((window, confidence), trend_firings(data, window, confidence)))
            if score(trials[-1][1], flat_from)[0] <= FALSE_ALARMS:
                break
    return best_of(trials, flat_from, np.median)


def main():
    print("| Noise | Fall | N | Plateau | Tuned Trend | Its window |")
    print("|---|---|---|---|---|---|")
    for noise, fall, setting in itertools.product(NOISES, [5, 20], SETTINGS):
        flat_from, length, tuning, testing = setting
        chosen = tuned_trend(flattening(noise, fall, flat_from, length, tuning, 0), flat_from)
        data = flattening(noise, fall, flat_from, length, testing, 1)
        ours = np.array([first(pace.Plateau().scan(each)) for each in data])
        scores = [
            score(each, flat_from, np.median) for each in (ours, trend_firings(data, *chosen))
        ]
        cells = " | ".join(f"{delay / flat_from:.2f} ({alarms:.1%})" for alarms, delay in scores)
        print(f"| {noise} | {fall} | {flat_from:,} | {cells} | {chosen[0]:,} |", flush=True)


if __name__ == "__main__":
    main()
