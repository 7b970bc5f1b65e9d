"""How long a comparison takes on this machine, from timing its backbone on made-up images."""

import time

import torch

from lightning_wgt.models.backbone import Backbone
from lightning_wgt.models.pretrained import backbone_for

_IMAGES_TO_TIME, _WITH_THE_TEST_IMAGES = 8, 1.25
_SECONDS_FOR_THE_REST, _OF_AN_IMAGE_ON_THAT_MACHINE = 140.0, 0.046
"""Training, the attacks and the export took the first on a machine that took the second to embed an image of 224."""


@torch.no_grad()
def minutes(images: int, side: int) -> list[float]:
    """A range for `compare --pretrained --arms nonprivate,dpsgd`. No weights are fetched for this."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shape = (1, *[min(side, 224)] * 2)
    backbone, batch = (
        Backbone(backbone_for("cnn"), False, shape, "head").to(device),
        torch.rand(_IMAGES_TO_TIME, *shape),
    )
    backbone(torch.rand_like(batch).to(device)).cpu()
    start = time.perf_counter()
    backbone(batch.to(device)).cpu()
    each = (time.perf_counter() - start) / _IMAGES_TO_TIME
    # The rest is slower on a slower machine, but gains little from more cores or a GPU.
    slowness = max(each * (224 / backbone.side) ** 2 / _OF_AN_IMAGE_ON_THAT_MACHINE, 0.5)
    seconds = _WITH_THE_TEST_IMAGES * images * each + _SECONDS_FOR_THE_REST * slowness
    return [round(seconds / 60 * factor, 1) for factor in (0.7, 1.4)]
