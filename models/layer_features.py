"""Which of a timm network's layers make up the features of an image, and at which size it sees that image."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch.nn.functional import normalize

from lightning_wgt.errors import UsageError
from lightning_wgt.models.pretrained import Pretrained

Part = TypeVar("Part")
_SMALLEST_SIDE, _LARGEST_SIDE, _ENLARGEMENT = 112, 224, 2
_MOST_STAGES, _WHOLE_STRIDE = 5, 32


def layer_features(network: Any, images: torch.Tensor, *, every_stage: bool = False) -> list[torch.Tensor]:
    """The network's own output, and then means of earlier layers. `images` are resized and normalised already.

    Of a network with stages, that is the stage before the last, or with `every_stage` all before the last.
    """
    if not hasattr(network, "forward_intermediates") or (depth := len(getattr(network, "feature_info", ()))) < 2:
        return [network(images)]
    is_plain = _is_plain(network)
    layers = range(depth // 4, depth) if is_plain else range(0 if every_stage else depth - 2, depth - 1)
    try:
        last, maps = network.forward_intermediates(images, indices=list(layers), norm=True)
    except AssertionError:  # Hiera cannot normalise its stages, and has other defaults.
        last, maps = network.forward_intermediates(
            images, indices=list(layers), stop_early=False, intermediates_only=False
        )
    if not is_plain:
        return [network.forward_head(last), *map(_mean, maps)]
    middle, late = map(_mean, maps[:-2]), map(_central_mean, maps[len(maps) // 2 :])
    return [network.forward_head(last), *(torch.stack(list(means)).sum(dim=0) for means in (middle, late))]


def features_of_every_stage(pretrained: Pretrained, images: torch.Tensor) -> torch.Tensor:
    """Side by side, for images in [0, 1]. Backbones and releases both start from these, so they can share them."""
    prepared = pretrained.prepared(images, pretrained.side)
    return torch.cat(layer_features(pretrained.network.eval(), prepared, every_stage=True), dim=1)


@torch.no_grad()
def widths_of_every_stage(pretrained: Pretrained) -> list[int]:
    blank = next(pretrained.network.parameters()).new_zeros(1, 3, pretrained.side, pretrained.side)
    return [part.shape[1] for part in layer_features(pretrained.network.eval(), blank, every_stage=True)]


def without_early_stages(network: Any, parts: Sequence[Part]) -> list[Part]:
    """What `layer_features` gives without `every_stage`, from the `parts` that it gives with it."""
    return list(parts) if _is_plain(network) else [parts[0], *parts[1:][-1:]]


def _is_plain(network: Any) -> bool:
    """A plain transformer has many blocks of one width. Other networks have a few stages that grow wider."""
    return hasattr(network, "pos_embed") and len(getattr(network, "feature_info", ())) > _MOST_STAGES


def _mean(maps: torch.Tensor) -> torch.Tensor:
    return normalize(maps.mean(dim=(2, 3)))


def _central_mean(maps: torch.Tensor) -> torch.Tensor:
    """The subject of a scan or a photograph mostly lies in the middle, and the rim is background."""
    rim = maps.shape[2] // 4
    return _mean(maps[..., rim : maps.shape[2] - rim, rim : maps.shape[3] - rim])


def fitted_side(network: Any, own_side: int, image_side: int, *, every_stage: bool = False) -> int:
    """Enlarging small images further adds cost and little detail. A network that can take a smaller input gets one."""
    side = min(own_side, max(_SMALLEST_SIDE, min(_ENLARGEMENT * image_side, _LARGEST_SIDE)))
    if not network.pretrained_cfg.get("fixed_input_size"):
        # Networks that join maps of several scales need a side that each of them divides, and timm does not say which.
        sides = [side, side + -side % _WHOLE_STRIDE, own_side]
    elif hasattr(network, "set_input_size") and hasattr(network, "pos_embed"):
        sides = [side - side % network.patch_embed.patch_size[0]]
        network.set_input_size((sides[0], sides[0]))
    else:
        sides = [own_side]
    for side in sides:
        try:
            with torch.no_grad():
                parts = layer_features(network, torch.zeros(1, 3, side, side), every_stage=every_stage)
        except Exception as error:  # timm's models raise many unrelated types.
            cause = repr(error)[:200]
            continue
        if all(torch.is_tensor(part) and part.ndim == 2 for part in parts):
            return side
        cause = "it gives no vector for an image"
    raise UsageError(
        f"timm's {network.pretrained_cfg['architecture']} cannot serve as a pretrained backbone ({cause}). Choose "
        "another model, such as resnet18."
    )
