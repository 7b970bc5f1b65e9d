"""A query's exact answer: the sum of its terms, with each patient's part clipped to the query's sensitivity.

A patient's part is the sum of their images' terms over the whole answer, which spans all classes. It is scaled by
min(1, sensitivity / norm), a factor that depends on no other patient. Adding or removing one patient therefore moves
the answer by at most the sensitivity. A multi-label image without a patient counts as a patient of its own, with one
row for each of its classes. These sums are private, and only `Voters` may call for them.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch

from lightning_wgt.synthesis.private.terms import Terms, squared_norms, terms_of, weighted_sum
from lightning_wgt.synthesis.queries import Query

_ROWS_AT_A_TIME = 8192
# Patients with up to this many images are clipped many at a time. The others are added up one by one.
_FEW_IMAGES = 128


class Sums:
    """`rows` holds each image's embedding, and `labels` its class."""

    def __init__(self, query: Query, rows: torch.Tensor, labels: torch.Tensor) -> None:
        self._query, self._rows, self._labels = query, rows, labels

    def weighted(self, weights: torch.Tensor) -> torch.Tensor:
        return self._sum_of(torch.arange(len(self._rows)), weights)

    def clipped(self, patients: torch.Tensor, *, l1: bool) -> torch.Tensor:
        """`patients` numbers each image's patient from 0. The norm is L1 for Laplace noise, and otherwise L2."""
        bound, sizes = self._query.sensitivity(l1=l1), patients.bincount()
        order, ones = patients.argsort(stable=True), torch.ones(len(patients), dtype=torch.float64)
        total = self._zeros()
        many = order[sizes[patients[order]] > _FEW_IMAGES]
        for images in many.split(sizes[sizes > _FEW_IMAGES].tolist()) if len(many) else ():
            own = self._sum_of(images, ones)
            total += own / (own.norm(p=1 if l1 else 2) / bound).clamp_min(1.0)
        few, ends = order[sizes[patients[order]] <= _FEW_IMAGES], sizes[sizes <= _FEW_IMAGES].cumsum(dim=0)
        cuts = ends[torch.searchsorted(ends, torch.arange(0, len(few), _ROWS_AT_A_TIME)[1:])]
        for images in filter(len, few.tensor_split(cuts.tolist())):
            found = [
                (label, patients[own], terms_of(self._query, label, self._rows[own]))
                for label, own in self._by_class(images)
            ]
            weights = 1 / (self._norms(found, len(sizes), l1=l1) / bound).clamp_min(1.0)
            parts = self._parts(total)
            for label, owners, terms in found:
                parts[label] += weighted_sum(self._query, label, terms, weights[owners])
        return total

    def _sum_of(self, images: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        total = self._zeros()
        parts = self._parts(total)
        for label, own in self._by_class(images):
            for chunk in own.split(_ROWS_AT_A_TIME):
                terms = terms_of(self._query, label, self._rows[chunk])
                parts[label] += weighted_sum(self._query, label, terms, weights[chunk])
        return total

    def _norms(self, found: list[tuple[int, torch.Tensor, Terms]], patients: int, *, l1: bool) -> torch.Tensor:
        """The norm of each patient's sum, from the terms of all their images in each class."""
        blocks = defaultdict(list)  # Classes that add to the same cells form one block.
        for label, owners, (cells, values) in found:
            keys = cells * patients + owners[:, None]
            blocks[0 if self._query.all_classes else label].append(
                (keys.flatten(), values.repeat_interleave(cells.shape[1], dim=0))
            )
        norms = torch.zeros(patients, dtype=torch.float64)
        for block in blocks.values():
            keys, values = map(torch.cat, zip(*block, strict=True))
            keys, parts = keys.unique(return_inverse=True)
            squares = squared_norms(self._query, values, parts)
            # Only votes take Laplace noise. Their cells hold one number, whose L1 and L2 norms are the same.
            norms.index_add_(0, keys % patients, squares.sqrt() if l1 else squares)
        return norms if l1 else norms.sqrt()

    def _by_class(self, images: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        labels, order = self._labels[images].sort(stable=True)
        present, counts = labels.unique_consecutive(return_counts=True)
        return zip(present.tolist(), images[order].split(counts.tolist()) if len(images) else (), strict=True)

    def _zeros(self) -> torch.Tensor:
        return torch.zeros(sum(self._query.lengths()), dtype=torch.float64)

    def _parts(self, total: torch.Tensor) -> list[torch.Tensor]:
        """The view of `total` that each class adds to."""
        return (
            [total] * len(self._query.candidates)
            if self._query.all_classes
            else list(total.split(self._query.lengths()))
        )
