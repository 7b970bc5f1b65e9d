"""Where ε is counted, and noise is calibrated to a budget. Every rounding errs towards more noise or a larger ε."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from scipy.special import log_ndtr

from lightning_wgt.errors import UsageError
from lightning_wgt.privacy.events import Budget, Event, GaussianEvent, LaplaceEvent

Tally = Mapping[Event, int]
_Frozen = frozenset[tuple[Event, int]]
_GRID_POINTS_IN_EPSILON, _LARGEST_EXPONENT = 5000, 500


def gaussian_delta(mu: float, epsilon: float) -> float:
    """δ = Φ(−ε/μ + μ/2) − e^ε Φ(−ε/μ − μ/2), in logarithms so that a large ε cannot overflow."""
    first = log_ndtr(-epsilon / mu + mu / 2)
    second = epsilon + log_ndtr(-epsilon / mu - mu / 2)
    return float(math.exp(first) * -math.expm1(min(second - first, 0.0)))


def _smallest(holds: Callable[[float], bool], guess: float, precision: float) -> float:
    """Bisect for the point above which `holds` is true, and return a value at which it was seen to hold."""
    low = high = guess
    if holds(guess):
        while holds(low := low / 1.5):
            high = low
            if high < 1e-12:
                return high
    else:
        while not holds(high := high * 1.5):
            low = high
            if high > 1e12:
                raise UsageError("No amount of noise can be shown to meet this budget. Raise epsilon or delta.")
    while high > low * (1 + precision):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def gaussian_epsilon(mu: float, delta: float) -> float:
    if mu == 0 or gaussian_delta(mu, 0.0) <= delta:
        return 0.0
    return _smallest(lambda epsilon: gaussian_delta(mu, epsilon) <= delta, mu, 1e-13)


def gaussian_mu(budget: Budget) -> float:
    """The μ = √Σ(Δ/σ)² that Gaussian releases may share. A billionth is kept back for the rounding of shares."""
    sigma = _smallest(lambda sigma: gaussian_delta(1 / sigma, budget.epsilon) <= budget.delta, 1.0, 1e-13)
    return (1 - 1e-9) / sigma


def epsilon_of(tally: Tally, budget: Budget, choices: Sequence[Sequence[Tally]] = ()) -> float:
    """The ε of all events together, at the budget's δ. Of each item of `choices`, any one tally is added to them.

    Exact for Gaussian releases on all records. Otherwise an upper bound from privacy loss distributions, on a grid
    that depends on the budget alone, so that the same ledger always gives the same figure.
    """
    return _epsilon_of(_frozen(tally), tuple(frozenset(map(_frozen, own)) for own in choices), budget)


def split_off_mu(tally: Tally) -> tuple[float, dict[Event, int]]:
    """The μ of the Gaussian releases on all records, and the other events."""
    whole = {event: n for event, n in tally.items() if isinstance(event, GaussianEvent) and event.sampling_rate == 1}
    mu = math.sqrt(math.fsum(count / event.noise_multiplier**2 for event, count in whole.items()))
    return mu, {event: count for event, count in tally.items() if event not in whole}


def _frozen(tally: Tally) -> _Frozen:
    return frozenset((event, count) for event, count in tally.items() if count)


@lru_cache(maxsize=256)
def _epsilon_of(tally: _Frozen, choices: tuple[frozenset[_Frozen], ...], budget: Budget) -> float:
    mu, others = split_off_mu(dict(tally))
    if not others and not choices:
        return gaussian_epsilon(mu, budget.delta)
    grid = 1 / _GRID_POINTS_IN_EPSILON * budget.epsilon
    total = _distribution(tally, grid)
    for own in choices:
        total = total.compose(_worst_of(own, grid))
    epsilon = float(total.get_epsilon_for_delta(budget.delta))
    if not mu and not choices and all(isinstance(event, LaplaceEvent) for event in others):
        return min(epsilon, math.fsum(count / event.noise_multiplier for event, count in others.items()))
    return epsilon


def _distribution(tally: _Frozen, grid: float) -> Any:
    mu, others = split_off_mu(dict(tally))
    total = _composed(frozenset(others.items()), grid)
    return total.compose(_repeated(GaussianEvent(1 / mu), 1, grid)) if mu else total


@lru_cache(maxsize=4)
def _composed(tally: _Frozen, grid: float) -> Any:
    from dp_accounting.pld import privacy_loss_distribution as distributions

    total = distributions.identity(value_discretization_interval=grid)
    for event, count in sorted(tally, key=repr):
        total = total.compose(_repeated(event, count, grid))
    return total


def _repeated(event: Event, count: int, grid: float) -> Any:
    from dp_accounting.pld import privacy_loss_distribution as distributions

    if isinstance(event, LaplaceEvent):
        one = distributions.from_laplace_mechanism(event.noise_multiplier, value_discretization_interval=grid)
    else:
        one = distributions.from_gaussian_mechanism(
            event.noise_multiplier, sampling_prob=event.sampling_rate, value_discretization_interval=grid
        )
    return one.self_compose(count)


@lru_cache(maxsize=64)
def _worst_of(tallies: frozenset[_Frozen], grid: float) -> Any:
    """The distribution whose δ at every ε is the largest of theirs, by "connect the dots" (Doroshenko et al. 2022).

    It may stand for any of them in a composition. Beyond the last point, all loss counts as infinite.
    """
    import numpy as np
    from dp_accounting.pld import pld_pmf, privacy_loss_distribution

    last = min(6 * _GRID_POINTS_IN_EPSILON, int(_LARGEST_EXPONENT / grid))
    epsilons = grid * np.arange(-last, last + 1)
    deltas = np.max([_distribution(tally, grid).get_delta_for_epsilon(epsilons) for tally in tallies], axis=0)
    losses = pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(grid, -last, last, deltas.clip(0, 1))
    return privacy_loss_distribution.PrivacyLossDistribution(losses)


def calibrate(
    event_with: Callable[[float], Event], count: int, budget: Budget, guess: float = 1.0, beside: Sequence[Event] = ()
) -> Event:
    """The event with the least noise multiplier, to 0.1%, of which `count` fit in the budget with those `beside`."""

    def fits(noise: float) -> bool:
        return epsilon_of(Counter({event_with(noise): count}) + Counter(beside), budget) <= budget.epsilon

    return event_with(_smallest(fits, guess, 1e-3))


def calibrate_sampled_gaussian(
    sampling_rate: float, steps: int, budget: Budget, beside: Sequence[Event] = ()
) -> GaussianEvent:
    # The central limit μ = q·√(T(e^(1/σ²) − 1)) starts the search where the distributions are still small.
    guess = math.log1p((gaussian_mu(budget) / sampling_rate) ** 2 / steps) ** -0.5
    event = calibrate(lambda noise: GaussianEvent(noise, sampling_rate), steps, budget, guess, beside)
    return GaussianEvent(event.noise_multiplier, sampling_rate)
