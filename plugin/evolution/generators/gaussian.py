"""The generator of the convergence theory."""

import math

import torch

from lightning_wgt.evolution.generators.base import Generator


class Gaussian(Generator):
    """Treats an image as a point in the unit cube, and varies it by Gaussian steps.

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
