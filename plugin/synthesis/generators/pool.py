"""Candidates from a public set of images."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from lightning_wgt.data.images import ImageSet, Shape, fingerprints_of, provenance_of
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.reading import Reader, Source
from lightning_wgt.errors import UsageError
from lightning_wgt.privacy.statements import with_checksum
from lightning_wgt.synthesis.generators.base import Generator
from lightning_wgt.synthesis.spaces.basis import Basis

_COEFFICIENTS = 256


class Pool(Generator):
    """A set of public pictures. The release holds copies or variations of them, so ε does not protect them.

    With `pretrained`, they are labelled and varied. Otherwise a variation is a similar picture of the pool.

    A pool that holds one of the private images is refused, also if the copy was compressed or has another brightness. A
    cropped, turned or much smaller copy, or another scan of the same patient, is not recognised.

    With `pretrained`, a pool's tones are matched to the private images, and pictures that are unlike them lose the
    vote. If it lacks a class, some pictures are moved by gradient steps to stand for it. For multi-label data it must
    show every finding. If most private images are far from all its pictures, it only gives the starting images, and a
    notice says so.

    Args:
        source: Anything that `read_images` reads. It needs no labels, and any that it has are ignored.
        name: What the data card calls the pool. By default the name of its folder or file, without the path.
    """

    _name: str | None = None

    def __init__(self, source: Source, *, name: str | None = None) -> None:
        self._source, self._name = source, name

    @property
    def public_name(self) -> str:
        """With a checksum of its pictures, as `prepare` read them."""
        has_path = isinstance(self._source, str | os.PathLike)
        name = self._name or (Path(self._source).absolute().name if has_path else "of a Dataset")  # type: ignore[arg-type]
        checksum = hashlib.sha256(np.sort(fingerprints_of(self._images)).astype("<u8").tobytes()).hexdigest()
        return with_checksum(f"{name}, with {len(self._images)} pictures", checksum)

    def prepare(self, classes: Sequence[str], image_shape: tuple[int, int, int], device: torch.device) -> None:
        super().prepare(classes, image_shape, device)
        self._images = self.read(image_shape)
        if misfit := provenance_of(self._images).objections.get("intensity_range"):
            raise UsageError(f"In the pool, {misfit} A pool takes that as Pool(read_images(..., intensity_range=...)).")
        self._basis = Basis(image_shape, _COEFFICIENTS)
        self._points = torch.cat([self._basis.low(batch) for batch in self._images.batches()])

    def read(
        self, shape: Shape, intensity_range: tuple[float, float] | None = None, *, public: bool = True
    ) -> ImageSet:
        options = ReadOptions(shape[1:], shape[0], intensity_range=intensity_range, labelled=False, purpose="pool")
        return Reader(self._source, options, public=public).read("train")

    @property
    def images(self) -> ImageSet:
        """As `prepare` read them."""
        return self._images

    def random(self, label: int, n: int) -> torch.Tensor:
        return self._images.take(torch.randint(len(self._images), (n,)))

    def vary(self, samples: torch.Tensor, scale: float) -> torch.Tensor:
        neighbours = min(len(self._images), max(2, round(len(self._images) ** scale)))
        chosen = []
        for points in self._basis.low(samples).split(256):
            nearest = torch.cdist(points, self._points).topk(neighbours, largest=False, sorted=False).indices
            chosen.append(nearest.gather(1, torch.randint(neighbours, (len(points), 1)))[:, 0])
        return self._images.take(torch.cat(chosen))
