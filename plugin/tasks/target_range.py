"""The range of a regression's targets, from two noisy histograms.

The first finds the targets' order of magnitude. The second finds their spread, in bins that follow from the first.
"""

import math
from collections.abc import Callable

import torch

SHARES = {"targets' magnitude": 0.03, "targets' spread": 0.03}
"""The part of the budget's μ² that each takes."""
NoisyHistogram = Callable[[str, torch.Tensor], tuple[torch.Tensor, float]]
"""From a name and the edges between bins, to the count in each bin and the standard deviation of its noise."""
_POWERS = 4.0 ** torch.arange(-5, 21, dtype=torch.float64)
_BINS, _DEVIATIONS_BY_CHANCE = 12, 3.5


def bins_of(targets: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
    return torch.bucketize(targets.double().nan_to_num(), edges.double().contiguous())


def range_from(histogram: NoisyHistogram) -> tuple[float, float]:
    """Two values between which nearly all targets lie."""
    first, second = SHARES
    edges = torch.cat([-_POWERS.flip(0), _POWERS])
    counts, noise = histogram(first, edges[1:-1])
    filled = ((counts > _DEVIATIONS_BY_CHANCE * noise) | (counts == counts.max())).nonzero()[:, 0]
    edges = torch.linspace(edges[filled[0]], edges[filled[-1] + 1], _BINS + 1, dtype=torch.float64)
    counts, noise = histogram(second, edges[1:-1])
    counts = (counts - min(noise, float(counts.max()) / 2)).clamp_min(0) + 1e-12
    middles, counts = (edges[1:] + edges[:-1]) / 2, counts / counts.sum()
    centre = float(counts @ middles)
    spread = math.sqrt(float(counts @ (middles - centre).square() + (edges[1] - edges[0]).square() / 12))
    return centre - 2 * spread, centre + 2 * spread
