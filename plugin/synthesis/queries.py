"""Every question that Private Evolution can ask of the private images. A query is public data and reads no image.

Its exact answer is a sum with one term for each image, made in `private/terms.py`. The classes' sums are joined into
one vector. An image that is in several classes has a term in each, and `private/sums.py` clips those together.

Guarantee: whatever a query's fields hold, adding or removing one image moves that vector by at most `sensitivity`.
Assumptions: an image's embedding depends on no other image, and the fields come from public data and noisy answers.

A query may come from a peer, so each one checks its fields when it is made.
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

from lightning_wgt.errors import UsageError
from lightning_wgt.synthesis.nearest import exact_product, on_grid

# A guided vote scales its count, distance and offset by these. Their squares add up to 1, which bounds its norm.
COUNT_PART, DISTANCE_PART, OFFSET_PART = math.sqrt(0.06), math.sqrt(0.01), math.sqrt(0.93)
# A `counted` query scales its value by this, so that count and value together have a norm of at most 1.
VALUE_PART = math.sqrt(1 - COUNT_PART**2)
# A head sees an image's direction from the centre and a constant, scaled by these to a length of at most 1 together.
FEATURE_PART, CONSTANT_PART = math.sqrt(15 / 16), 0.25
ERROR_CLIP = 0.5
DISTANCE_CAP = 2.0
LOG_DISTANCE_CAP = math.log(8)

FINDINGS = "findings"
"""The view in which an image is its labels: a 1 for each class that it is in."""
PATCHES = "patches"
"""The view in which an image is the first network's map of features."""

# No run comes near these sizes. They keep a short message from taking all of a site's memory.
_MOST_COLUMNS, _MOST_ENTRIES = 4096, 2**27


@dataclass(frozen=True)
class Query:
    view: str
    """The name of the embedding in which the private images are seen."""
    candidates: list[torch.Tensor]
    """One tensor for each class. It may use only the view's first columns."""
    all_classes: bool
    """Add up the classes' sums before the noise, which is then added only once."""

    def __post_init__(self) -> None:
        _require(isinstance(self.view, str), "view must be a name")
        for flag in ("all_classes", "absolute", "counted"):
            _require(isinstance(getattr(self, flag, False), bool), f"{flag} must be True or False")
        _require(isinstance(self.candidates, list) and len(self.candidates) > 0, "candidates must be a list")
        for points in self.candidates:
            is_usable = _is_matrix(points) and points.dtype == torch.float32
            _require(is_usable, "candidates must be matrices of finite 32-bit floats")
        self._check_own_fields()
        shapes = {self.shape(label) for label in range(len(self.candidates))}
        _require(len(shapes) == 1 or not self.all_classes, "classes must have sums of one shape to be added up")

    def _check_own_fields(self) -> None:
        raise NotImplementedError

    def on(self, device: torch.device) -> Self:
        moved = copy.copy(self)
        vars(moved).update(tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), vars(self)))
        return moved

    def require_fit(self, classes: int, columns: int) -> None:
        """Refuse a query that was not made for this many classes, or for a view with this many columns."""
        _require(len(self.candidates) == classes, f"candidates must be for {classes} classes")
        for points in self.candidates:
            _require(points.shape[1] <= columns, f"candidates must have at most {columns} columns")

    def sensitivity(self, *, l1: bool) -> float:
        """The bound on one image's term: in the L1 norm for Laplace noise, and otherwise in the L2 norm."""
        if l1:
            raise UsageError(f"{type(self).__name__} is bounded in the L2 norm only, so it takes Gaussian noise.")
        return 1.0

    def shape(self, label: int) -> tuple[int, ...]:
        raise NotImplementedError

    def lengths(self) -> list[int]:
        """The number of entries in each class's part of the answer, or in the one part for `all_classes`."""
        return [math.prod(self.shape(label)) for label in range(1 if self.all_classes else len(self.candidates))]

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


@dataclass(frozen=True)
class Votes(Query):
    """Each image adds 1 to its `top_k` nearest candidates, so the sensitivity is √top_k in L2 and top_k in L1."""

    top_k: int = 1

    def _check_own_fields(self) -> None:
        _require(_is_count(self.top_k, 2**53), "top_k must be a whole number of at least 1")
        votes = min(self.top_k, max(map(len, self.candidates)))
        _require(votes <= _MOST_COLUMNS, f"top_k must give an image at most {_MOST_COLUMNS} votes")

    def sensitivity(self, *, l1: bool) -> float:
        return self.top_k if l1 else math.sqrt(self.top_k)

    def shape(self, label: int) -> tuple[int, ...]:
        return (len(self.candidates[label]),)


@dataclass(frozen=True)
class FamilyVotes(Votes):
    """Votes that are counted by family, where a class's candidates are `families` runs of equal length.

    All of an image's votes may go to one family, so the sensitivity is top_k in both norms.
    """

    families: int = 1

    def _check_own_fields(self) -> None:
        super()._check_own_fields()
        divides = all(_is_count(self.families, len(own)) and len(own) % self.families == 0 for own in self.candidates)
        _require(divides, "families must divide each class's candidates")

    def sensitivity(self, *, l1: bool) -> float:
        return self.top_k

    def shape(self, label: int) -> tuple[int, ...]:
        return (self.families,)


@dataclass(frozen=True)
class GuidedVotes(Query):
    """A vote that also carries the distance and the offset to the nearest candidate, in units of the class's clip.

    Count, distance and offset are each clipped to norm 1 and scaled by their `_PART`, so the L2 sensitivity is 1.
    """

    clips: list[float]
    absolute: bool = False
    """Sum the absolute values of the offset's entries, from which their standard deviations are estimated."""
    projection: torch.Tensor | None = None
    """Applied to the offset before it is clipped."""

    def _check_own_fields(self) -> None:
        are_lengths = self._has_one_for_each_class(self.clips) and all(map(_is_length, self.clips))
        _require(are_lengths, "clips must be a finite number above 0 for each class")
        fits = self.projection is None or all(_is_projection(self.projection, points) for points in self.candidates)
        _require(fits, "projection must be a finite matrix that fits the candidates")

    def shape(self, label: int) -> tuple[int, ...]:
        columns = self.candidates[label] if self.projection is None else self.projection
        return len(self.candidates[label]), 2 + columns.shape[1]


@dataclass(frozen=True)
class LogDistances(Query):
    """log(distance to the nearest candidate / `guess`) / `LOG_DISTANCE_CAP`, cut to ±1, so the L2 sensitivity is 1."""

    guess: float
    counted: bool = False
    """Put a count before the value, as a guided vote does. It tells how much weight clipping left to the patients."""

    def _check_own_fields(self) -> None:
        _require(_is_length(self.guess), "guess must be a finite number above 0")

    def shape(self, label: int) -> tuple[int, ...]:
        return (1, 1 + self.counted)


@dataclass(frozen=True)
class SecondMoments(Query):
    """For each candidate, the sum of o oᵀ over the images nearest to it, with o an image's projected offset.

    o is clipped to length 1, and the Frobenius norm of o oᵀ is ‖o‖², so the L2 sensitivity is 1.
    """

    projections: list[torch.Tensor]
    counted: bool = False
    """Give each candidate a row with a count, as a guided vote has, and then its matrix."""

    def _check_own_fields(self) -> None:
        fits = self._has_one_for_each_class(self.projections)
        fits = fits and all(map(_is_projection, self.projections, self.candidates))
        _require(fits, "projections must be a finite matrix for each class that fits its candidates")

    def shape(self, label: int) -> tuple[int, ...]:
        count, side = len(self.candidates[label]), self.projections[label].shape[1]
        return (count, 1 + side**2) if self.counted else (count, side, side)


@dataclass(frozen=True)
class ErrorVotes(Query):
    """The sum of e xᵀ, which is the way in which a linear classifier's weights should move.

    x is what `inputs` makes of an image's offset from the nearest candidate. e is its one-hot label less the
    probabilities that `head` gives x, in units of `ERROR_CLIP`. Both are clipped to length 1, and the Frobenius norm
    of e xᵀ is ‖e‖ ‖x‖, so the L2 sensitivity is 1.
    """

    head: torch.Tensor
    """A row of weights for each class."""
    damping: torch.Tensor | None = None
    """With this matrix D, an offset o becomes o − o D Dᵀ. That whitens it along a few axes."""

    def _check_own_fields(self) -> None:
        shapes = {(len(self.candidates), points.shape[1] + 1) for points in self.candidates}
        _require(_is_matrix(self.head) and shapes == {self.head.shape}, "head must be a finite matrix that fits")
        fits = self.damping is None or _is_projection(self.damping, self.candidates[0])
        _require(fits, "damping must be a finite matrix that fits the candidates")

    def inputs(self, offsets: torch.Tensor) -> torch.Tensor:
        """Each offset's direction, with a constant appended. No row affects another, not even by rounding."""
        if self.damping is not None:
            offsets = offsets - exact_product(exact_product(offsets, self.damping), self.damping.T)
        offsets = on_grid(offsets)  # Their squares then add up exactly too.
        directions = (offsets / offsets.square().sum(dim=1, keepdim=True).sqrt()).nan_to_num(0.0)
        return torch.nn.functional.pad(FEATURE_PART * directions, (0, 1), value=CONSTANT_PART)

    def shape(self, label: int) -> tuple[int, ...]:
        return tuple(self.head.shape)


@dataclass(frozen=True)
class TargetVotes(Votes):
    """For regression. An image is seen as the number of the bin in which its target lies, and then votes as usual."""

    edges: torch.Tensor = field(default_factory=lambda: torch.zeros(1, 1))
    """One row, of the edges between the bins."""

    def _check_own_fields(self) -> None:
        super()._check_own_fields()
        _require(_is_matrix(self.edges) and self.edges.numel() <= _MOST_COLUMNS, "edges must be a finite matrix")


@dataclass(frozen=True)
class SlopeVotes(GuidedVotes):
    """An image is seen as the way in which a head should move to fit its mask or number, and then votes as usual.

    That way follows from the image, its target and `head` alone, and it is clipped like any other offset.
    """

    head: torch.Tensor = field(default_factory=lambda: torch.zeros(1, 1))
    """One row. For masks it holds a `PatchHead`'s weights. For a number, see `predicted`."""
    features: int = 1
    """Of one patch."""

    def _check_own_fields(self) -> None:
        super()._check_own_fields()
        _require(_is_matrix(self.head) and len(self.head) == 1, "head must be a finite row")
        _require(_is_count(self.features, _MOST_COLUMNS), "features must be a whole number of at least 1")

    def require_fit(self, classes: int, columns: int) -> None:
        """The candidates lie among the head's weights, and not in the view."""
        _require(len(self.candidates) == classes == 1, "candidates must be for one class")

    def predicted(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For a number: what the head makes of each row, and its inputs. It holds a centre, weights and a constant."""
        centre, weights = self.head[0].tensor_split([rows.shape[1]])
        inputs = torch.nn.functional.pad(rows - centre, (0, 1), value=1.0)
        return exact_product(inputs, weights[:, None])[:, 0], inputs


_KINDS: dict[str, type[Query]] = {
    kind.__name__: kind
    for kind in (Votes, FamilyVotes, GuidedVotes, LogDistances, SecondMoments, ErrorVotes, TargetVotes, SlopeVotes)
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
