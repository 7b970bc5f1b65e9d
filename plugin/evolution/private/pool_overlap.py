"""Refusing a `Pool` that holds private images, which the release would copy whatever the noise."""

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_wgt.data.images import (
    ImageSet,
    fingerprints_of,
    identifying,
    intensity_range_of,
    is_random,
    pixel_hashes,
)
from lightning_wgt.errors import UsageError
from lightning_wgt.evolution.generators import Pool


def require_no_overlap(pool: Pool, private: ImageSet) -> None:
    """The error holds an exact count of private images, so it must stay at this site."""
    known = _nonblank_fingerprints(pool._images)
    if (intensity_range := intensity_range_of(private)) is not None:  # The same file has other pixels in this range.
        known = np.concatenate([known, _nonblank_fingerprints(pool._read(private.image_shape, intensity_range))])
    is_shared = np.isin(fingerprints_of(private), known)
    if is_random(private):
        # A random transform hides a copy, unless it left this one alone or the pool has the same transform.
        alike = _nonblank_fingerprints(pool._read(private.image_shape, intensity_range, public=False))
        is_shared |= np.isin(pixel_hashes(private), known) | np.isin(fingerprints_of(private), alike)
    if shared := len(np.unique(fingerprints_of(private)[is_shared])):
        raise UsageError(
            f"The pool holds {shared} of the private images, and the release would copy them. Use a public pool."
        )


def _nonblank_fingerprints(images: ImageSet) -> NDArray[np.uint64]:
    """Blank images are left out, because many sets hold one and it reveals nobody."""
    with identifying():
        varied = [(batch != batch[..., :1, :1]).flatten(1).any(dim=1) for batch in images.batches()]
    return fingerprints_of(images)[torch.cat(varied).numpy()]
