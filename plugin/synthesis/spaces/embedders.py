"""The spaces in which a private image finds its nearest candidate."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import nn

from lightning_wgt.devices import all_32_bits
from lightning_wgt.errors import UsageError
from lightning_wgt.models.pretrained import Pretrained, load_by_name
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis.spaces.basis import Basis

Embedder = Callable[[torch.Tensor], torch.Tensor]

_DCT_COEFFICIENTS = 200
_BATCH = 64


def build_embedder(choice: str | Embedder, shape: Sequence[int], device: torch.device) -> Embedder:
    """`"dct"`, `"pixels"`, a timm or Hugging Face vision model by name, or a function of a batch of images."""
    if choice == "dct":
        return Basis(shape, _DCT_COEFFICIENTS).low
    if choice == "pixels":
        return lambda images: images.flatten(1)
    function = _pretrained(choice) if isinstance(choice, str) else choice
    if not callable(function):
        raise UsageError(f"embedder must be 'dct', 'pixels', a model's name or a function, not {choice!r}.")
    if isinstance(function, nn.Module):
        function.to(device).eval()
    embedder = OwnEmbedder(function, device if isinstance(function, nn.Module) else torch.device("cpu"), shape)
    # A model that is loaded by name keeps the images of a batch apart, so it may see private ones in batches.
    return (lambda images: embedder.in_batches(images.clamp(0, 1))) if isinstance(choice, str) else embedder


class OwnEmbedder:
    """A user's function. It sees public images in batches, and each private image alone."""

    def __init__(self, function: Embedder, device: torch.device, shape: Sequence[int]) -> None:
        self._function, self._device = function, device
        with seeded(0):
            images = torch.rand(6, *shape) * torch.linspace(0.2, 1, 6).view(-1, 1, 1, 1)
            try:
                together = self.in_batches(images)
                # Code that calls squeeze() may fail on a batch of one. It then gets two copies of the one image.
                self._copies = 1
                with suppress(Exception):
                    if _are_close(self.one_by_one(images), together):
                        return
                self._copies = 2
                apart = self.one_by_one(images)
            except Exception as error:
                raise UsageError(
                    f"The embedder failed on a batch of images of shape {tuple(shape)}: {error!r}."
                ) from error
        if not _are_close(apart, together):
            raise UsageError(
                "The embedder gives an image different results in different batches, so private images could not be "
                "compared with candidates. Remove batch statistics and randomness from it."
            )

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        return self.in_batches(images)

    @torch.no_grad()
    @all_32_bits()
    def in_batches(self, images: torch.Tensor) -> torch.Tensor:
        """A GPU picks its kernels by the batch's size, and with TF32 some would round far more than others."""
        rows = [torch.as_tensor(self._function(batch.to(self._device))).float().cpu() for batch in images.split(_BATCH)]
        return torch.cat(rows).reshape(len(images), -1).nan_to_num(0.0, 0.0, 0.0)

    def one_by_one(self, images: torch.Tensor) -> torch.Tensor:
        """No image is in a batch with another, so none can change another's votes."""
        return torch.stack([self.in_batches(image.repeat(self._copies, 1, 1, 1))[0] for image in images])


def _are_close(rows: torch.Tensor, expected: torch.Tensor) -> bool:
    return rows.shape == expected.shape and bool((rows - expected).norm() <= 1e-3 * expected.norm())


def _pretrained(name: str) -> nn.Module:
    try:
        return Pretrained(load_by_name(name))
    except Exception as error:  # The hub's client raises many unrelated types.
        raise UsageError(
            f"Cannot load the embedder {name!r} ({str(error).splitlines()[0]}). Use 'dct', 'pixels', or the name or "
            "folder of a timm model or, with transformers installed, of a Hugging Face vision model."
        ) from error
