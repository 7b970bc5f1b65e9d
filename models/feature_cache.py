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

from lightning_wgt.devices import all_32_bits, sent_to

_MOST_VALUES = 2**29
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
    pixels, checksum = _on_the_host(images, network)
    prefix = hashlib.sha256(repr([network.description, images.shape[1:], checksum]).encode()).digest()
    keys = [prefix[:8] + hashlib.sha256(image).digest() for image in pixels]
    found = {key: remembered[key] for key in keys if key in remembered}
    if missing := {key: index for index, key in enumerate(keys) if key not in found}:
        found |= dict(zip(missing, _computed(network.embed, images, list(missing.values())), strict=True))
    if len(remembered) * network.width > _MOST_VALUES:  # Under random augmentation, no image ever comes again.
        remembered.clear()
    remembered.update(found)
    features = torch.from_numpy(np.array([found[key] for key in keys]).reshape(-1, network.width))
    return sent_to(features, images.device, images.dtype)


@_look_up.register_vmap
def _look_up_for_each_unit(info: Any, axes: Any, images: torch.Tensor, network_id: int) -> tuple[torch.Tensor, int]:
    images = images.movedim(axes[0], 0)
    return _look_up(images.flatten(0, 1), network_id).unflatten(0, images.shape[:2]), 0


def _computed(
    embed: Callable[[torch.Tensor], torch.Tensor], images: torch.Tensor, indices: list[int]
) -> NDArray[np.float32]:
    batches = sent_to(torch.tensor(indices), images.device).split(_IMAGES_AT_A_TIME)
    # In fewer bits, the rounding of one image's features could depend noticeably on which others share its batch.
    with torch.no_grad(), torch.autocast(images.device.type, enabled=False), all_32_bits():
        return torch.cat([embed(images[batch]).float() for batch in batches]).cpu().numpy()


def _on_the_host(images: torch.Tensor, network: nn.Module) -> tuple[NDArray[np.int32], int]:
    """The bits of each image, and the checksum of the weights. They leave a device in one copy, for one wait."""
    bits, checksum = images.float().flatten(1).contiguous().view(torch.int32), _checksum(network)
    if images.is_cpu:
        return bits.numpy(), int(checksum)
    both = torch.cat([bits.flatten(), checksum[None]]).cpu().numpy()
    return both[:-1].reshape(bits.shape), int(both[-1])


def _checksum(network: nn.Module) -> torch.Tensor:
    """All weights' bits, added as integers, which gives one result on any device.

    It is taken at every look-up, because a write through `.data`, as a teacher's update is, leaves no other trace.
    """
    weights: list[torch.Tensor] = list(network.parameters())
    with torch.no_grad():
        if not weights[0].is_cpu and len({weight.dtype for weight in weights}) == 1:
            # On a GPU one more pass over the memory costs less than starting a kernel for each tensor.
            weights = [torch._utils._flatten_dense_tensors(weights)]
        bits = [weight.flatten().view(torch.int32 if weight.itemsize >= 4 else torch.int16) for weight in weights]
        return torch.stack([values.sum(dtype=torch.int32) for values in bits]).sum(dtype=torch.int32)
