"""The range of a regression's targets, measured with noise. A unit is one record, or all that was drawn of one patient.

A first histogram finds the targets' order of magnitude, and a second one their spread within it.

Guarantee: each histogram is one Gaussian mechanism, to which a unit adds shares that sum to at most 1. The second one's
bins follow from the first one's noisy counts alone.
"""

import math
from collections.abc import Iterable

import torch

from lightning_wgt.data.records import image_and_label
from lightning_wgt.dpsgd.batches import Stack
from lightning_wgt.dpsgd.head_statistics import Measure
from lightning_wgt.privacy.accounting import gaussian_mu
from lightning_wgt.privacy.events import Budget, GaussianEvent

SHARES = {"targets' magnitude": 0.03, "targets' spread": 0.03}
"""The part of the budget's μ² that each takes."""
_POWERS = 4.0 ** torch.arange(-5, 21, dtype=torch.float64)
_BINS, _DEVIATIONS_BY_CHANCE = 12, 3.5


def events_for(budget: Budget) -> dict[str, GaussianEvent]:
    return {name: GaussianEvent(1 / (gaussian_mu(budget) * math.sqrt(share))) for name, share in SHARES.items()}


def targets_in(stacks: Iterable[Stack]) -> list[torch.Tensor]:
    """Each tensor has a row for each of some units."""
    return [image_and_label(stack.fields)[1].cpu().double().reshape(stack.units, -1) for stack in stacks]


def measured(targets: list[torch.Tensor], measure: Measure) -> tuple[float, float]:
    """Two values between which nearly all targets lie."""
    first, second = SHARES
    edges = torch.cat([-_POWERS.flip(0), _POWERS])
    shares, noise = measure(first, _histogram(targets, edges))
    filled = ((shares > _DEVIATIONS_BY_CHANCE * noise) | (shares == shares.max())).nonzero()[:, 0]
    edges = torch.linspace(edges[filled[0]], edges[filled[-1] + 1], _BINS + 1, dtype=torch.float64)
    shares, noise = measure(second, _histogram(targets, edges))
    shares = (shares - min(noise, float(shares.max()) / 2)).clamp_min(0) + 1e-12
    middles, shares = (edges[1:] + edges[:-1]) / 2, shares / shares.sum()
    centre = float(shares @ middles)
    spread = math.sqrt(float(shares @ (middles - centre).square() + (edges[1] - edges[0]).square() / 12))
    return centre - 2 * spread, centre + 2 * spread


def _histogram(targets: list[torch.Tensor], edges: torch.Tensor) -> torch.Tensor:
    """A target past either end counts in the last bin there."""
    counts = torch.zeros(len(edges) - 1, dtype=torch.float64)
    for rows in targets:
        bins = torch.bucketize(rows.nan_to_num().flatten(), edges[1:-1].contiguous())
        counts += bins.bincount(minlength=len(counts)).double() / rows.shape[1]
    return counts
