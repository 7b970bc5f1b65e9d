"""Two statistics of an image's pixels that a release is matched in: its histogram, and how much fine detail it has.

Matching the histogram makes backgrounds flat and edges sharp if the real ones are. Networks hardly notice fine detail,
so images that are fitted to them get it wrong.
"""

import numpy as np
import torch
from torch.nn import functional

# Backgrounds and saturated areas sit at the very ends, so those get narrow bins.
_EDGES = np.concatenate([[0, 0.5 / 255, 0.02], np.linspace(0.06, 0.94, 12), [0.98, 254.5 / 255, 1]])
_LEVELS = 1024
_BIN_OF_LEVEL = torch.from_numpy(np.searchsorted(_EDGES[1:-1], np.linspace(0, 1, _LEVELS)))
BINS = len(_EDGES) - 1
SMALLEST_SIDE = 8
_SCALES, _REGIONS = 3, 3
_FLOOR = 1e-5
_COLOUR_DIFFERENCES = torch.tensor([[0.5, -0.5, 0.0], [0.25, 0.25, -0.5]])


def _levels(images: torch.Tensor) -> torch.Tensor:
    return (images.clamp(0, 1) * (_LEVELS - 1)).round_().long()


def histograms(images: torch.Tensor) -> torch.Tensor:
    """The share of each image's pixels in each bin."""
    bins = _BIN_OF_LEVEL[_levels(images.flatten(1))]
    return torch.zeros(len(images), BINS).scatter_add_(1, bins, torch.ones(1).expand(bins.shape)) / bins.shape[1]


class ToneCurve:
    """The increasing map that gives images like `examples` the histogram `wanted`."""

    def __init__(self, examples: torch.Tensor, wanted: torch.Tensor) -> None:
        shares = _levels(examples).flatten().bincount(minlength=_LEVELS).double().numpy() / examples.numel()
        cumulative = np.concatenate([[0], (wanted.double().clamp_min(0) + 1e-9).cumsum(dim=0).numpy()])
        self._table = torch.tensor(np.interp(shares.cumsum() - shares / 2, cumulative / cumulative[-1], _EDGES)).float()

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        return self._table[_levels(images)]


def detail(images: torch.Tensor) -> torch.Tensor:
    """The logarithm of how much neighbouring pixels differ, at three scales: typically, and as a mean square."""
    planes, rows = images.mean(dim=1, keepdim=True), []
    if images.shape[1] == 3:
        planes = torch.cat([planes, torch.einsum("pc,nchw->nphw", _COLOUR_DIFFERENCES.to(images), images)], dim=1)
    for scale in range(_SCALES):
        planes = functional.avg_pool2d(planes, 2) if scale else planes
        down, across = planes.diff(dim=2), planes.diff(dim=3)
        for difference in (down, across, down.diff(dim=3)):
            energy = difference.square() + _FLOOR
            typical = functional.adaptive_avg_pool2d(energy.log() / 2, 1 if scale else _REGIONS)
            rows += [typical.flatten(1), energy.mean(dim=(2, 3)).log()]
    return torch.cat(rows, dim=1)
