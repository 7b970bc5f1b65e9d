"""The features of a frozen network, computed once for each image and then remembered by this process.

They are looked up by the content of the weights and of the image, so a hit gives what the network would. They stay on
the device that computed them, are as private as the images, and never reach a file.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch.nn import functional

from lightning_wgt.devices import all_32_bits, keep_freed_memory, sent_to, without_autocast
from lightning_wgt.models.pretrained import Pretrained
from lightning_wgt.onednn import ProductsByOneDNN

Embedding = Callable[[Pretrained, torch.Tensor], torch.Tensor]
_MOST_VALUES = 2**29
_PIXELS_AT_A_TIME = {"cpu": 8 * 224**2, "other": 128 * 224**2}
_MOST_IMAGES_AT_A_TIME = {"cpu": 16, "other": 256}
_FINGERPRINT_WORDS = 3
_networks: WeakValueDictionary[int, Pretrained] = WeakValueDictionary()
_embeddings: dict[str, Embedding] = {}
_checksums: ContextVar[WeakKeyDictionary[Pretrained, torch.Tensor] | None] = ContextVar("checksums", default=None)


class _Memory:
    def __init__(self) -> None:
        self.seed = int.from_bytes(os.urandom(32))
        """Of the fingerprints. It is secret, so that nobody can make an image that is taken for another."""
        self.clear()

    def clear(self) -> None:
        self.rows: dict[Any, torch.Tensor] = {}
        self.values = 0

    def add(self, rows: dict[Any, torch.Tensor]) -> None:
        if self.values > _MOST_VALUES:  # Under random augmentation, no image ever comes again.
            self.clear()
        self.rows |= rows
        self.values += sum(row.numel() for row in rows.values())

    def handed_on(self) -> tuple[int, dict[Any, Any]]:
        """For `take_over`, in a process that this one starts."""
        return self.seed, {key: row.cpu().numpy() for key, row in self.rows.items()}

    def take_over(self, seed: int, rows: dict[Any, Any]) -> None:
        self.seed = seed
        self.add({key: torch.from_numpy(row) for key, row in rows.items()})


remembered = _Memory()


def features_of(network: Pretrained, embed: Embedding, images: torch.Tensor, *, pads: bool = False) -> torch.Tensor:
    """`embed(network, images)`, for a network that keeps the images of a batch apart and needs no gradient.

    Rounding depends on a batch's size. If it `pads`, all batches have one size, as they always have on a device.
    """
    _networks[id(network)], _embeddings[embed.__name__] = network, embed
    return _look_up(images, id(network), embed.__name__, pads or not images.is_cpu)


@contextmanager
def weights_read_once() -> Iterator[None]:
    """For many look-ups of a few images each, whose time would all go into the checksum of the weights.

    If the block changes a frozen weight, it may still get the earlier features. Nothing wrong is remembered.
    """
    token = _checksums.set(WeakKeyDictionary())
    try:
        yield
    finally:
        _checksums.reset(token)


# As an operator of torch's, the look-up also works under vmap, where Python cannot read a tensor's values.
@torch.library.custom_op("lightning_wgt::frozen_features", mutates_args=())
def _look_up(images: torch.Tensor, network_id: int, embedding: str, pads: bool) -> torch.Tensor:
    network, rows, known = _networks[network_id], remembered.rows, _checksums.get()
    if known is not None and network not in known:
        known[network] = _checksum(network)
    of_the_weights = _checksum(network) if known is None else known[network]
    *words, checksum = torch.cat([_fingerprints(images).flatten(), of_the_weights[None]]).tolist()  # The one wait.
    kind = (network.name, network.side, checksum, embedding, *images.shape[1:])
    keys = [(*kind, *words[start : start + _FINGERPRINT_WORDS]) for start in range(0, len(words), _FINGERPRINT_WORDS)]
    # Features from a padded batch serve every caller, and the others only a caller that does not pad.
    found = {key: rows[key, padded] for key in keys for padded in (pads, True) if (key, padded) in rows}
    new = {key: sent_to(row, images.device) for key, row in found.items() if row.device != images.device}
    if missing := {key: index for index, key in enumerate(keys) if key not in found}:
        chosen = images[sent_to(torch.tensor(list(missing.values())), images.device)]
        new |= dict(zip(missing, _computed(network, _embeddings[embedding], chosen, pads), strict=True))
    if new and (known is None or _checksum(network) == checksum):
        remembered.add({(key, pads): row for key, row in new.items()})
    found |= new
    features = torch.stack([found[key] for key in keys]) if keys else _embeddings[embedding](network, images)
    return features.to(images.dtype)


@_look_up.register_vmap
def _look_up_for_each_unit(info: Any, axes: Any, images: torch.Tensor, *others: Any) -> tuple[torch.Tensor, int]:
    images = images.movedim(axes[0], 0)
    return _look_up(images.flatten(0, 1), *others).unflatten(0, images.shape[:2]), 0


@torch.no_grad()
@without_autocast()
@all_32_bits()
def _computed(network: Pretrained, embed: Embedding, images: torch.Tensor, pads: bool) -> torch.Tensor:
    """In fewer bits, an image's features could depend noticeably on its place in the batch."""
    place = "cpu" if images.is_cpu else "other"
    size, parts = max(min(_PIXELS_AT_A_TIME[place] // network.side**2, _MOST_IMAGES_AT_A_TIME[place]), 1), []
    keep_freed_memory()
    with ProductsByOneDNN() if images.is_cpu else nullcontext():
        for batch in images.split(size):
            filled = functional.pad(batch, (0, 0, 0, 0, 0, 0, 0, (size - len(batch)) * pads))
            parts.append(embed(network, filled)[: len(batch)].float())
    return torch.cat(parts)


def _fingerprints(images: torch.Tensor) -> torch.Tensor:
    """Sums of each image's bits times random factors, so that the pixels need not leave the device.

    Two different images have the same sum with a chance of at most 2⁻³³, and each sum has its own factors.
    """
    bits = images.float().flatten(1).contiguous().view(torch.int32)
    factors = _factors(remembered.seed, bits.shape[1], bits.device)
    if bits.is_cpu:  # NumPy needs no memory for the products.
        return torch.from_numpy(np.einsum("ij,kj->ik", bits.numpy(), factors.numpy()))
    return torch.stack([(bits * own).sum(dim=1) for own in factors], dim=1)


@lru_cache(4)
def _factors(seed: int, count: int, device: torch.device) -> torch.Tensor:
    factors = np.random.default_rng(seed).integers(-(2**63), 2**63, (_FINGERPRINT_WORDS, count))
    return sent_to(torch.from_numpy(factors), device)


@torch.no_grad()
def _checksum(pretrained: Pretrained) -> torch.Tensor:
    """All weights' bits, added as integers, which gives one result on any device.

    It is taken at every look-up, because a write through `.data`, as a teacher's update is, leaves no other trace.
    """
    network = pretrained.network
    weights = [weight for weight in (*network.parameters(), *network.buffers()) if weight.is_floating_point()]
    if not weights[0].is_cpu and len({weight.dtype for weight in weights}) == 1:
        # On a GPU one more pass over the memory costs less than starting a kernel for each tensor.
        weights = [torch._utils._flatten_dense_tensors(weights)]
    bits = [weight.flatten().view(torch.int32 if weight.itemsize >= 4 else torch.int16) for weight in weights]
    return torch.stack([values.sum(dtype=torch.int32) for values in bits]).sum(dtype=torch.int32).long()
