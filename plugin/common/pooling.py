"""How a timm network's layers are pooled into features of a whole image, and at which size it sees that image."""

from typing import Any

import torch
from torch.nn.functional import normalize

_SMALLEST_SIDE, _LARGEST_SIDE, _ENLARGEMENT = 112, 224, 2
_MOST_STAGES = 5


def pooled_parts(network: Any, images: torch.Tensor, *, every_stage: bool = False) -> list[torch.Tensor]:
    """The network's own output, and then means of earlier layers. `images` are resized and normalised already.

    Of a network with stages, that is the stage before the last, or with `every_stage` all before the last.
    """
    if not hasattr(network, "forward_intermediates") or (depth := len(getattr(network, "feature_info", ()))) < 2:
        return [network(images)]
    # A plain transformer has many blocks of one width. Other networks have a few stages that grow wider.
    is_plain = hasattr(network, "pos_embed") and depth > _MOST_STAGES
    layers = range(depth // 4, depth) if is_plain else range(0 if every_stage else depth - 2, depth - 1)
    last, maps = network.forward_intermediates(images, indices=list(layers), norm=True)
    if not is_plain:
        return [network.forward_head(last), *map(_mean, maps)]
    middle, late = map(_mean, maps[:-2]), map(_central_mean, maps[len(maps) // 2 :])
    return [network.forward_head(last), *(torch.stack(list(means)).sum(dim=0) for means in (middle, late))]


def _mean(maps: torch.Tensor) -> torch.Tensor:
    return normalize(maps.mean(dim=(2, 3)))


def _central_mean(maps: torch.Tensor) -> torch.Tensor:
    """The subject of a scan or a photograph mostly lies in the middle, and the rim is background."""
    rim = maps.shape[2] // 4
    return _mean(maps[..., rim : maps.shape[2] - rim, rim : maps.shape[3] - rim])


def fitted_side(network: Any, own_side: int, image_side: int) -> int:
    """Enlarging small images further adds cost and little detail. A network that can take a smaller input gets one."""
    side = min(own_side, max(_SMALLEST_SIDE, min(_ENLARGEMENT * image_side, _LARGEST_SIDE)))
    if not network.pretrained_cfg.get("fixed_input_size"):
        return side
    if not (hasattr(network, "set_input_size") and hasattr(network, "pos_embed")):
        return own_side
    side -= side % network.patch_embed.patch_size[0]
    network.set_input_size((side, side))
    return side
