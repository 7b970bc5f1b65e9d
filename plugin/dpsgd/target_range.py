"""Measuring the range of a regression's targets. A unit is one record, or all that was drawn of one patient.

Guarantee: each histogram is one Gaussian mechanism, to which a unit adds shares that sum to at most 1.
"""

import math
from collections.abc import Iterable

import torch

from lightning_wgt.data.records import image_and_label
from lightning_wgt.dpsgd.batches import Stack
from lightning_wgt.dpsgd.head_statistics import Measure
from lightning_wgt.privacy.accounting import gaussian_mu
from lightning_wgt.privacy.events import Budget, GaussianEvent
from lightning_wgt.tasks.target_range import SHARES, bins_of, range_from


def events_for(budget: Budget) -> dict[str, GaussianEvent]:
    return {name: GaussianEvent(1 / (gaussian_mu(budget) * math.sqrt(share))) for name, share in SHARES.items()}


def targets_in(stacks: Iterable[Stack]) -> list[torch.Tensor]:
    """Each tensor has a row for each of some units."""
    return [image_and_label(stack.fields)[1].cpu().double().reshape(stack.units, -1) for stack in stacks]


def measured(targets: list[torch.Tensor], measure: Measure) -> tuple[float, float]:
    return range_from(lambda name, edges: measure(name, _histogram(targets, edges)))


def _histogram(targets: list[torch.Tensor], edges: torch.Tensor) -> torch.Tensor:
    counts = torch.zeros(len(edges) + 1, dtype=torch.float64)
    for rows in targets:
        counts += bins_of(rows.flatten(), edges).bincount(minlength=len(counts)).double() / rows.shape[1]
    return counts
