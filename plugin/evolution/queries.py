"""Every question that Private Evolution can ask of the private images.

A query is public data. Its answer is a sum with one term for each image, and each term is bounded here, whatever
the query's fields hold: by `sensitivity` in the L2 norm, and for `Votes` also in the L1 norm. The classes' sums are
joined into one vector. An image is in one class, so the whole vector has the same bound.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from lightning_wgt._nearest import nearest

# How a guided vote's unit length is shared between its count, its distance and its offset.
COUNT_PART, DISTANCE_PART, OFFSET_PART = math.sqrt(0.06), math.sqrt(0.01), math.sqrt(0.93)
DISTANCE_CAP = 2.0
LOG_DISTANCE_CAP = math.log(8)


@dataclass(frozen=True)
class Query:
    view: str
    """The name of the embedding in which the private images are seen."""
    candidates: list[torch.Tensor]
    """One tensor for each class. It may use only the view's first columns."""
    pooled: bool
    """Add up the classes' sums before the noise, which then hits once."""

    def sensitivity(self, *, l1: bool) -> float:
        if l1:
            raise ValueError(f"{type(self).__name__} is bounded in the L2 norm only, so it takes Gaussian noise.")
        return 1.0

    def shape(self, group: int) -> tuple[int, ...]:
        raise NotImplementedError

    def total(self, group: int, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The sum of the terms of `rows`, each times its weight."""
        raise NotImplementedError

    def _offsets(self, group: int, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        candidates = self.candidates[group]
        rows = rows[:, : candidates.shape[1]]
        chosen = nearest(rows, candidates)[:, 0]
        return chosen, (rows - candidates[chosen]).double()


def _within_unit_ball(vectors: torch.Tensor) -> torch.Tensor:
    vectors = vectors.nan_to_num(0.0, 0.0, 0.0)
    return vectors / vectors.norm(dim=1, keepdim=True).clamp_min(1.0)


@dataclass(frozen=True)
class Votes(Query):
    """Each image votes for its `top_k` nearest candidates."""

    top_k: int = 1

    def sensitivity(self, *, l1: bool) -> float:
        return self.top_k if l1 else math.sqrt(self.top_k)

    def shape(self, group: int) -> tuple[int, ...]:
        return (len(self.candidates[group]),)

    def total(self, group: int, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        candidates = self.candidates[group]
        chosen = nearest(rows[:, : candidates.shape[1]], candidates, min(self.top_k, len(candidates)))
        return chosen.flatten().bincount(weights.repeat_interleave(chosen.shape[1]), len(candidates))


@dataclass(frozen=True)
class FamilyVotes(Votes):
    """One vote for the family of the nearest candidate. A class's candidates are `families` equal runs."""

    families: int = 1

    def sensitivity(self, *, l1: bool) -> float:
        return self.top_k  # All of an image's votes may go to one family.

    def shape(self, group: int) -> tuple[int, ...]:
        return (self.families,)

    def total(self, group: int, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return super().total(group, rows, weights).view(self.families, -1).sum(dim=1)


@dataclass(frozen=True)
class GuidedVotes(Query):
    """A vote that also carries the distance and the offset to the nearest candidate, in units of the class's clip."""

    clips: list[float]
    absolute: bool = False
    """Sum the sizes of the offset's entries, which gives their spread."""
    projection: torch.Tensor | None = None
    """Applied to the offset before it is clipped."""

    def shape(self, group: int) -> tuple[int, ...]:
        columns = self.candidates[group] if self.projection is None else self.projection
        return len(self.candidates[group]), 2 + columns.shape[1]

    def total(self, group: int, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        chosen, offsets = self._offsets(group, rows)
        offsets = offsets if self.projection is None else offsets @ self.projection.double()
        offsets = (offsets.abs() if self.absolute else offsets) / self.clips[group]
        distances = (offsets.norm(dim=1, keepdim=True) / DISTANCE_CAP).nan_to_num().clamp(0, 1)
        terms = torch.cat(
            [
                torch.full_like(distances, COUNT_PART),
                DISTANCE_PART * distances,
                OFFSET_PART * _within_unit_ball(offsets),
            ],
            dim=1,
        )
        return torch.zeros(self.shape(group), dtype=torch.float64).index_add_(0, chosen, terms * weights[:, None])


@dataclass(frozen=True)
class LogDistances(Query):
    """The logarithm of the distance to the nearest candidate over `guess`, in units of its cap, and cut to ±1."""

    guess: float

    def shape(self, group: int) -> tuple[int, ...]:
        return (1,)

    def total(self, group: int, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        ratios = self._offsets(group, rows)[1].norm(dim=1) / self.guess
        return ((ratios.log() / LOG_DISTANCE_CAP).nan_to_num().clamp(-1, 1) * weights).sum(dim=0, keepdim=True)


@dataclass(frozen=True)
class SecondMoments(Query):
    """For each candidate, the sum of o oᵀ, with o the projected offset cut to length 1. Its Frobenius norm is ‖o‖²."""

    projections: list[torch.Tensor]

    def shape(self, group: int) -> tuple[int, ...]:
        side = self.projections[group].shape[1]
        return (len(self.candidates[group]), side, side)

    def total(self, group: int, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        chosen, offsets = self._offsets(group, rows)
        scaled = _within_unit_ball(offsets @ self.projections[group].double()) * weights.sqrt()[:, None]
        parts = [scaled[chosen == candidate] for candidate in range(len(self.candidates[group]))]
        return torch.stack([part.T @ part for part in parts])


_KINDS: dict[str, type[Query]] = {
    kind.__name__: kind for kind in (Votes, FamilyVotes, GuidedVotes, LogDistances, SecondMoments)
}


def query_to_message(query: Query) -> tuple[str, dict[str, Any]]:
    return type(query).__name__, vars(query)


def query_from_message(kind: str, fields: dict[str, Any]) -> Query:
    return _KINDS[kind](**fields)
