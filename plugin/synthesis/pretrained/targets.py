"""Where each class should lie in each view, for images that are moved by gradient steps.

A view is a way to turn an image into a vector. The views are asked one after the other, so each is computed once.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from lightning_wgt.synthesis.guided import estimates
from lightning_wgt.synthesis.noisy_queries import NoisyQueries
from lightning_wgt.synthesis.pretrained.teacher import DISTANCE_SHARE, Centre, Teacher, find_centre, train_teacher
from lightning_wgt.synthesis.queries import CONSTANT_PART, FEATURE_PART, GuidedVotes

LAYOUT_COEFFICIENTS = 100
LAYOUT, DETAIL, FIRST_NETWORK = f"basis {LAYOUT_COEFFICIENTS}", "detail", "network 1"
# These are shares of the budget's μ². What is left goes to the networks' heads.
PLAIN_CENTRE_SHARE, _NETWORK_CENTRES_SHARE, _LAYOUT_HEAD_SHARE = 0.012, 0.1, 0.07
_CLASS_MEANS_SHARES, _EARLIER_CLASS_MEANS_SHARES = {LAYOUT: 0.07, DETAIL: 0.04}, {LAYOUT: 0.1, DETAIL: 0.05}
_LATER_NETWORKS = 0.75
"""What each network after the first weighs against the first, in the budget and in the loss."""
_PLAIN_WEIGHTS = {LAYOUT: 0.5, DETAIL: 0.2}


class Target(NamedTuple):
    means: torch.Tensor
    """The mean that each class's synthetic images should have."""
    radius: float
    """The typical distance of a private image from the mean of all."""
    weight: float
    axes: torch.Tensor
    """The directions that the view's head reads, as rows of length 1. A view without a head has none."""


class Survey:
    """The questions that moving images rests on. `starts` holds each view of some public images.

    Making one finds the centre in the first network. `finish` then spends the rest of the share `left`.
    """

    def __init__(
        self, queries: NoisyQueries, sizes: torch.Tensor, starts: Mapping[str, torch.Tensor], left: float
    ) -> None:
        self._queries, self._sizes, self._starts = queries, sizes, starts
        networks = [view for view in starts if view not in _PLAIN_WEIGHTS]
        self._weights = {view: _LATER_NETWORKS if number else 1.0 for number, view in enumerate(networks)}
        self._for_means = _EARLIER_CLASS_MEANS_SHARES if queries.earlier_plan else _CLASS_MEANS_SHARES
        self._for_layout = _LAYOUT_HEAD_SHARE * (len(sizes) > 1 and not queries.earlier_plan)
        plain = sum(self._for_means.values()) + self._for_layout + PLAIN_CENTRE_SHARE * len(_PLAIN_WEIGHTS)
        for_networks = left - 3 * DISTANCE_SHARE * len(starts) - plain
        self._for_centres = _NETWORK_CENTRES_SHARE if len(sizes) > 1 else for_networks
        self._for_heads = for_networks - self._for_centres
        self.first = self._centre(FIRST_NETWORK)
        self.spent = self._for_centres * self._part(FIRST_NETWORK) + 3 * DISTANCE_SHARE

    def finish(self, rounds: int) -> tuple[dict[str, Target], dict[str, Teacher]]:
        queries, sizes, targets, teachers = self._queries, self._sizes, {}, {}
        for view, weight in self._weights.items():
            centre = self.first if view == FIRST_NETWORK else self._centre(view)
            if len(sizes) > 1:
                teachers[view] = train_teacher(queries, centre, sizes, self._for_heads * self._part(view), rounds)
            targets[view] = target_for(centre, teachers[view].query.head if teachers else None, weight)
        for view, share in self._for_means.items():
            centre = find_centre(queries, view, sizes, self._starts[view], PLAIN_CENTRE_SHARE)
            means = _class_means(queries, centre, sizes, share)
            targets[view] = Target(means, centre.radius, _PLAIN_WEIGHTS[view], means[:0])
            if view == LAYOUT and self._for_layout:
                teachers[view] = train_teacher(queries, centre, sizes, self._for_layout, rounds)
        return targets, teachers

    def _part(self, view: str) -> float:
        return self._weights[view] / sum(self._weights.values())

    def _centre(self, view: str) -> Centre:
        return find_centre(self._queries, view, self._sizes, self._starts[view], self._for_centres * self._part(view))


def target_for(centre: Centre, head: torch.Tensor | None, weight: float = 1.0) -> Target:
    """In a network's view. Images of a single class have no head."""
    none = torch.zeros(1, len(centre.point))
    offsets, axes = (none, none[:0]) if head is None else class_offsets(head)
    return Target(centre.point + centre.radius * offsets, centre.radius, weight, axes)


def _class_means(queries: NoisyQueries, centre: Centre, sizes: torch.Tensor, share: float) -> torch.Tensor:
    view, point, radius = centre
    query = GuidedVotes(view, [point[None]] * len(sizes), False, [radius] * len(sizes))
    found = estimates.mean_offsets(queries, f"{view}: class means", share, query, sizes)
    offsets, noise = estimates.joined(found, "offsets")
    # The layout's coefficients weaken along their order, and those of the detail are all alike.
    groups = estimates.blocks(len(point)) if view == LAYOUT else torch.zeros(len(point), dtype=torch.int64)
    return point + estimates.shrink(offsets, noise, groups)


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
