"""Texture: how strong each scale and orientation is in each region of an image, and how to change that."""

import math
from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

from lightning_wgt.synthesis.spaces.basis import Basis

SMALLEST_SIDE = 8
_LAYOUT_COEFFICIENTS = 40
_ORIENTATIONS = 4
_FINEST, _FEWEST_CYCLES = 0.42, 3.3
_LARGEST_SIDE = 80
_FLOOR = 1e-4
_PASSES = 3
_VALUES_IN_THE_CACHE = 2**19


class _Grid:
    """Overlapping regions, `cells` a side, for a run of bands."""

    def __init__(self, bands: slice, cells: int, sides: Sequence[int]) -> None:
        self.bands, self.size = bands, (bands.stop - bands.start) * cells**2
        self._down, self._across = (
            (-2 * ((torch.arange(side) + 0.5) / side * cells - torch.arange(cells)[:, None] - 0.5) ** 2)
            for side in sides
        )

    def pool(self, maps: torch.Tensor) -> torch.Tensor:
        return (self._down.softmax(dim=1) @ (maps[:, self.bands] @ self._across.softmax(dim=1).T)).flatten(1)

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        cells = values.reshape(len(values), -1, len(self._down), len(self._across))
        return self._down.softmax(dim=0).T @ cells @ self._across.softmax(dim=0)


class Bands:
    """Three scales in four orientations for brightness, and two scales for each axis of colour.

    Large images are seen shrunk, which bounds the cost. Their finest detail is left as it is.
    """

    def __init__(self, shape: Sequence[int], cells: int) -> None:
        channels, shrink = shape[0], math.ceil(min(shape[1:]) / _LARGEST_SIDE)
        self._sides = sides = [side // shrink for side in shape[1:]]
        self.name = f"bands {cells}"
        self._basis = Basis(shape, _LAYOUT_COEFFICIENTS)
        self.layout_size = self._basis.size
        self._margin = min(sides) // 8
        self._padded = [side + 2 * self._margin for side in sides]
        down, across = torch.fft.fftfreq(self._padded[0])[:, None], torch.fft.rfftfreq(self._padded[1])
        ratio = max(2.0, math.sqrt(_FINEST * min(sides) / _FEWEST_CYCLES))
        level = ((_FINEST / torch.hypot(down, across).clamp_min(1e-9)).log() / math.log(ratio)).clamp_min(0)
        turn = torch.atan2(down, across) / math.pi * _ORIENTATIONS + _ORIENTATIONS / 2
        fine, middle, coarse = (_bump(level - scale) for scale in range(3))
        wedges = [_bump((turn - number) % _ORIENTATIONS - _ORIENTATIONS / 2) for number in range(_ORIENTATIONS)]
        masks = [ring * wedge for ring in (fine, middle, coarse) for wedge in wedges]
        self._channels = torch.tensor([0] * len(masks) + [axis for axis in range(1, channels) for _ in range(2)])
        self._masks = torch.stack(masks + [fine + middle, coarse] * (channels - 1))
        self._colours = self._basis.colour_axes
        ends = (0, 2 * _ORIENTATIONS, 3 * _ORIENTATIONS, len(self._masks))
        self._grids = [
            _Grid(slice(start, stop), count, sides)
            for start, stop, count in zip(ends, ends[1:], (cells, min(cells, 4), 2), strict=False)
            if stop > start
        ]
        self._chunk = max(1, _VALUES_IN_THE_CACHE // (len(self._masks) * math.prod(sides)))

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """The lowest cosine coefficients, which give the layout, and then the logarithm of each strength."""
        strengths = [self._strengths(self._split(part)) for part in self._shrunk(images).split(self._chunk)]
        return torch.cat([self._basis.low(images), torch.cat(strengths)], dim=1)

    def impose(self, images: torch.Tensor, wanted: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Scale each band, region by region, towards the strengths that `wanted` gives for the image's own view."""
        changed, small = [], self._shrunk(images)
        for part, layout in zip(small.split(self._chunk), self._basis.low(images).split(self._chunk), strict=True):
            for number in range(_PASSES):
                bands = self._split(part)
                strengths = self._strengths(bands)
                if number == 0:
                    targets = wanted(torch.cat([layout, strengths], dim=1))
                # The bands overlap, so each pass gets only part of the way.
                steps = (1.2 * (targets - strengths)).clamp(-1, 1).split([grid.size for grid in self._grids], dim=1)
                gains = torch.cat([grid.spread(step) for grid, step in zip(self._grids, steps, strict=True)], dim=1)
                change = self._colours[self._channels].T @ gains.exp_().sub_(1).mul_(bands).flatten(2)
                part = (part + change.view_as(part)).clamp_(0, 1)
            changed.append(part)
        if small is images:
            return torch.cat(changed)
        change = functional.interpolate(torch.cat(changed) - small, images.shape[2:], mode="bilinear")
        return (images + change).clamp(0, 1)

    def _shrunk(self, images: torch.Tensor) -> torch.Tensor:
        return images if list(images.shape[2:]) == self._sides else functional.adaptive_avg_pool2d(images, self._sides)  # type: ignore[arg-type]

    def _split(self, images: torch.Tensor) -> torch.Tensor:
        margin, (height, width) = self._margin, images.shape[2:]
        planes = functional.pad((self._colours @ images.flatten(2)).view_as(images), [margin] * 4, mode="reflect")
        bands = torch.fft.irfft2(torch.fft.rfft2(planes)[:, self._channels] * self._masks, self._padded)
        return bands[..., margin : margin + height, margin : margin + width]

    def _strengths(self, bands: torch.Tensor) -> torch.Tensor:
        energy = bands.square()
        return (torch.cat([grid.pool(energy) for grid in self._grids], dim=1) + _FLOOR).log() / 2


def _bump(distance: torch.Tensor) -> torch.Tensor:
    """Bumps at whole distances from each other add up to 1."""
    return (distance.clamp(-1, 1) * math.pi / 2).cos().square()
