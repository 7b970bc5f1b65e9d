"""What one image adds to the answer of each kind of query. This is where it is clipped to the query's sensitivity.

An image's term is computed from its own row alone, and is within the bound whatever that row holds, even NaN. Its
matrix products are exact, because a query could amplify their rounding, which depends on the other rows.
"""

from typing import NamedTuple

import torch

from lightning_wgt.synthesis import queries
from lightning_wgt.synthesis.nearest import exact_product, nearest
from lightning_wgt.synthesis.queries import COUNT_PART, DISTANCE_PART, OFFSET_PART, VALUE_PART, Query


class Terms(NamedTuple):
    """Image i adds `values[i]` to the rows `cells[i]` of its class's sum.

    For `SecondMoments` the values are the vectors o and stand for o oᵀ, which would not fit in memory for each image.
    For `ErrorVotes` they are likewise e and x side by side, and stand for e xᵀ.
    """

    cells: torch.Tensor
    values: torch.Tensor


def terms_of(query: Query, label: int, rows: torch.Tensor) -> Terms:
    """The terms of the images of class `label` whose embeddings are `rows`."""
    candidates = query.candidates[label]
    rows = rows[:, : candidates.shape[1]]
    if isinstance(query, queries.Votes):
        chosen = nearest(rows, candidates, min(query.top_k, len(candidates)))
        per_cell = len(candidates) // query.families if isinstance(query, queries.FamilyVotes) else 1
        return Terms(chosen // per_cell, torch.ones(len(rows), 1, dtype=torch.float64))
    chosen = nearest(rows, candidates)
    offsets = (rows - candidates[chosen[:, 0]]).double()
    if isinstance(query, queries.GuidedVotes):
        return Terms(chosen, _guided_votes(query, label, offsets))
    if isinstance(query, queries.LogDistances):
        return Terms(torch.zeros_like(chosen), _log_distances(query, offsets))
    if isinstance(query, queries.ErrorVotes):
        return Terms(torch.zeros_like(chosen), _error_votes(query, label, offsets))
    assert isinstance(query, queries.SecondMoments)
    return Terms(chosen, _within_unit_ball(exact_product(offsets, query.projections[label])))


def _guided_votes(query: queries.GuidedVotes, label: int, offsets: torch.Tensor) -> torch.Tensor:
    offsets = offsets if query.projection is None else exact_product(offsets, query.projection)
    offsets = (offsets.abs() if query.absolute else offsets) / query.clips[label]
    distances = (offsets.norm(dim=1, keepdim=True) / queries.DISTANCE_CAP).nan_to_num().clamp(0, 1)
    counts = torch.full_like(distances, COUNT_PART)
    return torch.cat([counts, DISTANCE_PART * distances, OFFSET_PART * _within_unit_ball(offsets)], dim=1)


def _log_distances(query: queries.LogDistances, offsets: torch.Tensor) -> torch.Tensor:
    ratios = offsets.norm(dim=1, keepdim=True) / query.guess
    values = (ratios.log() / queries.LOG_DISTANCE_CAP).nan_to_num().clamp(-1, 1)
    return torch.cat([torch.full_like(values, COUNT_PART), VALUE_PART * values], dim=1) if query.counted else values


def _error_votes(query: queries.ErrorVotes, label: int, offsets: torch.Tensor) -> torch.Tensor:
    inputs = query.inputs(offsets)
    errors = -exact_product(inputs, query.head.T).softmax(dim=1)
    errors[:, label] += 1
    return torch.cat([_within_unit_ball(errors / queries.ERROR_CLIP), _within_unit_ball(inputs)], dim=1)


def _factors(query: Query, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The vectors a and b of terms that stand for a bᵀ."""
    if isinstance(query, queries.ErrorVotes):
        return values[..., : len(query.head)], values[..., len(query.head) :]
    return values, values


def _within_unit_ball(vectors: torch.Tensor) -> torch.Tensor:
    vectors = vectors.nan_to_num(0.0, 0.0, 0.0)
    return vectors / vectors.norm(dim=1, keepdim=True).clamp_min(1.0)


def weighted_sum(query: Query, label: int, terms: Terms, weights: torch.Tensor) -> torch.Tensor:
    """The sum of one class's terms, each times its weight, as a vector."""
    shape, chosen = query.shape(label), terms.cells[:, 0]
    if isinstance(query, queries.Votes):
        return _counts(terms.cells.flatten(), weights.repeat_interleave(terms.cells.shape[1]), shape[0])
    if isinstance(query, queries.ErrorVotes):
        errors, inputs = _factors(query, terms.values)
        return ((errors * weights[:, None]).T @ inputs).flatten()
    if not isinstance(query, queries.SecondMoments):
        return torch.zeros(shape, dtype=torch.float64).index_add_(0, chosen, terms.values * weights[:, None]).flatten()
    scaled = terms.values * weights.sqrt()[:, None]
    sums = torch.stack([part.T @ part for part in (scaled[chosen == cell] for cell in range(shape[0]))]).flatten(1)
    if query.counted:
        sums = torch.cat([COUNT_PART * _counts(chosen, weights, shape[0])[:, None], VALUE_PART * sums], dim=1)
    return sums.flatten()


def _counts(cells: torch.Tensor, weights: torch.Tensor, size: int) -> torch.Tensor:
    """On a GPU, `bincount` with weights would fail under `Trainer(deterministic=True)`."""
    return weights.new_zeros(size).index_add_(0, cells, weights)


def squared_norms(query: Query, values: torch.Tensor, parts: torch.Tensor) -> torch.Tensor:
    """The squared L2 norm of each part's sum. `parts` numbers them from 0, and a part's terms share a cell."""
    sizes = parts.bincount()
    if not isinstance(query, queries.SecondMoments | queries.ErrorVotes):
        return values.new_zeros(len(sizes), values.shape[1]).index_add_(0, parts, values).square().sum(dim=1)
    # ‖Σ a bᵀ‖² is the sum of (a·a′)(b·b′) over all pairs, which needs no matrix for each part.
    order, starts, norms = parts.argsort(), sizes.cumsum(dim=0) - sizes, values.new_zeros(len(sizes))
    for size in sizes.unique().tolist():
        left, right = _factors(query, values[order[starts[sizes == size, None] + torch.arange(size)]])
        norms[sizes == size] = ((left @ left.mT) * (right @ right.mT)).sum(dim=(1, 2)).clamp_min(0)
    if isinstance(query, queries.SecondMoments) and query.counted:
        return (COUNT_PART * sizes.double()) ** 2 + VALUE_PART**2 * norms
    return norms
