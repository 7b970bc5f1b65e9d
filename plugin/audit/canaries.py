"""An empirical lower bound on ε from one run with many canaries (Steinke, Nasr and Jagielski 2023).

Each canary is put in or left out by a coin. If the run is (ε, δ)-private, no ranking of the canaries can guess many
coins much better than with the chance e^ε / (1 + e^ε).
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

Run = Callable[[NDArray[np.bool_]], NDArray[np.floating]]
"""Runs the mechanism with the marked canaries, and scores all of them from its output alone. Higher means in."""

_SHARES_GUESSED = (0.02, 0.1, 0.4, 1.0)
_LARGEST_BOUND = 20.0


def lower_bound(run: Run, canaries: int, delta: float, confidence: float, coins: np.random.Generator) -> float:
    """With the chance `confidence`, the true ε at `delta` is at least this."""
    included = coins.random(canaries) < 0.5
    ranked = included[np.argsort(run(included), kind="stable")]
    bounds = []
    for share in _SHARES_GUESSED:
        each = max(int(share * canaries / 2), 1)
        right = int(ranked[-each:].sum() + (~ranked[:each]).sum())
        # Several numbers of guesses are tried, so each gets a part of the risk.
        bounds.append(bound_from_guesses(right, 2 * each, canaries, delta, (1 - confidence) / len(_SHARES_GUESSED)))
    return max(bounds)


def highest_bound(canaries: int, delta: float, confidence: float) -> float:
    """What a run without any noise would get. A claim above it cannot be refuted."""
    return lower_bound(lambda included: included * 1.0, canaries, delta, confidence, np.random.default_rng(0))


def bound_from_guesses(right: int, guesses: int, canaries: int, delta: float, risk: float) -> float:
    """The largest ε under which `right` or more right guesses have a chance of at most `risk`."""

    def excess_chance(epsilon: float) -> float:
        chance, below = special.expit(epsilon), np.arange(1, right + 1)
        tail = stats.binom.sf(right - 1, guesses, chance)
        steepest = (stats.binom.pmf(right - below, guesses, chance).cumsum() / below).max(initial=0.0)
        return float(tail + 2 * canaries * delta * steepest - risk)

    if excess_chance(0.0) >= 0:
        return 0.0
    return float(optimize.brentq(excess_chance, 0.0, _LARGEST_BOUND, xtol=1e-4))
