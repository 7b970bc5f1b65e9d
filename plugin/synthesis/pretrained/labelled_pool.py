"""A pool's pictures with the labels that the teacher gives them. Nothing here spends any budget."""

import torch

from lightning_wgt.synthesis.engine import Drawn, resample
from lightning_wgt.synthesis.pretrained import variations
from lightning_wgt.synthesis.pretrained.public_pool import PublicPool
from lightning_wgt.synthesis.spaces.basis import Basis

_FEWEST_PICTURES, _SHARE_OF_A_LACKING_CLASS = 3, 0.1


class LabelledPool:
    """`sizes` are the noisy sizes of the classes. Only multi-label data has a `co_occurrence` of its findings."""

    is_lacking: torch.Tensor
    """For each class, whether the pool has too few pictures of it."""

    def __init__(self, pool: PublicPool, sizes: torch.Tensor, co_occurrence: torch.Tensor | None, basis: Basis) -> None:
        self._pool, self._basis = pool, basis
        logits = torch.zeros(len(pool.rows), 1) if pool.teacher is None else pool.teacher.logits(pool.rows)
        if co_occurrence is None:
            self._chances = logits.softmax(dim=1)
            self._has = logits.argmax(dim=1)[:, None] == torch.arange(len(sizes))
            found = pool.weights @ self._has.float() / pool.weights.sum()
            is_rare = found < _SHARE_OF_A_LACKING_CLASS * sizes / sizes.sum()
            self.is_lacking = (is_rare | (self._has.sum(dim=0) < _FEWEST_PICTURES)) & (len(sizes) > 1)
        else:
            # An image counts in each of its findings, and 1/√m in each if it has m.
            each = co_occurrence.sum(dim=1).sqrt()
            self._chances = _chances_of_findings(logits, pool.weights, sizes * each / (sizes / each).sum())
            self._has = self._chances > 0.5
            self.is_lacking = torch.zeros(len(sizes), dtype=torch.bool)

    def draw(self, label: int, count: int) -> Drawn:
        """Variations of the pictures that the teacher gives this class, and more of those that it is sure of."""
        pool = self._pool
        weights = pool.weights * self._chances[:, label] ** 4 * self._has[:, label]
        chosen = resample(weights if weights.any() else pool.weights, count)
        images = variations.most_typical(pool.take(chosen), self._has[chosen], 1.0, self._basis, pool.layout_teacher)
        return Drawn(images, pool.families[chosen.numpy()], self._chances[chosen])


def _chances_of_findings(logits: torch.Tensor, weights: torch.Tensor, prevalence: torch.Tensor) -> torch.Tensor:
    """For multi-label pictures. Each finding goes to those that score highest for it, up to its `prevalence`."""
    scores = logits.softmax(dim=1).logit(1e-6)
    ordered, order = scores.sort(dim=0, descending=True)
    counts = (weights[order].cumsum(dim=0) <= prevalence * weights.sum()).sum(dim=0).clamp(1, len(scores))
    limits = ordered.gather(0, counts[None] - 1) - 1e-3
    chances = (scores - limits).sigmoid()
    return torch.cat([chances[:, :-1], 1 - chances[:, :-1].amax(dim=1, keepdim=True)], dim=1)
