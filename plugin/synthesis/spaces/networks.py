"""The public networks in whose features a release is made, and in which it is searched for copies."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import normalize, pad

from lightning_wgt.devices import all_32_bits
from lightning_wgt.errors import UsageError
from lightning_wgt.models.layer_features import fitted_side, layer_features
from lightning_wgt.models.patch_features import patch_features
from lightning_wgt.models.pretrained import DEFAULT_BACKBONE, Pretrained, load_timm

DEFAULT_NETWORKS = (DEFAULT_BACKBONE, "resnet18.a1_in1k")
"""Images that suit both a transformer and a convolutional network teach other networks more than those made for one."""
_IMAGES_AT_A_TIME = 16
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
        self.requires_grad_(False).to(device)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self._for_private_images(images, lambda batch: self._features(self.network, batch))

    def patches(self, images: torch.Tensor) -> torch.Tensor:
        """A square map of features for each image, made flat."""
        return self._for_private_images(images, lambda batch: patch_features(self, batch.to(self._device)).flatten(1))

    @torch.no_grad()
    def _for_private_images(self, images: torch.Tensor, embed: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Rounding depends on a batch's size, so all batches have one size, and 32 bits."""
        rows = []
        with torch.autocast(self._device.type, enabled=False), all_32_bits():
            for part in images.split(_IMAGES_AT_A_TIME):
                filled = pad(part, (0, 0, 0, 0, 0, 0, 0, _IMAGES_AT_A_TIME - len(part)))
                rows.append(embed(filled)[: len(part)].cpu())
        return torch.cat(rows)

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
        parts = layer_features(network, prepared, every_stage=True)
        return normalize(torch.cat([normalize(part.float()) for part in parts], dim=1))
