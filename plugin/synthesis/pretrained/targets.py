"""All that this kind of evolution asks of the private images: where each class should lie in each view.

A view is a way to turn an image into a vector. The views are asked one after the other, so each is computed once.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from lightning_wgt.console import progress
from lightning_wgt.synthesis.guided import estimates
from lightning_wgt.synthesis.noisy_queries import COUNTS_SHARE, NoisyQueries
from lightning_wgt.synthesis.queries import CONSTANT_PART, FEATURE_PART, ErrorVotes, GuidedVotes, LogDistances

LAYOUT_COEFFICIENTS = 100
LAYOUT, DETAIL = f"basis {LAYOUT_COEFFICIENTS}", "detail"
# These are shares of the budget's μ². What is left goes to the networks' heads.
_DISTANCE_SHARE, _PLAIN_CENTRE_SHARE, _NETWORK_CENTRES_SHARE = 0.002, 0.012, 0.1
_CLASS_MEANS_SHARES = {LAYOUT: 0.1, DETAIL: 0.05}
_LATER_NETWORKS = 0.75
"""What each network after the first weighs against the first, in the budget and in the loss."""
_PLAIN_WEIGHTS = {LAYOUT: 0.5, DETAIL: 0.2}
_MOMENTUM, _RATE, _LARGEST_RATE = 0.8, 0.28, 20.0


class Target(NamedTuple):
    means: torch.Tensor
    """The mean that each class's synthetic images should have."""
    radius: float
    """The typical distance of a private image from the mean of all."""
    weight: float
    axes: torch.Tensor
    """The directions that the view's head reads, as rows of length 1. A view without a head has none."""


def find_targets(
    queries: NoisyQueries, sizes: torch.Tensor, starts: Mapping[str, torch.Tensor], rounds: int
) -> dict[str, Target]:
    """`starts` holds each view of some public images. This spends all that the class counts left."""
    networks = [view for view in starts if view not in _CLASS_MEANS_SHARES]
    weights = {view: _LATER_NETWORKS if number else 1.0 for number, view in enumerate(networks)}
    left = 1 - COUNTS_SHARE - 3 * _DISTANCE_SHARE * len(starts)
    left -= sum(_CLASS_MEANS_SHARES.values()) + _PLAIN_CENTRE_SHARE * len(_CLASS_MEANS_SHARES)
    for_centres = _NETWORK_CENTRES_SHARE if len(sizes) > 1 else left
    targets = {}
    for view, share in _CLASS_MEANS_SHARES.items():
        centre, radius = _centre(queries, view, sizes, starts[view], _PLAIN_CENTRE_SHARE)
        means = _class_means(queries, view, sizes, centre, radius, share)
        targets[view] = Target(means, radius, _PLAIN_WEIGHTS[view], means[:0])
    for view, weight in weights.items():
        part = weight / sum(weights.values())
        centre, radius = _centre(queries, view, sizes, starts[view], for_centres * part)
        offsets, axes = torch.zeros(1, len(centre)), torch.zeros(0, len(centre))
        if len(sizes) > 1:
            offsets, axes = class_offsets(_head(queries, view, sizes, centre, (left - for_centres) * part, rounds))
        targets[view] = Target(centre + radius * offsets, radius, weight, axes)
    return targets


def _centre(
    queries: NoisyQueries, view: str, sizes: torch.Tensor, start: torch.Tensor, share: float
) -> tuple[torch.Tensor, float]:
    """The mean of all images, and their typical distance from it. Each step is clipped at the distance before it."""
    centre, total, classes = start.mean(dim=0), sizes.sum()[None], len(sizes)

    def distance(step: int, guess: float) -> float:
        query = LogDistances(view, [centre[None]] * classes, True, guess)
        return estimates.distances(queries, f"{view}: distance {step}", _DISTANCE_SHARE, query, total)[0]

    radius = distance(0, max(float(centre.norm()), 1.0) / 2)
    for step, part in ((1, 0.35), (2, 0.65)):
        query = GuidedVotes(view, [centre[None]] * classes, True, [radius] * classes)
        (found,) = estimates.mean_offsets(queries, f"{view}: centre {step}", share * part, query, total)
        # Where the noise is longer than the clip, a whole step would lead further away.
        centre = centre + found.offsets[0] / (1 + len(centre) * float(found.variances) / radius**2 / step)
        radius = distance(step, radius * 0.7)
    return centre, radius


def _class_means(
    queries: NoisyQueries, view: str, sizes: torch.Tensor, centre: torch.Tensor, radius: float, share: float
) -> torch.Tensor:
    query = GuidedVotes(view, [centre[None]] * len(sizes), False, [radius] * len(sizes))
    found = estimates.mean_offsets(queries, f"{view}: class means", share, query, sizes)
    offsets, noise = estimates.joined(found, "offsets")
    # The layout's coefficients weaken along their order, and those of the detail are all alike.
    groups = estimates.blocks(len(centre)) if view == LAYOUT else torch.zeros(len(centre), dtype=torch.int64)
    return centre + estimates.shrink(offsets, noise, groups)


def _head(
    queries: NoisyQueries, view: str, sizes: torch.Tensor, centre: torch.Tensor, share: float, rounds: int
) -> torch.Tensor:
    """A linear classifier, by gradient descent with momentum on the images' noisy votes."""
    event, total = queries.event(share / rounds), float(sizes.sum())
    # At this rate the noise of all rounds together moves a logit by about 1, whatever the budget.
    rate = min(_RATE * total / queries.noise_std(event) / math.sqrt(rounds), _LARGEST_RATE) / total
    head = torch.zeros(len(sizes), len(centre) + 1)
    velocity, late = torch.zeros_like(head), []
    for number in progress(range(1, rounds + 1), "Private Evolution"):
        # With the classes' shares added to the logits, the head learns as if the classes were equally large.
        with_shares = head.clone()
        with_shares[:, -1] += (sizes / total).log() / CONSTANT_PART
        query = ErrorVotes(view, [centre[None]] * len(sizes), True, with_shares)
        (votes,) = queries.ask(f"{view}: round {number}", query, event)
        velocity = _MOMENTUM * velocity + votes
        head = head + rate * velocity / 2
        late += [head] * (number > 3 * rounds // 4)
    return torch.stack(late).mean(dim=0)


def class_offsets(head: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each class an offset from the centre in radii, and the axes of the span of the head's weights.

    The offsets lie in that span, one radius from the point where all logits are equal and equally far from each other.
    A classifier that parts them therefore resembles `head`, and ignores the directions that it ignores. Real classes
    lie much closer together, but a gap as small as theirs would drown in what the gradient steps get wrong.
    """
    head, classes = (head - head.mean(dim=0)).double(), len(head)
    left, values, right = torch.linalg.svd(head[:, :-1], full_matrices=False)
    left, values, right = left[:, : classes - 1], values[: classes - 1], right[: classes - 1]
    middle = -(head[:, -1] * CONSTANT_PART / FEATURE_PART) @ left / values @ right
    return (middle + math.sqrt(classes / (classes - 1)) * left @ right).float(), right.float()
