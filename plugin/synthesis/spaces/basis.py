"""The public basis of guided votes: an orthonormal cosine transform over colour, height and width."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.fft import dct

_CHROMA_PENALTY = 2.5
_BAND_RATIO = 1.6


class Basis:
    """The `size` lowest frequencies are kept one by one. Of the others, only the energy in each band is."""

    def __init__(self, shape: Sequence[int], size: int) -> None:
        self.shape = tuple(shape)
        self._matrices = [torch.tensor(dct(np.eye(side), axis=0, norm="ortho"), dtype=torch.float32) for side in shape]
        self.colour_axes = self._matrices[0]
        colour, down, across = (index.flatten() for index in torch.meshgrid(*map(torch.arange, shape), indexing="ij"))
        # Colour varies more slowly over an image than brightness does.
        penalty = torch.where(colour > 0, _CHROMA_PENALTY, 1.0)
        frequency = torch.hypot(down.float(), across.float()) * penalty + 0.1 * colour
        order = frequency.argsort(stable=True)
        self._low, self._high = order[:size], order[size:]
        self.size = len(self._low)
        # The low coefficients lie in a corner of the spectrum, and in a large image a very small one.
        rows, columns = (int(index[self._low].max()) + 1 for index in (down, across))
        self._corner = [self._matrices[0], self._matrices[1][:rows], self._matrices[2][:columns]]
        self._low_in_corner = ((colour * rows + down) * columns + across)[self._low]
        octaves = [(index.float().log1p() / np.log(_BAND_RATIO)).long() for index in (down, across)]
        band = (colour * 100 + octaves[0]) * 100 + octaves[1]
        self.low_bands = band[self._low].unique(return_inverse=True)[1]
        self.high_bands = band[self._high].unique(return_inverse=True)[1]
        self.high_band_sizes = self.high_bands.bincount()

    def low(self, images: torch.Tensor) -> torch.Tensor:
        return _apply(images, [matrix.to(images) for matrix in self._corner]).flatten(1)[:, self._low_in_corner]

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """The low coefficients, and then the norm of each high band. Lengths are kept."""
        coefficients = _apply(images, self._matrices).flatten(1)
        energy = torch.zeros(len(images), len(self.high_band_sizes))
        energy.index_add_(1, self.high_bands, coefficients[:, self._high] ** 2)
        return torch.cat([coefficients[:, self._low], energy.sqrt()], dim=1)

    def images(self, low: torch.Tensor | None = None, high: torch.Tensor | None = None) -> torch.Tensor:
        """The images with these low coefficients, or with these high ones."""
        given = high if low is None else low
        assert given is not None
        matrices, places = (self._matrices, self._high) if low is None else (self._corner, self._low_in_corner)
        coefficients = torch.zeros(len(given), *map(len, matrices))
        coefficients.flatten(1).index_copy_(1, places, given.float())
        return _apply(coefficients, [matrix.T for matrix in matrices])


def _apply(values: torch.Tensor, matrices: list[torch.Tensor]) -> torch.Tensor:
    colour, down, across = matrices
    spatial = down @ (values @ across.T)
    return spatial if len(colour) == 1 else (colour @ spatial.flatten(2)).view_as(spatial)
