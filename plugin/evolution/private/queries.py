"""Every question that Private Evolution can ask of the private images.

A query is public data. Its answer is a sum with one term for each image, and each term is bounded here, whatever
the query's fields hold: by `sensitivity` in the L2 norm, and for `Votes` also in the L1 norm. The classes' sums are
joined into one vector. An image is in one class, so the whole vector has the same bound.

A query may come from a peer, so each one checks its fields when it is made.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lightning_wgt.common.nearest import nearest
from lightning_wgt.errors import UsageError

# How a guided vote's unit length is shared between its count, its distance and its offset.
COUNT_PART, DISTANCE_PART, OFFSET_PART = math.sqrt(0.06), math.sqrt(0.01), math.sqrt(0.93)
# What is left of the unit length for the value of a `counted` query.
VALUE_PART = math.sqrt(1 - COUNT_PART**2)
DISTANCE_CAP = 2.0
LOG_DISTANCE_CAP = math.log(8)

# No run comes near these sizes. They keep a short message from taking all of a site's memory.
_MOST_COLUMNS, _MOST_ENTRIES = 4096, 2**27


class Terms(NamedTuple):
    """Image i adds what `values[i]` stands for to the rows `cells[i]` of its class's sum."""

    cells: torch.Tensor
    values: torch.Tensor


@dataclass(frozen=True)
class Query:
    view: str
    """The name of the embedding in which the private images are seen."""
    candidates: list[torch.Tensor]
    """One tensor for each class. It may use only the view's first columns."""
    pooled: bool
    """Add up the classes' sums before the noise, which then hits once."""

    def __post_init__(self) -> None:
        _require(isinstance(self.view, str), "view must be a name")
        _require(isinstance(self.pooled, bool), "pooled must be True or False")
        _require(isinstance(self.candidates, list) and len(self.candidates) > 0, "candidates must be a list")
        _require(
            all(_is_matrix(points) and points.dtype == torch.float32 for points in self.candidates),
            "candidates must be matrices of finite 32-bit floats",
        )
        self._check_own_fields()
        shapes = {self.shape(group) for group in range(len(self.candidates))}
        _require(len(shapes) == 1 or not self.pooled, "classes must have sums of one shape to be pooled")

    def _check_own_fields(self) -> None:
        raise NotImplementedError

    def require_fit(self, classes: int, columns: int) -> None:
        """Refuse a query that was not made for this many classes, or for a view with this many columns."""
        _require(len(self.candidates) == classes, f"candidates must be for {classes} classes")
        _require(
            all(points.shape[1] <= columns for points in self.candidates),
            f"candidates must have at most {columns} columns",
        )

    def sensitivity(self, *, l1: bool) -> float:
        if l1:
            raise UsageError(f"{type(self).__name__} is bounded in the L2 norm only, so it takes Gaussian noise.")
        return 1.0

    def shape(self, group: int) -> tuple[int, ...]:
        raise NotImplementedError

    def lengths(self) -> list[int]:
        """The number of entries in each class's part of the answer, or in the only part if the query is pooled."""
        return [math.prod(self.shape(group)) for group in range(1 if self.pooled else len(self.candidates))]

    def terms(self, group: int, rows: torch.Tensor) -> Terms:
        raise NotImplementedError

    def total(self, group: int, terms: Terms, weights: torch.Tensor) -> torch.Tensor:
        """The sum of the terms, each times its weight."""
        total = torch.zeros(self.shape(group), dtype=torch.float64)
        return total.index_add_(0, terms.cells[:, 0], terms.values * weights[:, None])

    def squared_norms(self, values: torch.Tensor, parts: torch.Tensor) -> torch.Tensor:
        """The squared L2 norm of each part's sum. `parts` numbers them from 0, and a part's terms share a cell."""
        sums = values.new_zeros(int(parts.max()) + 1, values.shape[1]).index_add_(0, parts, values)
        return sums.square().sum(dim=1)

    def _offsets(self, group: int, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        candidates = self.candidates[group]
        rows = rows[:, : candidates.shape[1]]
        chosen = nearest(rows, candidates)
        return chosen, (rows - candidates[chosen[:, 0]]).double()

    def _has_one_for_each_class(self, values: Any) -> bool:
        return isinstance(values, list) and len(values) == len(self.candidates)


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise UsageError(f"A query was refused: its {rule}. Give all sites the same settings and the same version.")


def _is_matrix(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.dtype in (torch.float32, torch.float64)
    return is_float and value.ndim == 2 and value.numel() > 0 and bool(value.isfinite().all())


def _is_projection(value: Any, points: torch.Tensor) -> bool:
    return _is_matrix(value) and len(value) == points.shape[1] and value.shape[1] <= _MOST_COLUMNS


def _is_length(value: Any) -> bool:
    return (isinstance(value, float) and 0 < value < math.inf) or _is_count(value, 2**53)


def _is_count(value: Any, most: int) -> bool:
    return type(value) is int and 1 <= value <= most


def _within_unit_ball(vectors: torch.Tensor) -> torch.Tensor:
    vectors = vectors.nan_to_num(0.0, 0.0, 0.0)
    return vectors / vectors.norm(dim=1, keepdim=True).clamp_min(1.0)


@dataclass(frozen=True)
class Votes(Query):
    """Each image votes for its `top_k` nearest candidates."""

    top_k: int = 1

    def _check_own_fields(self) -> None:
        _require(_is_count(self.top_k, 2**53), "top_k must be a whole number of at least 1")
        votes = min(self.top_k, max(map(len, self.candidates)))
        _require(votes <= _MOST_COLUMNS, f"top_k must give an image at most {_MOST_COLUMNS} votes")

    def sensitivity(self, *, l1: bool) -> float:
        return self.top_k if l1 else math.sqrt(self.top_k)

    def shape(self, group: int) -> tuple[int, ...]:
        return (len(self.candidates[group]),)

    def terms(self, group: int, rows: torch.Tensor) -> Terms:
        candidates = self.candidates[group]
        chosen = nearest(rows[:, : candidates.shape[1]], candidates, min(self.top_k, len(candidates)))
        return Terms(chosen, torch.ones(len(rows), 1, dtype=torch.float64))

    def total(self, group: int, terms: Terms, weights: torch.Tensor) -> torch.Tensor:
        return terms.cells.flatten().bincount(weights.repeat_interleave(terms.cells.shape[1]), self.shape(group)[0])


@dataclass(frozen=True)
class FamilyVotes(Votes):
    """One vote for the family of the nearest candidate. A class's candidates are `families` equal runs."""

    families: int = 1

    def _check_own_fields(self) -> None:
        super()._check_own_fields()
        _require(
            all(_is_count(self.families, len(own)) and len(own) % self.families == 0 for own in self.candidates),
            "families must divide each class's candidates",
        )

    def sensitivity(self, *, l1: bool) -> float:
        return self.top_k  # All of an image's votes may go to one family.

    def shape(self, group: int) -> tuple[int, ...]:
        return (self.families,)

    def terms(self, group: int, rows: torch.Tensor) -> Terms:
        chosen, ones = super().terms(group, rows)
        return Terms(chosen // (len(self.candidates[group]) // self.families), ones)


@dataclass(frozen=True)
class GuidedVotes(Query):
    """A vote that also carries the distance and the offset to the nearest candidate, in units of the class's clip."""

    clips: list[float]
    absolute: bool = False
    """Sum the sizes of the offset's entries, which gives their spread."""
    projection: torch.Tensor | None = None
    """Applied to the offset before it is clipped."""

    def _check_own_fields(self) -> None:
        _require(
            self._has_one_for_each_class(self.clips) and all(map(_is_length, self.clips)),
            "clips must be a finite number above 0 for each class",
        )
        _require(isinstance(self.absolute, bool), "absolute must be True or False")
        _require(
            self.projection is None or all(_is_projection(self.projection, points) for points in self.candidates),
            "projection must be a finite matrix that fits the candidates",
        )

    def shape(self, group: int) -> tuple[int, ...]:
        columns = self.candidates[group] if self.projection is None else self.projection
        return len(self.candidates[group]), 2 + columns.shape[1]

    def terms(self, group: int, rows: torch.Tensor) -> Terms:
        chosen, offsets = self._offsets(group, rows)
        offsets = offsets if self.projection is None else offsets @ self.projection.double()
        offsets = (offsets.abs() if self.absolute else offsets) / self.clips[group]
        distances = (offsets.norm(dim=1, keepdim=True) / DISTANCE_CAP).nan_to_num().clamp(0, 1)
        counts = torch.full_like(distances, COUNT_PART)
        return Terms(
            chosen, torch.cat([counts, DISTANCE_PART * distances, OFFSET_PART * _within_unit_ball(offsets)], 1)
        )


@dataclass(frozen=True)
class LogDistances(Query):
    """The logarithm of the distance to the nearest candidate over `guess`, in units of its cap, and cut to ±1."""

    guess: float
    counted: bool = False
    """Put a count before the value, as a guided vote does. It tells how much weight clipping left to the patients."""

    def _check_own_fields(self) -> None:
        _require(_is_length(self.guess), "guess must be a finite number above 0")
        _require(isinstance(self.counted, bool), "counted must be True or False")

    def shape(self, group: int) -> tuple[int, ...]:
        return (1, 1 + self.counted)

    def terms(self, group: int, rows: torch.Tensor) -> Terms:
        chosen, offsets = self._offsets(group, rows)
        values = ((offsets.norm(dim=1, keepdim=True) / self.guess).log() / LOG_DISTANCE_CAP).nan_to_num().clamp(-1, 1)
        if self.counted:
            values = torch.cat([torch.full_like(values, COUNT_PART), VALUE_PART * values], dim=1)
        return Terms(torch.zeros_like(chosen), values)


@dataclass(frozen=True)
class SecondMoments(Query):
    """For each candidate, the sum of o oᵀ, with o the projected offset cut to length 1. Its Frobenius norm is ‖o‖²."""

    projections: list[torch.Tensor]
    counted: bool = False
    """Give each candidate a row with a count, as a guided vote has, and then its matrix."""

    def _check_own_fields(self) -> None:
        _require(
            self._has_one_for_each_class(self.projections)
            and all(map(_is_projection, self.projections, self.candidates)),
            "projections must be a finite matrix for each class that fits its candidates",
        )
        _require(isinstance(self.counted, bool), "counted must be True or False")

    def shape(self, group: int) -> tuple[int, ...]:
        count, side = len(self.candidates[group]), self.projections[group].shape[1]
        return (count, 1 + side**2) if self.counted else (count, side, side)

    def terms(self, group: int, rows: torch.Tensor) -> Terms:
        """The values are the vectors o, because a matrix for each image would not fit in memory."""
        chosen, offsets = self._offsets(group, rows)
        return Terms(chosen, _within_unit_ball(offsets @ self.projections[group].double()))

    def total(self, group: int, terms: Terms, weights: torch.Tensor) -> torch.Tensor:
        chosen, count = terms.cells[:, 0], len(self.candidates[group])
        scaled = terms.values * weights.sqrt()[:, None]
        matrices = torch.stack([part.T @ part for part in (scaled[chosen == cell] for cell in range(count))])
        if not self.counted:
            return matrices
        return torch.cat([COUNT_PART * chosen.bincount(weights, count)[:, None], VALUE_PART * matrices.flatten(1)], 1)

    def squared_norms(self, values: torch.Tensor, parts: torch.Tensor) -> torch.Tensor:
        """‖Σ o oᵀ‖² is the sum of (o·o′)² over all pairs, which needs no matrix for each part."""
        sizes, order = parts.bincount(), parts.argsort()
        starts, norms = sizes.cumsum(dim=0) - sizes, values.new_zeros(len(sizes))
        for size in sizes.unique().tolist():
            stacked = values[order[starts[sizes == size, None] + torch.arange(size)]]
            norms[sizes == size] = (stacked @ stacked.mT).square().sum(dim=(1, 2))
        return (COUNT_PART * sizes.double()) ** 2 + VALUE_PART**2 * norms if self.counted else norms


_KINDS: dict[str, type[Query]] = {
    kind.__name__: kind for kind in (Votes, FamilyVotes, GuidedVotes, LogDistances, SecondMoments)
}


def query_to_message(query: Query) -> tuple[str, dict[str, Any]]:
    return type(query).__name__, vars(query)


def query_from_message(kind: Any, fields: Any) -> Query:
    _require(isinstance(kind, str) and kind in _KINDS, f"kind must be one of {', '.join(_KINDS)}")
    names = _KINDS[kind].__dataclass_fields__
    try:
        query = _KINDS[kind](**fields)
    except TypeError as error:
        raise UsageError(f"A query was refused: its fields must be {', '.join(names)}.") from error
    _require(sum(query.lengths()) <= _MOST_ENTRIES, f"answer must have at most {_MOST_ENTRIES} entries")
    return query
