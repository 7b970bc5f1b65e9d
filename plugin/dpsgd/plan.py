"""The one set of numbers that sampler, noise and accountant all use."""

from dataclasses import dataclass
from typing import Any

from lightning_wgt.privacy.events import GaussianEvent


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


@dataclass(frozen=True)
class Plan:
    sampling: Sampling
    noise_multiplier: float
    max_grad_norm: float
    steps: int
    head_weights: int = 0
    """The size of the `LinearHead` for whose statistics a part of the budget is kept, if there is one."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Plan":
        return cls(**{**fields, "sampling": Sampling(**fields["sampling"])})

    @property
    def event(self) -> GaussianEvent:
        return GaussianEvent(self.noise_multiplier, self.sampling.rate)
