"""Does a release lie closer to the private images than to held-out ones?"""

import math
from typing import Any

import torch
from scipy import stats

from lightning_wgt._nearest import nearest
from lightning_wgt._progress import progress
from lightning_wgt.audit import membership
from lightning_wgt.data.images import ImageSet

_THUMBNAIL_VALUES = 100
_PICTURED = 8


def audit_release(release: ImageSet, private: ImageSet, held_out: ImageSet) -> tuple[dict[str, Any], torch.Tensor]:
    """The findings, and the rows of a picture: the closest private images above their synthetic matches, then the
    same for held-out images. Every private image is looked at, so that a single copy shows."""
    thumbnails = torch.cat([_thumbnails(batch) for batch in release.batches()])
    (inside, inside_matches), (outside, outside_matches) = (
        _closest(images, release, thumbnails) for images in (private, held_out)
    )
    # Plain images, such as blank slices, are close to any release, so what counts as a copy is set by the control.
    limit = max(float(outside.quantile(0.01)) / 2, 0.5 / 255)
    copies, false_copies = (int((distances < limit).sum()) for distances in (inside, outside))
    by_chance = stats.binom.sf(copies - 1, copies + false_copies, len(private) / (len(private) + len(held_out)))
    findings = {
        "private_distance": float(inside.median()),
        "held_out_distance": float(outside.median()),
        "near_copies": copies,
        "held_out_near_copies": false_copies,
        "copied": bool(copies and (not false_copies or by_chance < 0.001)),
        "membership": membership.summarize(-inside.double().numpy(), -outside.double().numpy()),
    }
    shown, rows = min(_PICTURED, len(private), len(held_out)), []
    for images, distances, matches in ((private, inside, inside_matches), (held_out, outside, outside_matches)):
        closest = distances.argsort()[:shown]
        rows += [images.take(closest), release.take(matches[closest])]
    return findings, torch.stack(rows)


def _closest(images: ImageSet, release: ImageSet, thumbnails: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each image's match, found among thumbnails, and the root mean square difference of their full pixels."""
    distances, matches = [], []
    for batch in progress(images.batches(), "Looking for copies"):
        matches.append(nearest(_thumbnails(batch), thumbnails)[:, 0])
        distances.append((batch - release.take(matches[-1])).square().flatten(1).mean(dim=1).sqrt())
    return torch.cat(distances), torch.cat(matches)


def _thumbnails(images: torch.Tensor) -> torch.Tensor:
    side = round(math.sqrt(_THUMBNAIL_VALUES / images.shape[1]))
    return torch.nn.functional.adaptive_avg_pool2d(
        images, (min(side, images.shape[2]), min(side, images.shape[3]))
    ).flatten(1)
