"""A pretrained timm model as a source of features, with its own input size and normalisation."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.functional import normalize

from lightning_wgt.errors import UsageError
from lightning_wgt.models import feature_cache
from lightning_wgt.models.adapters import add_adapters
from lightning_wgt.models.layer_features import (
    features_of_every_stage,
    fitted_side,
    layer_features,
    widths_of_every_stage,
    without_early_stages,
)
from lightning_wgt.models.pretrained import Pretrained, load_timm, without_classifier

TUNE = ("head", "adapters", "all")
_WIDEST_PART = 768


class Backbone(Pretrained):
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

        if len(image_shape) == 4:
            raise UsageError("A pretrained model takes flat images, and these are volumes. Leave out pretrained.")
        if not timm.is_model(name := name.removeprefix("timm/")):
            raise UsageError(f"pretrained= needs the name of a timm model, such as resnet18, and {name!r} is none.")
        if weights is False:
            super().__init__(without_classifier(name, timm.create_model(name)))
        else:
            super().__init__(load_timm(name, None if weights is True else weights, option="pretrained= (--pretrained)"))
        self.side = fitted_side(self.network, self.side, max(image_shape[1:]))
        self.network.requires_grad_(tune == "all")
        if tune == "adapters":
            add_adapters(self.network, lambda: self._parts(torch.zeros(1, *image_shape)))
            if weights and not any(parameter.requires_grad for parameter in self.network.parameters()):
                raise UsageError(f"{name} has no plain layer that could take an adapter. Use tune='head' or 'all'.")
        _freeze_buffers(self.network)
        self._widths = widths_of_every_stage(self)
        widths = without_early_stages(self.network, self._widths)
        # A private covariance gets noisier with its width, so wide parts are projected on fixed random axes.
        generator = torch.Generator().manual_seed(0)
        self.projections = nn.ParameterDict({
            str(index): nn.Parameter(nn.init.orthogonal_(torch.empty(width, _WIDEST_PART), generator=generator), False)
            for index, width in enumerate(widths)
            if width > _WIDEST_PART
        })  # fmt: skip
        self.width = sum(min(width, _WIDEST_PART) for width in widths)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Migrate a network that an earlier version stored among a checkpoint's hyper-parameters."""
        if (old := state.pop("_pretrained", None)) is not None:
            state |= {name: state.pop(f"_{name}") for name in ("name", "side", "checksum")}
            state["_normalisation"] = [old.mean, old.std]
        super().__setstate__(state)
        if "_widths" not in state:
            self._widths = widths_of_every_stage(self)

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(list(bytes.fromhex(self.checksum)), dtype=torch.uint8)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.checksum = bytes(state.tolist()).hex()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if not self._can_remember(images):
            return self.embed(images)
        parts = feature_cache.features_of(self, features_of_every_stage, images).split(self._widths, dim=1)
        return self._joined(without_early_stages(self.network, parts))

    def embed(self, images: torch.Tensor) -> torch.Tensor:
        return self._joined(self._parts(images))

    def _can_remember(self, images: torch.Tensor) -> bool:
        needs_gradient = images.requires_grad or any(parameter.requires_grad for parameter in self.parameters())
        return not (needs_gradient or torch.compiler.is_compiling() or torch.jit.is_tracing())

    def _joined(self, parts: list[torch.Tensor]) -> torch.Tensor:
        projected = [
            part @ self.projections[str(index)] if str(index) in self.projections else part
            for index, part in enumerate(parts)
        ]
        return torch.cat([normalize(part) for part in projected], dim=1)

    def _parts(self, images: torch.Tensor) -> list[torch.Tensor]:
        # BatchNorm keeps its pretrained statistics and dropout stays off, also in training.
        return layer_features(self.network.eval(), self.prepared(images, self.side))


def _freeze_buffers(network: nn.Module) -> None:
    """Turn BatchNorm's statistics into frozen parameters, because WGT sends buffers to its neighbours at every step."""
    for layer in network.modules():
        for name, buffer in list(layer.named_buffers(recurse=False)):
            if buffer.is_floating_point() and name not in layer._non_persistent_buffers_set:
                delattr(layer, name)
                layer.register_parameter(name, nn.Parameter(buffer, requires_grad=False))
