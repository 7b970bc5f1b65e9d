"""The balanced accuracy that DP-SGD with a pretrained backbone loses, as a range.

Noise is added to sums over patients, so the loss follows mostly from one number, the `signal`: the budget times the
patients, less for many or uneven classes. `curves.json` holds the range at some signals.
`benchmarks/forecast.py` measures and writes it.
"""

import json
import math
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.errors import UsageError, require_count
from lightning_wgt.privacy.accounting import gaussian_mu
from lightning_wgt.privacy.events import Budget

MOST_PATIENTS, MOST_CLASSES = 10**9, 1000
_LARGE_STUDY, _WIDEST_RANGE, _GOOD_MODEL = 1000, 0.099, 0.9


@dataclass(frozen=True)
class Study:
    patients: int
    classes: int
    budget: Budget
    rarest: float | None = None
    """The share of the rarest class. The others are taken to be equally large."""
    sites: int = 1
    pooled: bool = True
    """Whether the sites share one dose of noise."""

    def __post_init__(self) -> None:
        for name, least, most in (
            ("patients", 1, MOST_PATIENTS),
            ("classes", 2, MOST_CLASSES),
            ("sites", 1, self.patients),
        ):
            require_count(f"--{name}", getattr(self, name), least)
            if getattr(self, name) > most:
                raise UsageError(f"--{name} is {getattr(self, name):,}, and can be {most:,} at most.")
        if self.rarest is not None and not 0 < self.rarest <= 1.02 / self.classes:
            raise UsageError(f"The rarest of {self.classes} classes has a share of {1 / self.classes:.0%} at most.")

    @property
    def shares(self) -> NDArray[np.float64]:
        rarest = min(self.rarest or 1, 1 / self.classes)
        return np.array([*[(1 - rarest) / (self.classes - 1)] * (self.classes - 1), rarest])

    @cached_property
    def mu(self) -> float:
        """That of one site with as much noise as all sites add together."""
        variance = self.sites / max(self.sites - 1, 1) if self.pooled else self.sites
        return gaussian_mu(self.budget) / math.sqrt(variance)

    def signal(self, curves: dict[str, Any]) -> float:
        """Its natural logarithm."""
        evenness = self.classes * self.shares[-1]
        return math.log(self.mu * self.patients * evenness ** curves["evenness"] / self.classes ** curves["classes"])


@cache
def measured() -> dict[str, Any]:
    return dict(json.loads(resources.files(__package__).joinpath("curves.json").read_bytes()))


def accuracy_lost(study: Study, curves: dict[str, Any] | None = None) -> tuple[float, float]:
    """About 9 of 10 results lie in this range."""
    return _on_the_curve("low", study, curves), _on_the_curve("high", study, curves)


def likeliest_loss(study: Study, curves: dict[str, Any] | None = None) -> tuple[float, float]:
    """The same, but a large study gets a range that is narrow enough to decide by, even if fewer results lie in it."""
    low, high = accuracy_lost(study, curves)
    if study.patients < _LARGE_STUDY or high - low <= _WIDEST_RANGE:
        return low, high
    start = min(max(_on_the_curve("median", study, curves) - _WIDEST_RANGE / 2, low), high - _WIDEST_RANGE)
    return round(start, 3), round(start + _WIDEST_RANGE, 3)


def _on_the_curve(name: str, study: Study, curves: dict[str, Any] | None) -> float:
    """The curves give the loss as a share of what lies above chance."""
    curves = curves or measured()
    return round(float(np.interp(study.signal(curves), curves["signals"], curves[name])) * (1 - 1 / study.classes), 3)


def is_near_chance(study: Study) -> bool:
    """Whether privacy may take half of all that a good model has above chance."""
    return accuracy_lost(study)[1] >= (_GOOD_MODEL - 1 / study.classes) / 2


def is_measured(study: Study) -> bool:
    curves = measured()
    return study.classes <= curves["most_classes"] and study.signal(curves) >= curves["weakest_signal"]
