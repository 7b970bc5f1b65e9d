"""The plan of a DP-SGD run: the one set of numbers that sampler, noise and accountant all use.

The true number of records or patients is private like the rest of the data, so a run is planned for a `Size`.

Guarantee: a size is the user's public figure, or the result of one Gaussian mechanism on the true number.
Assumes: the caller records `count_event` in the run's ledger before a count, or anything that follows from it, leaves
the machine.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from lightning_wgt.dpsgd import balance, calibration, head_statistics, target_range
from lightning_wgt.privacy.accounting import Tally, calibrate_sampled_gaussian, gaussian_mu
from lightning_wgt.privacy.events import Budget, Event, GaussianEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.mechanisms import Mechanism
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.privacy.spending import Spending
from lightning_wgt.privacy.statements import COUNTED, EXACT, GIVEN

COUNT_ENTRY = "size"
_SHARE_OF_THE_BUDGET = 0.01
_DEVIATIONS_BY_CHANCE = 6


class Size(NamedTuple):
    units: int
    source: str

    def could_be_of(self, true_number: int, budget: Budget) -> bool:
        """Whether data with that many units may be the data that this size was found for."""
        if self.source != COUNTED:
            return self.source == GIVEN or self.units == true_number
        deviation = count_event(budget).noise_multiplier
        return abs(self.units - max(true_number, deviation)) <= _DEVIATIONS_BY_CHANCE * deviation + 1


def count_event(budget: Budget) -> GaussianEvent:
    return GaussianEvent(1 / (gaussian_mu(budget) * math.sqrt(_SHARE_OF_THE_BUDGET)), sets_plan=True)


def counted(true_number: int, budget: Budget, noise: NoiseSource) -> Size:
    """It is drawn before the run has a ledger, so that a run that fails before its first step has cost nothing."""
    mechanism = Mechanism(count_event(budget), 1.0, Ledger(budget, secure=noise.secure), noise)
    # A count below its own noise could be far too small, and every gradient is divided by it.
    return Size(
        math.ceil(max(float(mechanism.release(COUNT_ENTRY, torch.tensor(true_number))), mechanism.scale)), COUNTED
    )


@dataclass(frozen=True)
class Sampling:
    records: int
    """How many records the run is planned for, or patients if `unit` says so. It is not their true number."""
    rate: float
    samplers: int
    """How many ranks draw from these same records. Each draws from all of them, and each draw is a release.

    Dealing the records out would be right only if all ranks listed them in one order, which nothing ensures.
    """
    unit: str = "record"
    """Or `"patient"`."""
    source: str = field(default=EXACT, compare=False)

    @classmethod
    def of(cls, size: Size, batch_size: int, samplers: int, unit: str) -> "Sampling":
        return cls(size.units, min(1.0, batch_size / size.units), samplers, unit, size.source)

    @property
    def size(self) -> Size:
        return Size(self.records, self.source)

    def at_rate(self, rate: float) -> "Sampling":
        return replace(self, rate=rate)

    @property
    def steps_in_an_epoch(self) -> int:
        return math.ceil(1 / (self.rate * self.samplers) - 1e-9)


class Epoch(NamedTuple):
    sampling: Sampling
    steps: int


def planned_epoch(
    own: Sampling, batch_size: int, everyone: Sequence[tuple[int, int]], pooled: bool, rate: float | None = None
) -> Epoch:
    """How one site samples beside the others. `everyone` has each site's planned size and batch size.

    All take as many steps as the largest needs. Sites that pool their noise sample as a centre with all their records
    and the sum of their batches would, or at the `rate` that they have already agreed on.
    """
    sizes, batch_sizes = zip(*everyone, strict=True)
    if not pooled:
        return Epoch(own, math.ceil(max(sizes) / (batch_size * own.samplers)))
    common = own.at_rate(rate or min(1.0, sum(batch_sizes) / sum(sizes)))
    return Epoch(common, common.steps_in_an_epoch)


@dataclass(frozen=True)
class Plan:
    sampling: Sampling
    noise_multiplier: float
    max_grad_norm: float
    steps: int
    head_weights: int = 0
    """The size of the `LinearHead` for whose statistics a part of the budget is kept, if there is one."""
    balances: bool = False
    """Whether a part is kept for the sizes of the classes."""
    measures_targets: bool = False
    """Whether a part is kept for the range of a regression's targets."""
    calibration_shares: tuple[float, ...] = ()
    """The parts that are kept for a classifier's temperature and operating point."""

    @classmethod
    def calibrated(
        cls,
        budget: Budget,
        sampling: Sampling,
        steps: int,
        max_grad_norm: float,
        head_weights: int,
        balances: bool = False,
        measures_targets: bool = False,
        shares: tuple[float, ...] = (),
    ) -> "Plan":
        plan = cls(sampling, math.inf, max_grad_norm, steps, head_weights, balances, measures_targets, shares)
        event = calibrate_sampled_gaussian(
            sampling.rate, steps * sampling.samplers, budget, plan._beside_the_steps(budget)
        )
        return replace(plan, noise_multiplier=event.noise_multiplier)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Plan":
        shares = tuple(fields.get("calibration_shares", ()))
        return cls(**{**fields, "sampling": Sampling(**fields["sampling"]), "calibration_shares": shares})

    @property
    def event(self) -> GaussianEvent:
        return GaussianEvent(self.noise_multiplier, self.sampling.rate)

    def events(self, budget: Budget) -> Tally:
        beside = self._beside_the_steps(budget)
        return Counter[Event](beside) + Counter({self.event: self.steps * self.sampling.samplers})

    def _beside_the_steps(self, budget: Budget) -> list[GaussianEvent]:
        statistics = head_statistics.events_for(budget).values() if self.head_weights else ()
        count = [count_event(budget)] * (self.sampling.source == COUNTED)
        targets = target_range.events_for(budget).values() if self.measures_targets else ()
        at_the_end = calibration.events_for(budget, self.calibration_shares).values()
        return [*count, *statistics, *targets, *at_the_end, *[balance.event_for(budget)] * self.balances]


def spending_of(sites: Sequence[Tally], unit: str, budget: Budget, *, pooled: bool = False) -> Spending:
    purpose = "DP-SGD, pooled" if pooled else "DP-SGD"
    return Spending(purpose, "patient" if unit == "patient" else "image", budget, tuple(sites))
