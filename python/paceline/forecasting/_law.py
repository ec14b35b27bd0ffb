"""The law of a run's loss, fitted by Bayesian linear regression on a grid of its forms.

A level is the logarithm of the loss, and the law is:

    level = C + A * power_term - B * drop_effect + walk + noise

A is called the slope here, and B the gain. The walk is Brownian in the logarithm of the step.
With u the learning rate as a share of its peak:

    power_term     = (x**-alpha - 1) / alpha
    x              = S(t) / S(now), where S is the sum of u**r so far
    drop_effect(t) = the sum over the steps k after the warm-up of
                     (u[k-1]**p - u[k]**p) * (1 - (1 + lag / T)**-beta),
                     where lag is the sum of u from k to t

So the loss falls as a power of the progress made, and each drop of the rate gains more after a lag.
This follows the idea of the Multi-Power Law (Luo et al., 2025).

For each alpha, r, p, T and beta on a grid, A, B and C are a linear regression, and the answers are
averaged by their evidence. That also weighs two priors: a narrow one that suits long runs of
language models, and a wide one that suits nearly any run. Short runs start with the odds on the
wide one, and they are even at 4,000 updates.
"""

from typing import NamedTuple

import numpy as np

from paceline._diagnosis.curve import Floats, Indices
from paceline.forecasting._bins import Bins
from paceline.forecasting._rates import PROGRESS_POWERS, SampledSchedule


class _Normal(NamedTuple):
    mean: float
    deviation: float


class _Prior(NamedTuple):
    """What is believed about a run's levels before they are seen."""

    log_alpha: _Normal  # The logarithm of the power law's exponent.
    slope: _Normal  # A: the fall as the progress grows by a factor of e.
    gain: _Normal  # B: the fall as the rate drops to 0.
    # How far the level may stray from the law as the step grows by a factor of e.
    walk_deviations: tuple[float, ...]
    misfit: float  # The law's own error, as a share of the fall that is still to come.


# This prior was chosen on long runs of language models.
_NARROW_PRIOR = _Prior(
    log_alpha=_Normal(-0.8, 0.3),
    slope=_Normal(0.045, 0.015),
    gain=_Normal(0.078, 0.02),
    walk_deviations=(0.001,),
    misfit=0.1,
)
# This prior was chosen on small tasks of many kinds.
_WIDE_PRIOR = _Prior(
    log_alpha=_Normal(-0.7, 0.8),
    slope=_Normal(0.05, 0.2),
    gain=_Normal(0.5, 0.6),
    walk_deviations=(0.003, 0.012, 0.05, 0.2),
    misfit=0.5,
)
# The evidence weighs the two priors. A run of this many updates starts with even odds, and a
# shorter one with the odds on the wide prior, since a short, noisy run can look like a long one.
_EVEN_ODDS_UPDATES = 4000

_LEAST_ERROR = 0.001  # The law's error in a level is never taken to be smaller than this.
_ALPHA_GRID = np.linspace(-2.5, 2.5, 11)  # In standard deviations of `log_alpha`.
_DRAW_COUNT = 256  # How many points of the grid stand for the posterior.
# As a share of the progress so far. The power law is infinite at a progress of 0.
_LEAST_PROGRESS = 0.01


class Mixture(NamedTuple):
    """Equally likely normal distributions of the level, with a row each and a column per step."""

    means: Floats
    variances: Floats


class FittedLaw:
    """The posterior of the law, given a run's bins and the schedule that it `used`."""

    def __init__(self, bins: Bins, used: SampledSchedule) -> None:
        updates = bins.steps[-1] / used.steps_per_update
        narrow_odds = (updates / _EVEN_ODDS_UPDATES) ** 2
        progress = used.progress(bins.steps)
        drop_effects = used.drop_effect(bins.steps)
        self._fits = [
            _GridFit(_NARROW_PRIOR, narrow_odds, bins, progress, drop_effects),
            _GridFit(_WIDE_PRIOR, 1, bins, progress, drop_effects),
        ]
        self._draws = _draw_grid_points(self._fits)

    def predict(self, plan: SampledSchedule, steps: Floats) -> Mixture:
        """Return the distribution of the level at each step, under the plan."""
        progress = plan.progress(steps)
        drop_effects = plan.drop_effect(steps)
        mixtures = [
            fit.predict(draws, steps, progress, drop_effects)
            for fit, draws in zip(self._fits, self._draws, strict=True)
        ]
        return Mixture(
            means=np.concatenate([mixture.means for mixture in mixtures]),
            variances=np.concatenate([mixture.variances for mixture in mixtures]),
        )


def _draw_grid_points(fits: list["_GridFit"]) -> list[Indices]:
    """Draw points from all the grids by their weights. Return each fit's, as flat indices."""
    log_weights = np.concatenate([fit.log_weights.ravel() for fit in fits])
    cumulative_weights = np.cumsum(np.exp(log_weights - log_weights.max()))
    # The draws are evenly spaced and not random, so that the same run always gets the same answer.
    quantiles = (np.arange(_DRAW_COUNT) + 0.5) / _DRAW_COUNT
    draws = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])

    draws_by_fit = []
    start = 0
    for fit in fits:
        end = start + fit.log_weights.size
        draws_by_fit.append(draws[(start <= draws) & (draws < end)] - start)
        start = end
    return draws_by_fit


class _Coefficients(NamedTuple):
    """The posterior of the slope and the gain, at each point of the grid."""

    slope: Floats
    gain: Floats
    slope_variance: Floats
    gain_variance: Floats
    covariance: Floats

    def select(self, draws: Indices) -> "_Coefficients":
        """Return the points that have those flat indices, each field as one column."""
        return _Coefficients(*(field.reshape(-1, 1)[draws] for field in self))


class _GridFit:
    """The regression at every point of the grid, under one prior.

    Arrays over the grid have the axes (size of the walk, form of the power term, form of the drop
    effect).

    Args:
        prior: The prior.
        prior_odds: Its weight against the other prior, before the evidence.
        bins: The run's losses.
        progress: `SampledSchedule.progress` at the bins.
        drop_effects: `SampledSchedule.drop_effect` at the bins.

    Attributes:
        log_weights: The logarithm of each point's posterior weight, up to a constant.
    """

    def __init__(
        self, prior: _Prior, prior_odds: float, bins: Bins, progress: Floats, drop_effects: Floats
    ) -> None:
        self._prior = prior
        self._steps = bins.steps
        self._last_level = bins.levels[-1]
        self._levels = bins.levels - self._last_level
        self._alphas = np.exp(prior.log_alpha.mean + prior.log_alpha.deviation * _ALPHA_GRID)
        self._walk_variances = np.square(prior.walk_deviations)[:, None, None]
        self._progress_now = np.maximum(progress[:, -1:], np.finfo(float).tiny)
        self._power_terms = self._compute_power_terms(progress)
        self._drop_effects = drop_effects

        covariance = self._covariance_with_bins(bins.steps) + np.diag(bins.noise**2)
        self._precision = np.linalg.inv(covariance)
        self._coefficients, deviance = self._regress(covariance)
        self.log_weights: Floats = np.log(prior_odds / len(prior.walk_deviations)) - deviance / 2

    def predict(
        self, draws: Indices, steps: Floats, progress: Floats, drop_effects: Floats
    ) -> Mixture:
        """Return the distribution of the level at each step, for the drawn points of the grid."""
        walk, power_form, drop_form = np.unravel_index(draws, self.log_weights.shape)
        fitted = self._coefficients.select(draws)
        power_terms = self._compute_power_terms(progress)

        # The walk carries a share of each bin's residual over to the new steps. The coefficients
        # multiply only the parts of the two terms that this does not already account for.
        covariance = self._covariance_with_bins(steps)
        carried_shares = self._precision @ covariance
        new_power = (power_terms - self._power_terms @ carried_shares)[walk, power_form]
        new_drop = (drop_effects - self._drop_effects @ carried_shares)[walk, drop_form]
        carried_level = self._last_level + (self._levels @ carried_shares)[walk]
        means = carried_level + fitted.slope * new_power - fitted.gain * new_drop

        distances = np.abs(np.log(steps / self._steps[-1]))
        prior_variance = 1 + self._walk_variances[:, 0] * distances
        walk_variance = (prior_variance - (covariance * carried_shares).sum(1))[walk]

        fit_variance = fitted.slope_variance * new_power**2 + fitted.gain_variance * new_drop**2
        fit_variance -= 2 * fitted.covariance * new_power * new_drop

        fall_from_progress = fitted.slope * np.minimum(power_terms[power_form], 0)
        further_drops = np.maximum(drop_effects - self._drop_effects[:, -1:], 0)[drop_form]
        fall_from_drops = fitted.gain * further_drops
        misfit_variance = self._prior.misfit**2 * (fall_from_progress**2 + fall_from_drops**2)
        return Mixture(means, walk_variance + fit_variance + misfit_variance + _LEAST_ERROR**2)

    def _regress(self, covariance: Floats) -> tuple[_Coefficients, Floats]:
        """Return the coefficients, and the deviance: -2 times the log of each point's weight."""
        slope_prior = self._prior.slope
        gain_prior = self._prior.gain
        weighted_power = self._power_terms @ self._precision
        weighted_drop = self._drop_effects @ self._precision

        # The normal equations are:
        #     slope_diagonal * slope + off_diagonal * gain = slope_target
        #     off_diagonal * slope + gain_diagonal * gain = gain_target
        power_squares = (weighted_power * self._power_terms).sum(-1)[:, :, None]
        drop_squares = (weighted_drop * self._drop_effects).sum(-1)[:, None, :]
        slope_diagonal = power_squares + slope_prior.deviation**-2
        gain_diagonal = drop_squares + gain_prior.deviation**-2
        off_diagonal = -weighted_power @ self._drop_effects.T
        power_products = (weighted_power @ self._levels)[:, :, None]
        drop_products = (weighted_drop @ self._levels)[:, None, :]
        slope_target = slope_prior.mean / slope_prior.deviation**2 + power_products
        gain_target = gain_prior.mean / gain_prior.deviation**2 - drop_products

        determinant = slope_diagonal * gain_diagonal - off_diagonal**2
        slope = (slope_target * gain_diagonal - gain_target * off_diagonal) / determinant
        slope = np.maximum(slope, 0)  # More progress never raises the loss.
        gain = (gain_target - slope * off_diagonal) / gain_diagonal
        coefficients = _Coefficients(
            slope=slope,
            gain=gain,
            slope_variance=gain_diagonal / determinant,
            gain_variance=slope_diagonal / determinant,
            covariance=-off_diagonal / determinant,
        )

        explained = slope * slope_target + gain * gain_target
        deviance = self._unfitted_deviance(covariance) - explained + np.log(determinant)
        return coefficients, deviance

    def _unfitted_deviance(self, covariance: Floats) -> Floats:
        """Return the deviance of the levels and of the priors, with the slope and the gain at 0."""
        _, log_determinant = np.linalg.slogdet(covariance)
        of_levels = self._levels @ self._precision @ self._levels + log_determinant
        of_coefficients = _deviance_at_zero(self._prior.slope) + _deviance_at_zero(self._prior.gain)
        of_alphas = np.tile(_ALPHA_GRID**2, len(PROGRESS_POWERS))
        return np.asarray(of_levels[:, None, None] + of_coefficients + of_alphas[:, None])

    def _compute_power_terms(self, progress: Floats) -> Floats:
        """Return (x**-alpha - 1) / alpha, where x is the progress as a share of that so far.

        There is a row for each pair of a progress power and an alpha. Every row is 0 at the last
        bin, and there falls at a slope of 1 against the logarithm of the progress.
        """
        alphas = self._alphas[:, None]
        log_progress = np.log(np.maximum(progress / self._progress_now, _LEAST_PROGRESS))
        terms = np.expm1(-alphas * log_progress[:, None, :]) / alphas
        return np.asarray(terms.reshape(-1, progress.shape[1]))

    def _covariance_with_bins(self, steps: Floats) -> Floats:
        """Return the covariance of C plus the walk, with the axes (size of the walk, bin, step).

        The walk is 0 at the last bin, and C has a variance of 1.
        """
        bin_times = np.log(self._steps[:, None] / self._steps[-1])
        step_times = np.log(steps / self._steps[-1])
        twice_shared_time = abs(bin_times) + abs(step_times) - abs(bin_times - step_times)
        return np.asarray(1 + self._walk_variances * twice_shared_time / 2)


def _deviance_at_zero(prior: _Normal) -> float:
    """Return -2 times the log of the density at 0, up to a constant."""
    return float((prior.mean / prior.deviation) ** 2 + 2 * np.log(prior.deviation))
