"""Generators that know nothing about the domain."""

import math

import torch
from torch.nn import functional

from lightning_wgt.synthesis.generators.base import Generator

_AFFINE_SPREAD = torch.tensor([[0.10, 0.12, 0.07], [0.12, 0.10, 0.07]])
_BEND_SPREAD = 0.06
_KNOTS = 5


class Warp(Generator):
    """The default generator: smooth random fields, varied by smooth deformations, contrast and noise."""

    def random(self, label: int, n: int) -> torch.Tensor:
        channels, *sides = self.image_shape
        return (0.5 + 0.2 * smooth_fields(torch.randn(n, channels, _KNOTS, _KNOTS), sides)).clamp(0, 1)

    def vary(self, samples: torch.Tensor, scale: float) -> torch.Tensor:
        count, channels, *sides = samples.shape
        strength = 1.5 * scale * (0.5 + torch.rand(count, 1, 1, 1))
        affine, bend = strength[:, 0] * torch.randn(count, 2, 3), strength * torch.randn(count, 2, _KNOTS, _KNOTS)
        grid = sampling_grid(affine, bend, sides)
        moved = functional.grid_sample(samples, grid, mode="bicubic", padding_mode="border", align_corners=False)
        # Contrast and shading grow with the cube of the scale, so that small scales differ mainly in shape.
        contrast = (0.15 * scale**3 * torch.randn(count, 1, 1, 1)).exp()
        shading = 0.1 * scale**3 * smooth_fields(torch.randn(count, channels, _KNOTS, _KNOTS), sides)
        return (moved * contrast + shading).clamp(0, 1)


def smooth_fields(knots: torch.Tensor, sides: list[int]) -> torch.Tensor:
    """Bicubic interpolation as two small matrix products, which is many times faster than `interpolate`."""
    identity = torch.eye(knots.shape[-1])[None, None]
    down, across = (
        functional.interpolate(identity, (side, knots.shape[-1]), mode="bicubic", align_corners=True)[0, 0]
        for side in sides
    )
    return down @ knots @ across.T


def sampling_grid(affine: torch.Tensor, bend: torch.Tensor, sides: list[int]) -> torch.Tensor:
    """Where each pixel looks. Unit normal `affine` (n, 2, 3) and `bend` (n, 2, k, k) give a clear deformation."""
    matrices = torch.eye(2, 3) + affine * _AFFINE_SPREAD
    grid = functional.affine_grid(matrices, [len(affine), 1, *sides], align_corners=False)
    return grid + _BEND_SPREAD * smooth_fields(bend, sides).permute(0, 2, 3, 1)


class Gaussian(Generator):
    """For testing the theory: an image is a point in the unit cube, and is varied by Gaussian steps.

    Args:
        start: The point at which every sample begins. By default they are uniform in the cube.
    """

    def __init__(self, start: torch.Tensor | None = None) -> None:
        self.start = start

    def random(self, label: int, n: int) -> torch.Tensor:
        if self.start is None:
            return torch.rand(n, *self.image_shape)
        return torch.as_tensor(self.start).float().reshape(self.image_shape).repeat(n, 1, 1, 1)

    def vary(self, samples: torch.Tensor, scale: float) -> torch.Tensor:
        # A step's length is about a sixth of `scale` times the cube's diameter, whatever the dimension.
        return (samples + scale * math.sqrt(2) / 9 * torch.randn_like(samples)).clamp(0, 1)
