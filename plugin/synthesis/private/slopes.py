"""How each private image is seen by the queries that read its mask or its number. No row depends on another image."""

import math

import torch
from torch.nn.functional import interpolate
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from lightning_wgt.data.images import ImageSet
from lightning_wgt.errors import UsageError
from lightning_wgt.models.patch_features import PatchHead
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis.queries import Query, SlopeVotes, TargetVotes
from lightning_wgt.tasks import REGRESSION
from lightning_wgt.tasks.target_range import bins_of

_FINEST_LOSS = 4


def require_fit_for_the_targets(query: Query, images: ImageSet, columns: int) -> None:
    """It goes by the task and the names of the classes alone, which are public."""
    fits = images.task == REGRESSION or not isinstance(query, TargetVotes)
    if isinstance(query, SlopeVotes) and images.task.has_masks:
        weights = sum(own.numel() for own in _head(query, images).parameters())
        is_square = math.isqrt(columns // query.features) ** 2 * query.features == columns
        fits = is_square and query.head.shape[1] == query.candidates[0].shape[1] == weights
    elif isinstance(query, SlopeVotes):
        fits = images.task == REGRESSION and (query.head.shape[1], query.candidates[0].shape[1]) == (
            2 * columns + 1,
            columns + 1,
        )
    if not fits:
        raise UsageError("A query was refused: it does not fit this task. Give all sites the same task= and classes=.")


def as_seen_by(query: Query, rows: torch.Tensor, images: ImageSet) -> torch.Tensor:
    """`rows` are the images in the query's view."""
    if isinstance(query, TargetVotes):
        return bins_of(torch.tensor(images.labels), query.edges.flatten()).float()[:, None]
    if not isinstance(query, SlopeVotes):
        return rows
    if images.task.has_masks:
        return _slopes_of_masks(query, rows, images)
    predictions, inputs = query.predicted(rows)
    return (torch.tensor(images.labels) - predictions).sign().nan_to_num().float()[:, None] * inputs


@torch.enable_grad()
def _slopes_of_masks(query: SlopeVotes, rows: torch.Tensor, images: ImageSet) -> torch.Tensor:
    head, side = _head(query, images), math.isqrt(rows.shape[1] // query.features)
    vector_to_parameters(query.head[0].float().clone(), head.parameters())
    slopes, sides = (
        torch.zeros(len(rows), query.head.shape[1]),
        [min(own, _FINEST_LOSS * side) for own in images.image_shape[1:]],
    )
    for index, row in enumerate(rows):
        mask = interpolate(images.targets([index])[None].float(), sides, mode="nearest-exact")[0].long()
        loss = images.task.loss(head(row.view(1, -1, side, side)), mask)
        slopes[index] = -parameters_to_vector(torch.autograd.grad(loss, list(head.parameters())))
    return slopes


def _head(query: SlopeVotes, images: ImageSet) -> PatchHead:
    with seeded(0):
        return PatchHead(query.features, len(images.classes))
