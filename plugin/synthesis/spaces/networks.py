"""The public networks in whose features a release is made, and in which it is searched for copies."""

import copy
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import normalize

from lightning_wgt.devices import sent_to, widest_float
from lightning_wgt.errors import UsageError
from lightning_wgt.models.feature_cache import Embedding, features_of
from lightning_wgt.models.layer_features import (
    features_of_every_stage,
    fitted_side,
    layer_features,
    widths_of_every_stage,
)
from lightning_wgt.models.patch_features import patch_features
from lightning_wgt.models.pretrained import DEFAULT_BACKBONE, Pretrained, load_timm

DEFAULT_NETWORKS = (DEFAULT_BACKBONE, "resnet18.a1_in1k")
"""Images that suit both a transformer and a convolutional network teach other networks more than those made for one."""
Choice = bool | str | os.PathLike[str] | Sequence[str]


def chosen_networks(choice: Choice) -> tuple[str, ...]:
    """Each network as `NAME` or `NAME=FILE`. A file alone holds the weights of the default backbone."""
    if isinstance(choice, bool):
        return DEFAULT_NETWORKS * choice
    # `Path.is_file` would raise on a list of names that is too long for a file name.
    if isinstance(choice, os.PathLike) or (isinstance(choice, str) and os.path.isfile(choice)):  # noqa: PTH113
        return (f"{DEFAULT_BACKBONE}={os.fspath(choice)}",)
    items = choice.split(",") if isinstance(choice, str) else choice
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) and item.strip() for item in items):
        raise UsageError(f"pretrained must be True, a timm model's name, NAME=FILE or a list of those, not {choice!r}.")
    return tuple(dict.fromkeys(item.strip().removeprefix("timm/") for item in items))


def name_of(chosen: str) -> str:
    return chosen.partition("=")[0].strip()


class PublicNetwork(Pretrained):
    """Its features join those of all stages, and have the length 1."""

    def __init__(self, chosen: str, shape: Sequence[int], device: torch.device) -> None:
        import timm

        name, file = name_of(chosen), chosen.partition("=")[2].strip()
        if not timm.is_model(name):
            raise UsageError(
                f"pretrained= (--pretrained) needs a timm model's name, such as resnet18, or a file of weights, and "
                f"{name!r} is neither."
            )
        weights = Path(file).expanduser() if file else None
        super().__init__(load_timm(name, weights, option=f"pretrained= (--pretrained) {name}=FILE"))
        self.side, self._device = fitted_side(self.network, self.side, max(shape[1:]), every_stage=True), device
        self._widths = widths_of_every_stage(self)
        self.requires_grad_(False).to(device)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.on_device(images).to(images.device)

    @torch.no_grad()
    def on_device(self, images: torch.Tensor) -> torch.Tensor:
        # How a GPU adds up a row depends on the number of rows. What that changes in 64 bits is lost in 32.
        features = self._remembered(features_of_every_stage, images).to(widest_float(self._device))
        return _joined(features.split(self._widths, dim=1)).float()

    def patches(self, images: torch.Tensor) -> torch.Tensor:
        """A square map of features for each image, made flat."""
        return self._remembered(patch_features, images).flatten(1).to(images.device)

    def _remembered(self, embed: Embedding, images: torch.Tensor) -> torch.Tensor:
        """A vote can flip at a tie, so not even an image's rounding may depend on how many others there are."""
        return features_of(self, embed, sent_to(images.detach(), self._device), pads=True)

    def quickly(self, images: torch.Tensor) -> torch.Tensor:
        """With gradients, and in 16 bits where that is faster. No sensitivity may rest on this."""
        return self._features(self._quick_network, images).to(images.device)

    @cached_property
    def _quick_network(self) -> Any:
        if self._device.type == "cuda":
            has_16_bits = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            has_16_bits = self._device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        dtype = torch.bfloat16 if has_16_bits else torch.float32
        return copy.deepcopy(self.network).to(dtype, memory_format=torch.channels_last)

    def _features(self, network: Any, images: torch.Tensor) -> torch.Tensor:
        prepared = self.prepared(images.to(self._device), self.side)
        prepared = prepared.to(next(network.parameters()).dtype, memory_format=torch.channels_last)
        return _joined([part.float() for part in layer_features(network, prepared, every_stage=True)])


def _joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return normalize(torch.cat([normalize(part) for part in parts], dim=1))
