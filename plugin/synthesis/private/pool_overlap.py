"""The refusal of a pool that holds private images. The release would copy those, whatever the noise."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import adaptive_avg_pool2d, normalize

from lightning_wgt.data.images import (
    ImageSet,
    fingerprints_of,
    identifying,
    intensity_range_of,
    is_random,
    pixel_hashes,
)
from lightning_wgt.errors import UsageError
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis.generators import Pool

_THUMBNAIL_SIDE = 28
# Between thumbnails of length 1. Saving a scan as JPEG moves it by up to 0.04, and other slices lie 0.12 or more away.
_FARTHEST_COPY = 0.06
# Simple pictures can be that close by chance. A copy is also far closer than most private images are.
_NEAREST_SHARE, _TIMES_CLOSER = 0.3, 4


def require_public(generator: Any, private: ImageSet, *, exactly: bool = False) -> None:
    """With `exactly`, altered copies are not looked for. That is for a run which a refusal would cost its budget.

    The error holds an exact count of private images, so it must stay at this site.
    """
    if not isinstance(generator, Pool) or not len(private):
        return
    with seeded(0):  # A pool with random transforms then reads as it does in the run.
        readings = [generator.read(private.image_shape)]
        if (intensity_range := intensity_range_of(private)) is not None:  # A file has other pixels in this range.
            readings.append(generator.read(private.image_shape, intensity_range))
    known = np.concatenate([_nonblank_fingerprints(images) for images in readings])
    is_shared = np.isin(fingerprints_of(private), known)
    if is_random(private):
        # A random transform hides a copy, unless it left this one alone or the pool has the same transform.
        alike = _nonblank_fingerprints(generator.read(private.image_shape, intensity_range, public=False))
        is_shared |= np.isin(pixel_hashes(private), known) | np.isin(fingerprints_of(private), alike)
    if not exactly and not is_shared.any():
        is_shared[_originals_of(readings[-1], private)] = True
    if shared := len(np.unique(fingerprints_of(private)[is_shared])):
        raise UsageError(
            f"The pool holds {shared} of the private images, and the release would copy them. Use a public pool."
        )


def _nonblank_fingerprints(images: ImageSet) -> NDArray[np.uint64]:
    """Blank images are left out, because many sets hold one and it reveals nobody."""
    with identifying():
        varied = [(batch != batch[..., :1, :1]).flatten(1).any(dim=1) for batch in images.batches()]
    return fingerprints_of(images)[torch.cat(varied).numpy()]


def _originals_of(pool: ImageSet, private: ImageSet) -> NDArray[np.int64]:
    """The private images of which the pool has a copy that was compressed, resized or given another brightness."""
    own, found = _thumbnails(private), []
    for part in _thumbnails(pool).split(256):
        distances = torch.cdist(part, own)
        least, nearest = distances.min(dim=1)
        usual = distances.kthvalue(min(int(_NEAREST_SHARE * len(own)) + 2, len(own)), dim=1).values
        found.append(nearest[(least < (usual / _TIMES_CLOSER).clamp_max(_FARTHEST_COPY)) & (part.norm(dim=1) > 0.5)])
    return torch.cat(found).numpy()


def _thumbnails(images: ImageSet) -> torch.Tensor:
    """Each has the mean 0 and the length 1. That of a blank image is zero."""
    sides = [min(side, _THUMBNAIL_SIDE) for side in images.image_shape[1:]]
    rows = torch.cat([adaptive_avg_pool2d(batch.mean(dim=1), (sides[0], sides[1])) for batch in images.batches()])
    return normalize(rows.flatten(1) - rows.mean(dim=(1, 2))[:, None], eps=1e-2)
