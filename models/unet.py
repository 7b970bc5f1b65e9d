"""A U-Net for pictures or volumes that has few enough weights to learn under noise."""

import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from lightning_wgt.tasks.segmentation import at_sides

_WIDTH, _COARSEST_SIDE = 8, 6
_MAP_SIDE, _MAP_GAIN = 8, 10.0
"""Each of the map's weights serves few pixels, so without the gain it would learn far more slowly than the others."""
_MOST_PIXELS = {2: 2**13, 3: 2**15}
"""At the finest level, for pictures and for volumes."""


class UNet(nn.Module):
    """Every level has one width, and skips are added. A large image is shrunk first, and its logits are as small.

    Anatomy keeps to its place in most scans, so each pixel's place is an input, and a coarse map of logits is learnt
    too. The levels begin at half the size, and a last layer sharpens their outlines by each pixel's brightness.
    """

    def __init__(self, image_shape: Sequence[int], classes: int) -> None:
        super().__init__()
        channels, *sides = image_shape
        convolution, width = nn.Conv3d if len(sides) == 3 else nn.Conv2d, max(_WIDTH, classes + classes % 2)

        def level(inputs: int, stride: int) -> nn.Module:
            return nn.Sequential(
                convolution(inputs, width, 3, stride, 1, bias=False), nn.GroupNorm(2, width), nn.SiLU()
            )

        self._shrinking = math.ceil((math.prod(sides) / _MOST_PIXELS[len(sides)]) ** (1 / len(sides)) / 2)
        levels = max(int(math.log2(max(sides) / (2 * self._shrinking) / _COARSEST_SIDE)), 1)
        self.stem = level(2 * channels + len(sides), 2)
        self.down, self.up = (nn.ModuleList(level(width, stride) for _ in range(levels)) for stride in (2, 1))
        self.out = convolution(width, classes, 1)
        self.map = nn.Parameter(torch.zeros(1, classes, *[_MAP_SIDE] * len(sides)))
        self.sharpen = nn.Sequential(nn.Linear(channels, 4), nn.SiLU(), nn.Linear(4, 1, bias=False))
        with torch.no_grad():
            self.sharpen[2].weight.zero_()  # type: ignore[operator]
            self.out.bias[0] = 2.0  # type: ignore[index]  # Most pixels are background.

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self._shrinking > 1:
            pool = functional.avg_pool3d if images.ndim == 5 else functional.avg_pool2d
            images = pool(images, [min(self._shrinking, side) for side in images.shape[2:]])
        axes = tuple(range(2, images.ndim))
        centred = images - images.mean(dim=axes, keepdim=True)
        # An MR image has no fixed scale, and a CT image has one, so the network gets both forms.
        standardised = centred * (centred.square().mean(dim=axes, keepdim=True) + 1e-6).rsqrt()
        places = [torch.linspace(-1, 1, side, device=images.device) for side in images.shape[2:]]
        grid = torch.stack(torch.meshgrid(*places, indexing="ij")).to(images.dtype)
        maps = self.stem(torch.cat([standardised, images - 0.5, grid.expand(images.shape[0], *grid.shape)], 1))
        skips = []
        for layer in self.down:
            skips.append(maps)
            maps = layer(maps)
        for layer, skip in zip(self.up, skips[::-1], strict=True):
            maps = layer(at_sides(maps, skip.shape[2:]) + skip)
        logits = at_sides(self.out(maps) + _MAP_GAIN * at_sides(self.map, maps.shape[2:]), images.shape[2:])
        return torch.cat([logits[:, :1] + self.sharpen(standardised.movedim(1, -1)).movedim(-1, 1), logits[:, 1:]], 1)
