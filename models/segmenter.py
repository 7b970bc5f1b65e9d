"""A ready `LightningModule` for segmentation."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.functional import interpolate

from lightning_wgt.data.patches import by_windows, patch_for
from lightning_wgt.data.records import image_and_label
from lightning_wgt.errors import UsageError
from lightning_wgt.models.classifier import RATES, Classifier
from lightning_wgt.models.patch_features import PatchBackbone, PatchHead
from lightning_wgt.models.pretrained import backbone_for
from lightning_wgt.models.unet import UNet
from lightning_wgt.tasks import SEGMENTATION, Task
from lightning_wgt.tasks.segmentation import at_sides

_FINEST_LOSS = 4
"""The loss looks at this many of the mask's pixels along the side of a backbone's patch. More would only cost time."""


class Segmenter(Classifier):
    """Gives each pixel of a picture or a volume its class, with a small U-Net or a head on a pretrained network.

    `num_classes` counts the background and the structures. The loss is cross-entropy plus Dice, for each record. An
    image of over a million pixels is predicted by a sliding window. It logs `dice` in place of `accuracy`.

    The other arguments are those of `Classifier`.
    """

    _rates = RATES | {name: {"adam": 0.02, "momentum": 0.05, "sgd": 0.3} for name in ("new", "head")}

    @property
    def task(self) -> Task:
        return SEGMENTATION

    def _new_network(self, outputs: int, image_shape: Sequence[int], weights: bool | str) -> nn.Module:
        name, shape = self.hparams["architecture"], [image_shape[0], *(patch_for(image_shape[1:]) or image_shape[1:])]
        if self.hparams["pretrained"]:
            backbone = PatchBackbone(backbone_for(name), weights, shape, self.hparams["tune"])
            return nn.Sequential(OrderedDict(backbone=backbone, head=PatchHead(backbone.grid[0], outputs))).train()
        if name != "cnn":
            raise UsageError(f"{name} gives no masks. Use it pretrained, or use cnn for a U-Net, or your own module.")
        return UNet(shape, outputs)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        coarse, patch = super().forward, self.hparams["image_shape"] and patch_for(self.hparams["image_shape"][1:])
        return by_windows(lambda part: at_sides(coarse(part), part.shape[2:]), images, patch).to(images.device)

    def _pair(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        images, masks = image_and_label(batch)
        return images, SEGMENTATION.as_targets(masks, images.ndim - 1)

    def _training_loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = super().forward(images)
        finest = _FINEST_LOSS if self.hparams["pretrained"] else 1
        sides = [min(side, finest * own) for side, own in zip(labels.shape[1:], logits.shape[2:], strict=True)]
        if sides != list(labels.shape[1:]):
            labels = interpolate(labels[:, None].float(), sides, mode="nearest-exact")[:, 0].long()
        return self.task.loss(logits, labels)
