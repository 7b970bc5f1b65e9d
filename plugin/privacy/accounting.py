"""Where ε is counted, and noise is calibrated to a budget. Every rounding errs towards more noise or a larger ε."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from scipy.optimize import brentq

from lightning_wgt.errors import UsageError
from lightning_wgt.privacy import loss_distributions
from lightning_wgt.privacy.events import Budget, Event, GaussianEvent, LaplaceEvent, sets_plan
from lightning_wgt.privacy.loss_distributions import gaussian_delta

Tally = Mapping[Event, int]
_Frozen = frozenset[tuple[Event, int]]
_GRID_POINTS_IN_EPSILON = 5000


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
    """The μ of the plain Gaussian releases on all records, and the other events."""
    return _split(tally, lambda event: event == GaussianEvent(event.noise_multiplier))


def _split(tally: Tally, is_taken: Callable[[Event], bool]) -> tuple[float, dict[Event, int]]:
    mu = math.sqrt(math.fsum(count / event.noise_multiplier**2 for event, count in tally.items() if is_taken(event)))
    return mu, {event: count for event, count in tally.items() if not is_taken(event)}


def _frozen(tally: Tally) -> _Frozen:
    return frozenset((event, count) for event, count in tally.items() if count)


@lru_cache(maxsize=256)
def _epsilon_of(tally: _Frozen, choices: tuple[frozenset[_Frozen], ...], budget: Budget) -> float:
    of_counts, rest = _split(dict(tally), sets_plan)
    mu, others = split_off_mu(rest)
    if not others and not choices and not (mu and of_counts):
        return gaussian_epsilon(mu or of_counts, budget.delta)
    grid = 1 / _GRID_POINTS_IN_EPSILON * budget.epsilon
    total = _distribution(_frozen(rest), grid)
    for own in choices:
        counts, rests = zip(*(_split(dict(one), sets_plan) for one in own), strict=True)
        total, of_counts = (
            total.compose(_worst_of(frozenset(map(_frozen, rests)), grid)),
            math.hypot(of_counts, max(counts)),
        )
    if of_counts:
        if 5 * budget.epsilon <= loss_distributions.LARGEST_EXPONENT:
            return loss_distributions.epsilon_after_counts(of_counts, total, budget)
        # That bound would overflow here, and adding the two ε is always right.
        return float(total.get_epsilon_for_delta(budget.delta / 2)) + gaussian_epsilon(of_counts, budget.delta / 2)
    epsilon = float(total.get_epsilon_for_delta(budget.delta))
    if not mu and not choices and all(isinstance(event, LaplaceEvent) for event in others):
        return min(epsilon, math.fsum(count / event.noise_multiplier for event, count in others.items()))
    return epsilon


def _distribution(tally: _Frozen, grid: float) -> Any:
    mu, others = split_off_mu(dict(tally))
    total = _composed(frozenset(others.items()), grid)
    return total.compose(loss_distributions.of_event(GaussianEvent(1 / mu), grid)) if mu else total


@lru_cache(maxsize=4)
def _composed(tally: _Frozen, grid: float) -> Any:
    from dp_accounting.pld import privacy_loss_distribution as distributions

    total = distributions.identity(value_discretization_interval=grid)
    for event, count in sorted(tally, key=repr):
        total = total.compose(loss_distributions.of_event(event, grid).self_compose(count))
    return total


@lru_cache(maxsize=64)
def _worst_of(tallies: frozenset[_Frozen], grid: float) -> Any:
    return loss_distributions.worst_of(
        [_distribution(tally, grid) for tally in tallies], grid, 6 * _GRID_POINTS_IN_EPSILON
    )


def calibrate(event_with: Callable[[float], Event], count: int, budget: Budget, guess: float = 1.0) -> Event:
    """The event with the least noise multiplier, to 0.1%, of which `count` fit in the budget."""

    def fits(noise: float) -> bool:
        return epsilon_of({event_with(noise): count}, budget) <= budget.epsilon

    return event_with(_smallest(fits, guess, 1e-3))


def calibrate_sampled_gaussian(
    sampling_rate: float, steps: int, budget: Budget, beside: Sequence[Event] = ()
) -> GaussianEvent:
    """The same for Poisson samples, with the events `beside` them. Each try is slow, so it interpolates."""

    def excess(noise: float) -> float:
        tally = Counter[Event]({GaussianEvent(noise, sampling_rate): steps}) + Counter(beside)
        return min(epsilon_of(tally, budget) / budget.epsilon, 10) - 1

    # The central limit μ = q·√(T(e^(1/σ²) − 1)) starts the search where the distributions are still small.
    guess = math.log1p((gaussian_mu(budget) / sampling_rate) ** 2 / steps) ** -0.5
    noise = _smallest(lambda noise: excess(noise) <= 0, guess, 1.0)
    if excess(noise / 1.5) > 0:
        noise = brentq(excess, noise / 1.5, noise, rtol=5e-4)
    while excess(noise) > 0:
        noise *= 1.0005
    return GaussianEvent(noise, sampling_rate)
