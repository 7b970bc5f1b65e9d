"""Privacy loss distributions, as objects of the library dp_accounting, on a grid of losses with the step `grid`."""

import bisect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import log_ndtr, ndtr

from lightning_wgt.privacy.events import Budget, Event, LaplaceEvent

LARGEST_EXPONENT = 500


def gaussian_delta(mu: Any, epsilon: Any) -> Any:
    """δ = Φ(−ε/μ + μ/2) − e^ε Φ(−ε/μ − μ/2), in logarithms so that a large ε cannot overflow. It takes arrays too."""
    first = log_ndtr(-epsilon / mu + mu / 2)
    second = epsilon + log_ndtr(-epsilon / mu - mu / 2)
    return np.exp(first) * -np.expm1(np.minimum(second - first, 0.0))


def of_event(event: Event, grid: float) -> Any:
    from dp_accounting.pld import privacy_loss_distribution as distributions
    from dp_accounting.pld import privacy_loss_mechanism as mechanisms

    if isinstance(event, LaplaceEvent):
        return distributions.from_laplace_mechanism(event.noise_multiplier, value_discretization_interval=grid)
    # This is the library's `from_gaussian_mechanism`, with its slow loop over the grid replaced by a closed form.
    rate, kinds, pmfs = event.sampling_rate, mechanisms.AdjacencyType, []
    for kind in (kinds.REMOVE, kinds.ADD)[: 1 + (rate < 1)]:
        loss = mechanisms.GaussianPrivacyLoss(event.noise_multiplier, sampling_prob=rate, adjacency_type=kind)
        bounds = loss.connect_dots_bounds()
        first, last = math.floor(bounds.epsilon_lower / grid), math.ceil(bounds.epsilon_upper / grid)
        epsilons = grid * np.arange(first, last + 1)
        deltas = _sampled_deltas(1 / event.noise_multiplier, rate, epsilons, removing=kind is kinds.REMOVE)
        pmfs.append(_connected(grid, first, last, deltas))
    return distributions.PrivacyLossDistribution(*pmfs)


@np.errstate(all="ignore")
def _sampled_deltas(mu: float, rate: float, epsilons: Any, *, removing: bool) -> Any:
    """Of a Gaussian mechanism on a Poisson sample, against a data set with one record less, or one more."""
    # The part of the sampled mechanism in which the record is not drawn cancels, and leaves a plain Gaussian's δ.
    left = -np.expm1(np.log1p(-rate) + (-epsilons if removing else epsilons))
    if removing:
        return np.where(left > 0, rate * gaussian_delta(mu, epsilons + np.log(left / rate)), -np.expm1(epsilons))
    return np.where(left > 0, left * gaussian_delta(mu, epsilons + np.log(rate / left)), 0.0)


def _connected(grid: float, first: int, last: int, deltas: Any) -> Any:
    """The losses with these δ at the grid's points, by "connect the dots" (Doroshenko et al. 2022).

    Beyond the last point, all loss counts as infinite.
    """
    from dp_accounting.pld import pld_pmf

    return pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(grid, first, last, deltas.clip(0, 1))


def deltas_of(distribution: Any, epsilons: Any) -> Any:
    """As the library's `get_delta_for_epsilon`, whose loop would take most of a calibration's time."""
    deltas = []
    for pmf in (distribution._pmf_remove.to_dense_pmf(), distribution._pmf_add.to_dense_pmf()):
        losses = (pmf._lower_loss + np.arange(len(pmf._probs))) * pmf._discretization
        chances, losses = pmf._probs[losses > epsilons.min()], losses[losses > epsilons.min()]
        # δ(ε) = Σ p · (1 − e^(ε − loss)) over the losses above ε.
        above = len(losses) - np.searchsorted(losses, epsilons, "right")
        one, other = (np.append(0, own[::-1].cumsum())[above] for own in (chances, chances * np.exp(-losses)))
        deltas.append(pmf._infinity_mass + one - np.exp(epsilons) * other)
    return np.maximum(*deltas)


def worst_of(choices: Sequence[Any], grid: float, points: int) -> Any:
    """The distribution whose δ at every ε is the largest of theirs. It may stand for any of them in a composition."""
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

    last = min(points, int(LARGEST_EXPONENT / grid))
    deltas = np.max([deltas_of(own, grid * np.arange(-last, last + 1)) for own in choices], axis=0)
    return PrivacyLossDistribution(_connected(grid, -last, last, deltas))


def epsilon_after_counts(of_counts: float, planned: Any, budget: Budget) -> float:
    """The ε of Gaussian counts with this μ, and then of a mechanism that was chosen by what they gave.

    The usual composition could be too small, since it takes the choice to be independent of the counts' privacy loss
    L. So the `planned` mechanism's curve δ(ε′) is first put under one that no choice affects: a Gaussian mechanism's
    up to ε′ = ε, and level from there on. The total δ is at most that curve's mean at ε′ = ε − L.
    """
    # L is normal. Each slice of it counts with its largest loss, and all beyond the last counts in full.
    scores = np.linspace(-of_counts / 2, 12, 1000)
    losses, shares = of_counts**2 / 2 + of_counts * scores, -np.diff(ndtr(-scores), prepend=1)

    def holds(point: int) -> bool:
        return bool(shares @ gaussian_delta(mus[point], epsilons[point] - losses) + ndtr(-12) <= budget.delta)

    # The budget is a point of the grid, so plans that each keep to it are also found to do so together.
    highest = 2 * budget.epsilon
    while highest < LARGEST_EXPONENT:
        # Between two points, the planned curve is below its value at the left, and the Gaussian above its at the right.
        points = np.arange(2001) / 2000 * highest
        epsilons, mus = (
            points[1:],
            np.maximum.accumulate(_mus_of(points[1:], deltas_of(planned, points[:-1]))),
        )
        if (point := bisect.bisect_left(range(len(mus)), True, key=holds)) < len(mus):
            return float(epsilons[point])
        highest *= 2
    return math.inf


def _mus_of(epsilons: Any, deltas: Any) -> Any:
    """For each ε, a μ whose Gaussian mechanism has at least that δ there."""
    low, high = np.full_like(epsilons, 1e-7), np.full_like(epsilons, 1e7)
    for _ in range(18):
        is_above = gaussian_delta(middle := np.sqrt(low * high), epsilons) >= deltas
        low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return high
