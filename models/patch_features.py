"""Masks from a pretrained network: its features at each patch of an image, and a small head on them."""

import os
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from lightning_wgt.errors import UsageError
from lightning_wgt.models import feature_cache
from lightning_wgt.models.backbone import Backbone
from lightning_wgt.models.pretrained import Pretrained

_FEATURE_NORM, _KERNEL, _HIDDEN = 8.0, 5, 4


class PatchBackbone(Backbone):
    """Its features are a map of the shape `grid`."""

    def __init__(
        self, name: str, weights: bool | str | os.PathLike[str], image_shape: Sequence[int], tune: str
    ) -> None:
        super().__init__(name, weights, image_shape, tune)
        with torch.no_grad():
            self.grid = tuple(patch_features(self, torch.zeros(1, *image_shape)).shape[1:])
        self.projections, self.width = nn.ParameterDict(), self.grid[0] * self.grid[1] * self.grid[2]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self._can_remember(images):
            return feature_cache.features_of(self, patch_features, images)
        return patch_features(self, images)


def patch_features(pretrained: Pretrained, images: torch.Tensor) -> torch.Tensor:
    """A map for each image. Each patch's features are taken less the mean of its own image.

    What all patches of an image share would take most of a clipped gradient, and tells no patch from another.
    """
    network = pretrained.network.eval()
    if not hasattr(network, "forward_intermediates"):
        raise UsageError(f"timm's {pretrained.name} gives no features for an image's patches. Choose another model.")
    # The last stage of a convolutional network is too coarse for an outline. A transformer's blocks can be added up.
    depth = len(network.feature_info)
    layers = (
        sorted({max(depth - 3, 0), depth - 1}) if hasattr(network, "pos_embed") and depth > 5 else [max(depth - 2, 0)]
    )
    prepared = pretrained.prepared(images, pretrained.side)
    maps = network.forward_intermediates(prepared, indices=layers, norm=True, intermediates_only=True)
    centred = torch.stack([functional.normalize(own - own.mean(dim=(2, 3), keepdim=True)) for own in maps])
    return _FEATURE_NORM * functional.normalize(centred.sum(dim=0))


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
