"""The range of a regression's targets, from three noisy histograms.

The first finds the targets' order of magnitude. Each later one looks closer, in bins that follow from the one before.
"""

from collections.abc import Callable

import numpy as np
import torch

from lightning_wgt.errors import notify

SHARES = {"targets' magnitude": 0.03, "targets' place": 0.02, "targets' spread": 0.02}
"""The part of the budget's μ² that each takes."""
NoisyHistogram = Callable[[str, torch.Tensor], tuple[torch.Tensor, float]]
"""From a name and the edges between bins, to the count in each bin and the standard deviation of its noise."""
_POWERS = 4.0 ** torch.arange(-5, 21, dtype=torch.float64)
_BINS, _DEVIATIONS_BY_CHANCE = 12, 5.0


def bins_of(targets: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
    return torch.bucketize(targets.double().nan_to_num(), edges.double().contiguous())


def range_from(histogram: NoisyHistogram) -> tuple[float, float]:
    """Two values between which nearly all targets lie."""
    first, *later = SHARES
    edges = torch.cat([-_POWERS.flip(0), _POWERS])
    counts, noise = histogram(first, edges[1:-1])
    if counts.max() < _DEVIATIONS_BY_CHANCE * noise:
        notify(
            "There are too few patients to measure the range of the targets at this ε, so the model may be useless. "
            "If the range is public knowledge, give it as target_range= (--target-range)."
        )
    # Of so many bins, one far away may look filled by chance. Beside the fullest, less is needed to be believed.
    filled = ((counts > _DEVIATIONS_BY_CHANCE * noise) | (counts == counts.max())).nonzero()[:, 0]
    low, high = int(filled[0]), int(filled[-1])
    low, high = (
        low - bool(low and counts[low - 1] > 2 * noise),
        high + bool(counts[high + 1 : high + 2].sum() > 2 * noise),
    )
    ends = float(edges[low]), float(edges[high + 1])
    for name in later:
        ends = _closer(histogram, name, torch.linspace(*ends, _BINS + 1, dtype=torch.float64))
    return ends


def _closer(histogram: NoisyHistogram, name: str, edges: torch.Tensor) -> tuple[float, float]:
    """By quartiles, since the noise in a far bin would stretch a standard deviation."""
    counts, noise = histogram(name, edges[1:-1])
    counts = (counts - min(noise, float(counts.max()) / 2)).clamp_min(0) + 1e-12
    lower, middle, upper = np.interp([0.25, 0.5, 0.75], [0, *(counts.cumsum(dim=0) / counts.sum())], edges).tolist()
    return middle - 1.5 * (upper - lower), middle + 1.5 * (upper - lower)
