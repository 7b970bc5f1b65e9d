"""Where ε is counted, and noise is calibrated to a budget. Every rounding errs towards more noise or a larger ε."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from scipy.special import log_ndtr

from lightning_wgt.errors import UsageError
from lightning_wgt.privacy.events import Budget, Event, GaussianEvent, LaplaceEvent

Tally = Mapping[Event, int]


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


def epsilon_of(tally: Tally, budget: Budget) -> float:
    """The ε of all events together, at the budget's δ.

    Exact for Gaussian releases on all records. Otherwise an upper bound from privacy loss distributions, on a grid
    that depends on the budget alone, so that the same ledger always gives the same figure.
    """
    return _epsilon_of(frozenset((event, count) for event, count in tally.items() if count), budget)


@lru_cache(maxsize=256)
def _epsilon_of(tally: frozenset[tuple[Event, int]], budget: Budget) -> float:
    whole = {event: count for event, count in tally if isinstance(event, GaussianEvent) and event.sampling_rate == 1}
    others = sorted(((event, count) for event, count in tally if event not in whole), key=repr)
    mu = math.sqrt(math.fsum(count / event.noise_multiplier**2 for event, count in whole.items()))
    if not others:
        return gaussian_epsilon(mu, budget.delta)
    if mu:
        others.append((GaussianEvent(1 / mu), 1))
    epsilon = _loss_distribution_epsilon(others, budget)
    if all(isinstance(event, LaplaceEvent) for event, _ in others):
        return min(epsilon, math.fsum(count / event.noise_multiplier for event, count in others))
    return epsilon


def _loss_distribution_epsilon(tally: list[tuple[Event, int]], budget: Budget) -> float:
    from dp_accounting.pld import privacy_loss_distribution as distributions

    grid = 2e-4 * budget.epsilon
    total = distributions.identity(value_discretization_interval=grid)
    for event, count in tally:
        if isinstance(event, LaplaceEvent):
            one = distributions.from_laplace_mechanism(event.noise_multiplier, value_discretization_interval=grid)
        else:
            one = distributions.from_gaussian_mechanism(
                event.noise_multiplier, sampling_prob=event.sampling_rate, value_discretization_interval=grid
            )
        total = total.compose(one.self_compose(count))
    return float(total.get_epsilon_for_delta(budget.delta))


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
