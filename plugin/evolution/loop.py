"""A whole run of Private Evolution. It sees noisy answers and nothing else of the private images."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from lightning_wgt.common.progress import progress
from lightning_wgt.common.randomness import seeded
from lightning_wgt.data.images import ImageSet
from lightning_wgt.evolution.candidates import CandidateSource
from lightning_wgt.evolution.counts import CountEvolution
from lightning_wgt.evolution.guided.kmeans import GuidedEvolution
from lightning_wgt.evolution.method import Method
from lightning_wgt.evolution.multilabel import with_label_vectors
from lightning_wgt.evolution.noisy_queries import COUNTS_SHARE, NoisyQueries
from lightning_wgt.evolution.pretrained.evolution import Kept, PretrainedEvolution

_MOST_IMAGES, _MOST_BYTES = 60_000, 2**29
_IMAGES_FOR_EACH_PRIVATE_ONE = 5
_PREVIEW_IMAGES, _PREVIEW_BYTES = 200, 2**20


@dataclass(frozen=True)
class Outcome:
    images: ImageSet
    rounds: list[ImageSet]
    plan: dict[str, Any]


def evolve(
    method: Method,
    candidates: CandidateSource,
    queries: NoisyQueries,
    kept: Kept = lambda name, make: make(),
    *,
    multilabel: bool = False,
) -> Outcome:
    sizes, wanted = queries.class_counts(), method.images
    # Where every image has a finding, the class of those without one evolves from noise, and must teach nothing.
    is_last_empty = multilabel and float(sizes[-1]) < max(3 * queries.noise_std(queries.event(COUNTS_SHARE)), 1.5)
    evolution: GuidedEvolution | CountEvolution | PretrainedEvolution
    if method.moves_by_gradients:
        evolution = PretrainedEvolution(method, candidates, queries, sizes, kept)
        # Its images are fitted to a classifier for equally large classes, and teach that only in equal numbers.
        sizes, wanted = torch.ones_like(sizes), evolution.plan.images
    else:
        kind = GuidedEvolution if method.votes == "guided" else CountEvolution
        evolution = kind(method, candidates, queries, sizes)
    values, classes = math.prod(candidates.shape), range(len(sizes))
    shown = max(2, min(_PREVIEW_IMAGES, _PREVIEW_BYTES // values) // len(sizes))
    previews = []
    for _ in evolution.rounds():
        with seeded(0):
            parts = [(label, _as_bytes(evolution.preview(label, shown))) for label in classes]
            previews.append(_image_set(parts, candidates))

    total = min(_IMAGES_FOR_EACH_PRIVATE_ONE * float(sizes.sum()), _MOST_IMAGES, _MOST_BYTES // values)
    total = wanted or max(round(min(total, 16 * len(sizes)) if candidates.is_slow else total), len(sizes))
    jobs = [
        (label, len(part))
        for label, count in enumerate(_apportion(sizes[:-1] if is_last_empty else sizes, total))
        for part in torch.arange(count).tensor_split(math.ceil(count / candidates.chunk / 4))
    ]
    parts = [(label, _as_bytes(evolution.draw(label, count))) for label, count in progress(jobs, "Drawing the release")]
    sets = [_image_set(parts, candidates), *previews]
    images, *previews = map(with_label_vectors, sets) if multilabel else sets
    return Outcome(images, previews, asdict(evolution.plan))


def _apportion(sizes: torch.Tensor, total: int) -> list[int]:
    """Whole numbers in proportion to `sizes`, each at least 1, that add up to `total` if that is possible."""
    bounds = (sizes.double().cumsum(dim=0) / sizes.double().sum() * max(total - len(sizes), 0)).round().long()
    return (bounds.diff(prepend=bounds.new_zeros(1)) + 1).tolist()


def _as_bytes(images: torch.Tensor) -> np.ndarray:
    return (images * 255).round().byte().numpy()


def _image_set(parts: list[tuple[int, np.ndarray]], candidates: CandidateSource) -> ImageSet:
    labels = np.concatenate([np.full(len(pixels), label) for label, pixels in parts])
    order = torch.randperm(len(labels)).numpy()
    return ImageSet(np.concatenate([pixels for _, pixels in parts])[order], labels[order], candidates.classes)
