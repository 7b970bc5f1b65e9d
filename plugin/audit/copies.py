"""Does a release lie closer to the private images than to held-out ones?"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy import stats

from lightning_wgt.audit import membership
from lightning_wgt.console import progress
from lightning_wgt.data.images import ImageSet, batches_with_progress, independent
from lightning_wgt.synthesis.nearest import nearest
from lightning_wgt.synthesis.spaces.networks import PublicNetwork

_THUMBNAIL_VALUES = 100
_PICTURED = 8
_BLANK, _ROUNDING = 0.01, 0.5 / 255
_MOST_EMBEDDED = 1000


def audit_release(release: ImageSet, private: ImageSet, held_out: ImageSet) -> tuple[dict[str, Any], torch.Tensor]:
    """The findings, and the rows of a picture: the closest private images above their synthetic matches, then the
    same for held-out images. Every private image is looked at, so that a single copy shows."""
    thumbnails = _all_thumbnails(release)
    inside, inside_matches, blank_inside = _closest(private, release, thumbnails)
    outside, outside_matches, blank_outside = _closest(held_out, release, thumbnails)
    # A blank image is close to any release that has one, and tells nothing of anybody.
    nonblank = [inside.masked_fill(blank_inside, 1.0), outside.masked_fill(blank_outside, 1.0)]
    limit = _limit(nonblank[1])
    findings = _findings(private, held_out, (inside, outside), [distances < limit for distances in nonblank])
    findings["exact_copies"] = int((nonblank[0] <= _ROUNDING).sum())
    samples = (_sample(images.subset(independent(images))) for images in (private, held_out))
    findings["membership"]["null_control"] = _null_control(*map(_all_thumbnails, samples))
    shown, rows = min(_PICTURED, len(private), len(held_out)), []
    for images, distances, matches in zip(
        (private, held_out), nonblank, (inside_matches, outside_matches), strict=True
    ):
        closest = distances.argsort()[:shown]
        rows += [images.take(closest), release.take(matches[closest])]
    return findings, torch.stack(rows)


def audit_in_all_views(
    release: ImageSet, private: ImageSet, held_out: ImageSet, network: PublicNetwork | None
) -> tuple[dict[str, Any], torch.Tensor]:
    """In the pixels, and in the features of the `network` that made the release, if one did."""
    found, rows = audit_release(release, private, held_out)
    if network is not None:
        found["in_features"] = audit_features(release, private, held_out, network.quickly)
        found["copied"] |= found["in_features"]["copied"]
    return found, rows


def audit_without_held_out(release: ImageSet, private: ImageSet) -> tuple[dict[str, Any], torch.Tensor]:
    """With nothing held out, a near copy is one that lies far closer than two private images do to each other.

    There is then no test of membership. The picture has the closest private images above their synthetic matches.
    """
    distances, matches, blank = _closest(private, release, _all_thumbnails(release))
    nonblank, sample = distances.masked_fill(blank, 1.0), _sample(private.subset(independent(private)))
    first, second = (sample.subset(np.arange(start, len(sample), 2)) for start in (0, 1))
    apart, _, is_blank = _closest(second, first, _all_thumbnails(first)) if len(second) else (blank * 0.0, 0, blank)
    near = int((nonblank < _limit(apart.masked_fill(is_blank, 1.0))).sum())
    findings = {"private_distance": float(distances.median()), "private_images": len(private), "near_copies": near}
    findings |= {"exact_copies": int((nonblank <= _ROUNDING).sum()), "copied": bool(near), "p_value": 1.0}
    closest = nonblank.argsort()[:_PICTURED]
    return findings, torch.stack([private.take(closest), release.take(matches[closest])])


def _limit(by_chance: torch.Tensor) -> float:
    """The distance below which an image is a near copy, from the distances of images that are none."""
    return min(max(float(by_chance.quantile(0.01)) / 2, _ROUNDING), 0.1)


@torch.no_grad()
def audit_features(
    release: ImageSet, private: ImageSet, held_out: ImageSet, network: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, Any]:
    """The same findings in the features that the release was fitted to, where a copy need not look like one.

    The network is slow, so a large set is sampled.
    """
    samples = [_sample(images) for images in (release, private, held_out)]
    synthetic, *real = (
        torch.cat(
            [network(images.take(part)) for part in progress(torch.arange(len(images)).split(16), "Looking for copies")]
        )
        for images in samples
    )
    inside, outside = (torch.cdist(rows, synthetic).amin(dim=1) for rows in real)
    limit = float(outside.quantile(0.01)) / 2
    findings = _findings(samples[1], samples[2], (inside, outside), [inside < limit, outside < limit])
    pairs = zip(real, samples[1:], strict=True)
    findings["membership"]["null_control"] = _null_control(*(rows[independent(images)] for rows, images in pairs))
    return findings


def _sample(images: ImageSet) -> ImageSet:
    return images.subset(np.random.default_rng(0).permutation(len(images))[:_MOST_EMBEDDED])


def _null_control(private: torch.Tensor, held_out: torch.Tensor) -> dict[str, Any] | None:
    """Half of the private images stand in for the release, and so have seen neither the other half nor `held_out`."""
    if len(private) < 2:
        return None
    stand_in, others = private[torch.randperm(len(private), generator=torch.Generator().manual_seed(0))].chunk(2)
    return membership.as_control(
        *(-torch.cdist(rows.double(), stand_in.double()).amin(dim=1).numpy() for rows in (others, held_out))
    )


def _findings(
    private: ImageSet, held_out: ImageSet, distances: Sequence[torch.Tensor], are_near: Sequence[torch.Tensor]
) -> dict[str, Any]:
    copies, false_copies = (int(near.sum()) for near in are_near)
    by_chance = stats.binom.sf(copies - 1, copies + false_copies, len(private) / (len(private) + len(held_out)))
    pairs = zip(distances, (private, held_out), strict=True)
    return {
        "private_distance": float(distances[0].median()),
        "held_out_distance": float(distances[1].median()),
        "private_images": len(private),
        "held_out_images": len(held_out),
        "near_copies": copies,
        "held_out_near_copies": false_copies,
        "copied": bool(copies and (not false_copies or by_chance < 0.001)),
        "p_value": float(by_chance),
        "membership": membership.summarize(*(-own[independent(images)].double().numpy() for own, images in pairs)),
    }


def _closest(images: ImageSet, release: ImageSet, thumbnails: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """For each image: its root mean square distance to the nearest synthetic one, that one's index, and if it is blank.

    The nearest is looked for among thumbnails.
    """
    distances, matches, blank = [], [], []
    for batch in batches_with_progress(images, "Looking for copies"):
        matches.append(nearest(_thumbnails(batch), thumbnails)[:, 0])
        distances.append((batch - release.take(matches[-1])).square().flatten(1).mean(dim=1).sqrt())
        blank.append(batch.flatten(2).std(dim=2, correction=0).amax(dim=1) < _BLANK)
    return torch.cat(distances), torch.cat(matches), torch.cat(blank)


def _all_thumbnails(images: ImageSet) -> torch.Tensor:
    return torch.cat([_thumbnails(batch) for batch in images.batches()])


def _thumbnails(images: torch.Tensor) -> torch.Tensor:
    side = round(math.sqrt(_THUMBNAIL_VALUES / images.shape[1]))
    sides = min(side, images.shape[2]), min(side, images.shape[3])
    return torch.nn.functional.adaptive_avg_pool2d(images, sides).flatten(1)
