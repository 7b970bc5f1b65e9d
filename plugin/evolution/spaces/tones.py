"""Matching the histogram of pixel values, which makes backgrounds flat and edges sharp if the real ones are."""

import numpy as np
import torch

# Backgrounds and saturated areas sit at the very ends, so those get narrow bins.
_EDGES = np.concatenate([[0, 0.5 / 255, 0.02], np.linspace(0.06, 0.94, 12), [0.98, 254.5 / 255, 1]])
_LEVELS = 1024
_BIN_OF_LEVEL = torch.from_numpy(np.searchsorted(_EDGES[1:-1], np.linspace(0, 1, _LEVELS)))
BINS = len(_EDGES) - 1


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
