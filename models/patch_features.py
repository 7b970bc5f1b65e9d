"""Masks from a pretrained network: its features at each patch of an image, and a small head on them."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from lightning_wgt.errors import UsageError
from lightning_wgt.models.backbone import Backbone

_FEATURE_NORM, _KERNEL, _HIDDEN = 8.0, 5, 4


class PatchBackbone(Backbone):
    """Its features are a map of the shape `grid`, made flat. Each patch's are taken less the mean of its own image.

    What all patches of an image share would take most of a clipped gradient, and tells no patch from another.
    """

    def __init__(
        self, name: str, weights: bool | str | os.PathLike[str], image_shape: Sequence[int], tune: str
    ) -> None:
        super().__init__(name, weights, image_shape, tune)
        if not hasattr(self.network, "forward_intermediates"):
            raise UsageError(f"timm's {name} gives no features for an image's patches. Choose another model.")
        with torch.no_grad():
            self.grid = tuple(self._map(torch.zeros(1, *image_shape)).shape[1:])
        self.projections, self.width = nn.ParameterDict(), self.grid[0] * self.grid[1] * self.grid[2]

    @property
    def description(self) -> list[Any]:
        return [*super().description, "patches"]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return super().forward(images).unflatten(1, self.grid)

    def embed(self, images: torch.Tensor) -> torch.Tensor:
        features = self._map(images)
        return _FEATURE_NORM * functional.normalize(features - features.mean(dim=(2, 3), keepdim=True)).flatten(1)

    def _map(self, images: torch.Tensor) -> torch.Tensor:
        # The last stage of a convolutional network is too coarse for an outline.
        layer = len(self.network.feature_info) - (1 if hasattr(self.network, "pos_embed") else 2)
        images = self.prepared(images, self.side)
        return self.network.eval().forward_intermediates(images, indices=[layer], norm=True, intermediates_only=True)[0]


class PatchHead(nn.Module):
    """A linear layer judges each patch alone, and two small convolutions mend its map from the patches around."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Conv2d(features, classes - 1, 1)
        self.first = nn.Conv2d(classes, _HIDDEN * (classes - 1), _KERNEL, padding=_KERNEL // 2)
        self.second = nn.Conv2d(_HIDDEN * (classes - 1), classes - 1, _KERNEL, padding=_KERNEL // 2)
        for layer in (self.linear, self.second):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        alone = self.linear(features)
        # The channel of ones lets the convolutions tell the image's rim, beyond which they see zeros.
        around = functional.pad((alone / 2).tanh(), (0, 0, 0, 0, 0, 1), value=1.0)
        return functional.pad(alone + self.second(functional.silu(self.first(around))), (0, 0, 0, 0, 1, 0))
