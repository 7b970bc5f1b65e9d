"""Balancing the classes under DP-SGD. A unit is one record, or all that was drawn of one patient.

Clipping undoes any weight within the loss, so the weight of a unit's class is applied to its clipped gradient.

Guarantee: the class sizes are one Gaussian mechanism, to which each unit adds a vector of length at most 1. A unit's
weight follows from its own labels and those noisy sizes, and is at most 1, so a step's sensitivity stays as it was.
"""

import math
from collections.abc import Iterable

import torch

from lightning_wgt.data.records import image_and_label
from lightning_wgt.dpsgd.batches import Stack
from lightning_wgt.errors import UsageError
from lightning_wgt.privacy.accounting import gaussian_mu
from lightning_wgt.privacy.events import Budget, GaussianEvent

ENTRY = "sizes to balance"
_SHARE_OF_THE_BUDGET = 0.04
_LARGEST_RATIO = 20
"""A weight further below 1 would leave too little of the common classes above the noise."""


def event_for(budget: Budget) -> GaussianEvent:
    return GaussianEvent(1 / (gaussian_mu(budget) * math.sqrt(_SHARE_OF_THE_BUDGET)))


def exact_sizes(stacks: Iterable[Stack], classes: int) -> torch.Tensor:
    return sum((_shares(stack, classes).sum(dim=0) for stack in stacks), torch.zeros(classes, dtype=torch.float64))


class ClassWeights:
    def __init__(self, shares: torch.Tensor, noise: float) -> None:
        shares = shares.clamp_min(max(noise, float(shares.max()) / _LARGEST_RATIO, 1e-9))
        self._weights = shares.min() / shares
        self.mean = float(shares @ self._weights / shares.sum())
        """Of all units' weights. Dividing a step by it keeps the step as long as it is without them."""

    def of(self, stack: Stack) -> torch.Tensor:
        """A record of no class, such as one without any finding, counts as one of the most common."""
        shares = _shares(stack, len(self._weights))
        return (shares @ self._weights + (1 - shares.sum(dim=1)) * self._weights.min()).clamp(0, 1).float()


def _shares(stack: Stack, classes: int) -> torch.Tensor:
    """For each unit, the share of its records in each class. They add up to at most 1."""
    labels = image_and_label(stack.fields)[1]
    if not torch.is_tensor(labels) or labels.numel() not in (stack.units * stack.size * n for n in (1, classes)):
        raise UsageError(
            "DPSGD(balance=True) needs batches with a class number for each record, or a value for each class."
        )
    rows = labels.cpu().double().reshape(stack.units, stack.size, -1).nan_to_num(0, 0, 0)
    rows = (rows.round() == torch.arange(classes)).double() if rows.shape[2] == 1 else rows.clamp_min(0)
    return (rows / rows.sum(dim=2, keepdim=True).clamp_min(1)).mean(dim=1)
