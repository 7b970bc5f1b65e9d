"""What a run spends, and the one place where the ε of several runs is added up."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_wgt.privacy.accounting import Tally, epsilon_of, gaussian_mu, split_off_mu
from lightning_wgt.privacy.events import Budget, Event, GaussianEvent, event_from_json, event_to_json


@dataclass(frozen=True)
class Spending:
    purpose: str
    unit: str
    """`"image"` or `"patient"`."""
    budget: Budget
    sites: tuple[Tally, ...]
    """The events at each site. A person is at one of them."""

    def allows(self, site: int, events: Tally) -> bool:
        """Whether `events` reveal no more than those that were stated for `site`."""
        (mu, others), (stated_mu, left) = split_off_mu(events), split_off_mu(self.sites[site])
        for event, count in others.items():
            stated = next((own for own in left if _is_as_private(event, own) and left[own] >= count), None)
            if stated is None:
                return False
            left[stated] -= count
        return mu <= stated_mu * (1 + 5e-10)  # `gaussian_mu` keeps back twice this for rounding.

    def to_json(self) -> dict[str, Any]:
        sites = [[event_to_json(event) | {"count": count} for event, count in own.items()] for own in self.sites]
        return {"purpose": self.purpose, "unit": self.unit, **vars(self.budget), "sites": sites}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Spending":
        sites = tuple(dict(map(_counted, own)) for own in fields["sites"])
        return cls(fields["purpose"], fields["unit"], Budget(fields["epsilon"], fields["delta"]), sites)


def _counted(fields: dict[str, Any]) -> tuple[Event, int]:
    return event_from_json({name: value for name, value in fields.items() if name != "count"}), int(fields["count"])


def _is_as_private(event: Event, stated: Event) -> bool:
    has_more_noise = event.noise_multiplier >= stated.noise_multiplier
    return has_more_noise and replace(event, noise_multiplier=stated.noise_multiplier) == stated


def whole_budget(budget: Budget) -> Tally:
    """One event that stands for any Gaussian releases on all records that together keep to `budget`."""
    return {GaussianEvent(1 / gaussian_mu(budget)): 1}


def total_epsilon(runs: Sequence[Spending], delta: float) -> float:
    """The ε at `delta` for a person who is in every run, at whichever of its sites is the worst for them."""
    if not runs:
        return 0.0
    together, choices = Counter[Event](), []
    for run in runs:
        if all(own == run.sites[0] for own in run.sites):
            together.update(run.sites[0])
        else:
            choices.append(run.sites)
    return epsilon_of(together, Budget(max(run.budget.epsilon for run in runs), delta), choices)


def room_after(runs: Sequence[Spending], cap: Budget) -> float:
    """About the largest ε of one more run. That is more than the cap less the total, since ε does not simply add up."""
    if not runs:
        return cap.epsilon
    low, high = 0.0, cap.epsilon
    while high - low > 0.002 * cap.epsilon:
        middle = (low + high) / 2
        # With the cap as its budget, the accountant keeps one coarse grid and reuses the runs' distributions.
        another = replace(runs[0], budget=cap, sites=(whole_budget(Budget(middle, cap.delta)),))
        low, high = (middle, high) if total_epsilon([*runs, another], cap.delta) <= cap.epsilon else (low, middle)
    return math.floor(1000 * low) / 1000


def rounded_up(epsilon: float) -> str:
    """For people to read. It never shows less than was spent."""
    return f"{math.ceil(100 * epsilon) / 100:g}" if math.isfinite(epsilon) else "infinity"


def total_budget(gaussian: Sequence[Budget], others: Sequence[Budget]) -> Budget:
    """Of runs that are known only by their budgets, for a person who is in all of them.

    A run with Gaussian noise on all records stays within the μ of its budget, so those compose exactly. Any other
    promises only its (ε, δ), so those are added.
    """
    budgets = list(others)
    if gaussian:
        delta = max(budget.delta for budget in gaussian)
        runs = [Spending("", "", budget, (whole_budget(budget),)) for budget in gaussian]
        budgets.append(Budget(total_epsilon(runs, delta), delta))
    epsilon = sum(budget.epsilon for budget in budgets)
    unit = 10.0 ** (math.floor(math.log10(epsilon)) - 3)  # A statement prints few digits, so they are rounded up.
    return Budget(float(f"{math.ceil(epsilon / unit) * unit:.6g}"), math.fsum(budget.delta for budget in budgets))
