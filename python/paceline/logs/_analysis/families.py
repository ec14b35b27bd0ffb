"""The recipes that logged rates are tried against, simplest first, with first guesses for each."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline import recipes
from paceline._core import Schedule, constant, sgdr
from paceline._support.arguments import checked_in_range

Numbers = dict[str, float]

_LENGTHS = (1.0, 2.0, 8.0)  # Of the log so far: a run may be far from finished.
_MOST_LEVELS = 12
_HIGHEST_POWER = 10  # Above it, a polynomial only mimics an exponential.


class Family(NamedTuple):
    """`text` and `build` spell the same schedule, from the same numbers."""

    text: str
    build: Callable[..., Schedule]
    guesses: list[Numbers]  # Each in the order in which its numbers should be rounded.


def families(steps: NDArray[Any], rates: NDArray[np.float64]) -> Iterator[Family]:
    """For rates that are not all the same."""
    top = int(rates.argmax())
    last, peak, low = float(steps[-1]), float(rates[top]), float(rates[-1])
    if top and low == peak and np.sum(rates == peak) <= np.sum(rates == np.median(rates)) < top:
        yield Family(
            f"linear({{start}}, {{peak}}, {last + 1:.15g})",
            lambda start, peak: recipes.linear(start, peak, last + 1),
            [{"start": 0, "peak": peak}],
        )
    falls = np.flatnonzero(np.diff(rates) < 0)
    rises = np.flatnonzero(np.diff(rates) > 0.25 * peak)
    rises = rises[rises > falls.min(initial=len(rates))]
    if len(rises):
        yield _restarts(_round_steps(steps, rises[:2] + 1), peak, float(rates.min()))
    elif len(falls) and falls[0] and np.any(np.diff(rates[falls[0] :]) > 0):
        yield _triangles(float(steps[falls[0]]), peak, float(rates.min()))

    ramp = float(steps[top]) if top else float(steps[0]) / 2
    at_peak = steps[rates == peak]
    held = float(at_peak[-1]) if len(at_peak) > 1 else ramp
    decays = list(_decays(peak, low, last, held, ramp))
    if top:
        yield from _warmed(Family("{peak}", lambda peak: constant(peak), [{"peak": peak}]), ramp)
    if not top or rates[0] > 0.99 * peak:
        yield from (_with_warmup(each, None) for each in decays)
        yield _exponential(peak, low, last)
    if ramp > 0:
        yield from (_with_warmup(each, ramp) for each in decays)
        guess = {"peak": peak, "warmup": ramp}
        yield Family("inverse_sqrt({peak}, {warmup})", recipes.inverse_sqrt, [guess])
    if top:
        yield from _one_cycles(float(rates[0]), peak, low, last, ramp)
        yield from _warmed(_exponential(peak, low, last), ramp)
        for each in decays[:2]:
            yield list(_warmed(_with_warmup(each, None), ramp))[-1]


def staircases(steps: NDArray[Any], rates: NDArray[np.float64]) -> Iterator[Family]:
    """For a rate that is held, and cut by one factor, perhaps after a warm-up."""
    top = int(rates.argmax())
    changes = top + 1 + np.flatnonzero(np.diff(rates[top:]))
    if not len(changes) or 2 * len(changes) >= len(rates) - top or rates[changes[0]] <= 0:
        return
    peak, places = float(rates[top]), steps[changes].astype(float)
    guess = {"factor": float(rates[changes[0]]) / peak, "peak": peak}
    if not top and len(changes) > 2:
        every = float(np.round(np.diff(places).mean()))
        yield Family(
            f"exponential({{peak}}, {{factor}}, {every:.15g}, staircase=True)",
            lambda peak, factor: recipes.exponential(peak, factor, every, staircase=True),
            [guess],
        )
    if len(changes) > _MOST_LEVELS:
        return

    def cuts(places: NDArray[np.float64], start: float) -> Family:
        milestones = (places - start).tolist()
        listed = ", ".join(f"{each:.15g}" for each in milestones)
        return Family(
            f"multistep({{peak}}, [{listed}], {{factor}})",
            lambda peak, factor: recipes.multistep(peak, milestones, factor),
            [guess],
        )

    choices = _round_steps(steps, changes), places
    if not top:
        yield from (cuts(each, 0) for each in choices)
        return
    # The milestones count from the end of the ramp, so that is settled first.
    ends = [float(steps[top])]
    if top > 1 and (rise := rates[top - 1] - rates[0]) > 0:
        ends.append(round(steps[0] + (peak - rates[0]) * (steps[top - 1] - steps[0]) / rise))
    nearby = dict.fromkeys(end + offset for offset in (0, -1, 1) for end in ends)
    for end in sorted(nearby, key=lambda end: end % 10 != 0):
        yield from (_after_ramp(cuts(each, end), end) for each in choices)


def held_levels(steps: NDArray[Any], rates: NDArray[np.float64]) -> str | None:
    """A few levels that follow no formula, spelled out."""
    starts = np.flatnonzero(np.diff(rates, prepend=np.nan) != 0)
    if len(starts) > min(_MOST_LEVELS, len(rates) / 4):
        return None
    knots = ", ".join(f"({steps[i]:.15g}, {rates[i]:.8g})" for i in starts)
    return f"piecewise([{knots}], 'hold')"


def _round_steps(steps: NDArray[Any], changes: NDArray[np.intp]) -> NDArray[np.float64]:
    """For each change, the roundest step between the line that shows it and the line before."""

    def roundest(before: float, after: float) -> float:
        floors = (after // 10**power * 10**power for power in range(15, -1, -1))
        return next((step for step in floors if step >= max(before, 1)), after)

    return np.array([roundest(*steps[i - 1 : i + 1].tolist()) for i in changes], float)


def _decays(peak: float, low: float, last: float, held: float, ramp: float) -> Iterator[Family]:
    """Their texts end in `{ramp})`, and their builders take `warmup`."""
    guesses = [{"low": low * (n == 1), "peak": peak, "total": n * last} for n in _LENGTHS]

    def plain(recipe: Callable[..., Schedule]) -> Family:
        return Family(
            f"{recipe.__name__}({{peak}}, {{low}}, {{total}}{{ramp}})",
            lambda peak, low, total, warmup: recipe(peak, low, total, warmup=warmup),
            guesses,
        )

    def wsd(shape: str) -> Family:
        ending = "" if shape == "linear" else f", shape={shape!r}"
        starts = [
            {"low": low / n, "peak": peak, "total": held + decay, "decay": decay}
            for n in _LENGTHS[:2]
            for decay in [n * (last - held)]
        ]
        return Family(
            f"wsd({{peak}}, {{total}}{{ramp}}, decay={{decay}}, low={{low}}{ending})",
            lambda peak, total, **rest: recipes.wsd(peak, total, shape=shape, **rest),
            starts,
        )

    yield from map(plain, (recipes.linear, recipes.cosine))
    if ramp < held < last:
        yield from map(wsd, ("linear", "cosine", "geometric", "sqrt"))
    yield plain(recipes.rex)
    yield Family(
        "polynomial({peak}, {low}, {total}, {power}{ramp})",
        _polynomial,
        # A power below 1, such as the usual 0.9, is too steep at its end to be fitted from afar.
        [
            {"power": power, "low": 0, "peak": peak, "total": total}
            for power, total in [(0.9, last + 1), (1.5, 1.1 * last), (1.5, 2 * last)]
        ],
    )


def _polynomial(peak: float, low: float, total: float, power: float, warmup: float) -> Schedule:
    checked_in_range("power", power, 0, _HIGHEST_POWER)
    return recipes.polynomial(peak, low, total, power, warmup=warmup)


def _with_warmup(decay: Family, ramp: float | None) -> Family:
    if ramp is not None:
        guesses = [{**each, "warmup": ramp} for each in decay.guesses]
        return Family(decay.text.replace("{ramp}", ", warmup={warmup}"), decay.build, guesses)
    text = decay.text.replace("{ramp}", ", warmup=0" if decay.text.startswith("wsd") else "")
    return Family(text, lambda **numbers: decay.build(warmup=0, **numbers), decay.guesses)


def _warmed(body: Family, ramp: float) -> Iterator[Family]:
    """After a ramp from 0, and after one from elsewhere."""

    def build(warmup: float, start: float = 0, **rest: float) -> Schedule:
        return recipes.warmup(body.build(**rest), warmup, start)

    guesses = [{**each, "warmup": ramp} for each in body.guesses]
    yield Family(f"warmup({body.text}, {{warmup}})", build, guesses)
    guesses = [{**each, "start": 0} for each in guesses]
    yield Family(f"warmup({body.text}, {{warmup}}, start={{start}})", build, guesses)


def _after_ramp(body: Family, end: float) -> Family:
    return Family(
        f"warmup({body.text}, {end:.15g}, start={{start}})",
        lambda start, **rest: recipes.warmup(body.build(**rest), end, start),
        [{**each, "start": 0} for each in body.guesses],
    )


def _exponential(peak: float, low: float, last: float) -> Family:
    """A factor for each step is too near 1 to fit or to read, so a long run has a longer period."""
    every = 1 if last <= 1000 else 1000
    factor = max(low / peak, 1e-9) ** (every / max(last, 1))
    return Family(
        "exponential({peak}, {factor}" + (")" if every == 1 else f", {every})"),
        lambda peak, factor: recipes.exponential(peak, factor, every),
        [{"peak": peak, "factor": factor}],
    )


def _one_cycles(
    start: float, peak: float, low: float, last: float, ramp: float
) -> Iterator[Family]:
    guesses = [{"peak": peak, "steps": n * last + 1, "rise": ramp / (n * last)} for n in _LENGTHS]
    yield Family("one_cycle({peak}, {steps}, rise={rise})", recipes.one_cycle, guesses)
    yield Family(
        "one_cycle({peak}, {steps}, rise={rise}, start={start}, end={end})",
        recipes.one_cycle,
        [{**each, "start": start, "end": low} for each in guesses],
    )


def _restarts(places: NDArray[Any], peak: float, low: float) -> Family:
    period = float(places[0])
    growth = max(round((places[1] - period) / period), 1) if len(places) > 1 and period else None
    return Family(
        "sgdr({high}, {low}, {period}, growth={growth})",
        sgdr,
        [
            {"growth": each, "period": period, "high": peak, "low": low}
            for each in ([1, 2] if growth is None else [growth])
        ],
    )


def _triangles(up: float, peak: float, low: float) -> Family:
    return Family(
        "cyclic({low}, {high}, {up})", recipes.cyclic, [{"up": up, "low": low, "high": peak}]
    )
