"""The features of a frozen network, computed once for each image and then remembered by this process.

They are looked up by the content of the weights and of the image, so a hit gives what the network would. They are as
private as the images, and never reach a file.
"""

import hashlib
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

_MOST_VALUES = 2**27
_IMAGES_AT_A_TIME = 16
_networks: WeakValueDictionary[int, Any] = WeakValueDictionary()

remembered: dict[bytes, NDArray[np.float32]] = {}
"""A process that starts others may hand this on to them."""


def features_of(network: nn.Module, images: torch.Tensor) -> torch.Tensor:
    """`network.embed(images)`, for a network that keeps the images of a batch apart and needs no gradient."""
    _networks[id(network)] = network
    return _look_up(images, id(network))


# As an operator of torch's, the look-up also works under vmap, where Python cannot read a tensor's values.
@torch.library.custom_op("lightning_wgt::frozen_features", mutates_args=())
def _look_up(images: torch.Tensor, network_id: int) -> torch.Tensor:
    network = _networks[network_id]
    prefix = hashlib.sha256(repr([network.description, images.shape[1:], _sums_of(network)]).encode()).digest()
    keys = [prefix[:8] + hashlib.sha256(image).digest() for image in images.float().contiguous().cpu().numpy()]
    found = {key: remembered[key] for key in keys if key in remembered}
    missing = list({key: index for index, key in enumerate(keys) if key not in found}.items())
    for start in range(0, len(missing), _IMAGES_AT_A_TIME):
        new_keys, indices = zip(*missing[start : start + _IMAGES_AT_A_TIME], strict=True)
        found |= dict(zip(new_keys, _computed(network.embed, images[list(indices)]), strict=True))
    if len(remembered) * network.width > _MOST_VALUES:  # Under random augmentation, no image ever comes again.
        remembered.clear()
    remembered.update(found)
    return torch.from_numpy(np.array([found[key] for key in keys]).reshape(-1, network.width)).to(images)


@_look_up.register_vmap
def _look_up_for_each_unit(info: Any, axes: Any, images: torch.Tensor, network_id: int) -> tuple[torch.Tensor, int]:
    images = images.movedim(axes[0], 0)
    return _look_up(images.flatten(0, 1), network_id).unflatten(0, images.shape[:2]), 0


def _computed(embed: Callable[[torch.Tensor], torch.Tensor], images: torch.Tensor) -> NDArray[np.float32]:
    # In 16 bits, the rounding of one image's features could depend noticeably on which others share its batch.
    with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
        return embed(images).float().cpu().numpy()


def _sums_of(network: nn.Module) -> list[int]:
    """Each tensor's bits, added as integers. That is quick, exact on any device, and changes with the weights."""
    bits = [p.detach().flatten().view(torch.int32 if p.itemsize >= 4 else torch.int16) for p in network.parameters()]
    return torch.stack([values.sum(dtype=torch.int32) for values in bits]).tolist()
