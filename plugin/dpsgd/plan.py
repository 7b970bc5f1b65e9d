"""The one set of numbers that sampler, noise and accountant all use."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_wgt.dpsgd import head_statistics
from lightning_wgt.privacy.accounting import Tally, calibrate_sampled_gaussian
from lightning_wgt.privacy.events import Budget, Event, GaussianEvent
from lightning_wgt.privacy.spending import Spending


@dataclass(frozen=True)
class Sampling:
    records: int
    """How many records there are to draw from, or patients if `unit` says so. Treated as public."""
    rate: float
    samplers: int
    """How many ranks draw from these same records. Each draws from all of them, and each draw is a release.

    Dealing the records out would be right only if all ranks listed them in one order, which nothing ensures.
    """
    unit: str = "record"
    """Or `"patient"`."""

    @classmethod
    def of(cls, records: int, batch_size: int, samplers: int, unit: str) -> "Sampling":
        return cls(records, min(1.0, batch_size / records), samplers, unit)


@dataclass(frozen=True)
class Plan:
    sampling: Sampling
    noise_multiplier: float
    max_grad_norm: float
    steps: int
    head_weights: int = 0
    """The size of the `LinearHead` for whose statistics a part of the budget is kept, if there is one."""

    @classmethod
    def calibrated(
        cls, budget: Budget, sampling: Sampling, steps: int, max_grad_norm: float, head_weights: int
    ) -> "Plan":
        beside = list(head_statistics.events_for(budget).values()) if head_weights else []
        event = calibrate_sampled_gaussian(sampling.rate, steps * sampling.samplers, budget, beside)
        return cls(sampling, event.noise_multiplier, max_grad_norm, steps, head_weights)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Plan":
        return cls(**{**fields, "sampling": Sampling(**fields["sampling"])})

    @property
    def event(self) -> GaussianEvent:
        return GaussianEvent(self.noise_multiplier, self.sampling.rate)

    def events(self, budget: Budget) -> Tally:
        statistics = head_statistics.events_for(budget).values() if self.head_weights else ()
        return Counter[Event](statistics) + Counter({self.event: self.steps * self.sampling.samplers})


def spending_of(plans: Sequence[Plan], budget: Budget, rank: int = 0, *, pooled: bool = False) -> Spending:
    unit = "patient" if plans[rank].sampling.unit == "patient" else "image"
    return Spending(
        "DP-SGD, pooled" if pooled else "DP-SGD", unit, budget, tuple(plan.events(budget) for plan in plans)
    )
