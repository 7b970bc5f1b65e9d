"""A pretrained timm model as a source of features, with its own input size and normalisation."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.functional import normalize

from lightning_wgt.common.pooling import fitted_side, pooled_parts
from lightning_wgt.common.pretrained import load_timm, with_checksum, without_classifier
from lightning_wgt.errors import UsageError
from lightning_wgt.models import feature_cache
from lightning_wgt.models.adapters import add_adapters

TUNE = ("head", "adapters", "all")
_WIDEST_PART = 768


class Backbone(nn.Module):
    """Maps grey or colour images in [0, 1] to `width` features. No image affects the features of another.

    One part is the network's own output, which tells everyday objects apart. The others are means of earlier layers
    over the image, or over its middle, which describe textures and do better on scans.

    Args:
        weights: True for those on timm's hub, a local file, or False if a state dict will be loaded.
        tune: One of `TUNE`.
    """

    def __init__(
        self, name: str, weights: bool | str | os.PathLike[str], image_shape: Sequence[int], tune: str
    ) -> None:
        import timm

        super().__init__()
        if not timm.is_model(name := name.removeprefix("timm/")):
            raise UsageError(f"pretrained= needs the name of a timm model, such as resnet18, and {name!r} is none.")
        if weights is False:
            self._pretrained = without_classifier(timm.create_model(name))
        else:
            file = None if weights is True else weights
            self._pretrained = load_timm(name, file, option="pretrained= (--pretrained)")
        self.network: Any = self._pretrained.network.eval()
        self._name, self._checksum = name, self._pretrained.checksum
        self._side = fitted_side(self.network, self._pretrained.side, max(image_shape[1:]))
        self.network.requires_grad_(tune == "all")
        if tune == "adapters":
            add_adapters(self.network)
        _freeze_buffers(self.network)
        with torch.no_grad():
            widths = [part.shape[1] for part in self._parts(torch.zeros(1, *image_shape))]
        # A private covariance gets noisier with its width, so wide parts are projected on fixed random axes.
        generator = torch.Generator().manual_seed(0)
        self.projections = nn.ParameterDict({
            str(index): nn.Parameter(nn.init.orthogonal_(torch.empty(width, _WIDEST_PART), generator=generator), False)
            for index, width in enumerate(widths)
            if width > _WIDEST_PART
        })  # fmt: skip
        self.width = sum(min(width, _WIDEST_PART) for width in widths)

    @property
    def public_weights(self) -> str:
        """Names the pretrained weights in a privacy statement."""
        return with_checksum(self._name, self._checksum)

    @property
    def description(self) -> list[Any]:
        """All that decides the features, beside the weights."""
        return [self._name, self._side]

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(list(bytes.fromhex(self._checksum)), dtype=torch.uint8)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self._checksum = bytes(state.tolist()).hex()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        needs_gradient = images.requires_grad or any(parameter.requires_grad for parameter in self.parameters())
        if needs_gradient or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self.embed(images)
        return feature_cache.features_of(self, images)

    def embed(self, images: torch.Tensor) -> torch.Tensor:
        parts = [
            part @ self.projections[str(index)] if str(index) in self.projections else part
            for index, part in enumerate(self._parts(images))
        ]
        return torch.cat([normalize(part) for part in parts], dim=1)

    def _parts(self, images: torch.Tensor) -> list[torch.Tensor]:
        # BatchNorm keeps its pretrained statistics and dropout stays off, also in training.
        return pooled_parts(self.network.eval(), self._pretrained.prepared(images, self._side))


def _freeze_buffers(network: nn.Module) -> None:
    """Turn BatchNorm's statistics into frozen parameters, because WGT sends buffers to its neighbours at every step."""
    for layer in network.modules():
        for name, buffer in list(layer.named_buffers(recurse=False)):
            if buffer.is_floating_point() and name not in layer._non_persistent_buffers_set:
                delattr(layer, name)
                layer.register_parameter(name, nn.Parameter(buffer, requires_grad=False))
