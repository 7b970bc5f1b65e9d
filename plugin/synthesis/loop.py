"""A whole run of Private Evolution. It sees noisy answers and nothing else of the private images."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from lightning_wgt.console import progress
from lightning_wgt.data.images import ImageSet
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.classes import labelled_for
from lightning_wgt.synthesis.counts import CountEngine
from lightning_wgt.synthesis.engine import Engine, Kept
from lightning_wgt.synthesis.guided.kmeans import GuidedEngine
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.noisy_queries import COUNTS_SHARE, NoisyQueries
from lightning_wgt.synthesis.pretrained.engine import PretrainedEngine
from lightning_wgt.tasks import CLASSIFICATION, Task

ENGINES: dict[str, type[Engine]] = {"guided": GuidedEngine, "counts": CountEngine, "pretrained": PretrainedEngine}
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
    task: Task = CLASSIFICATION,
) -> Outcome:
    counts = queries.class_counts()
    # Where every image has a finding, the class of those without one evolves from noise, and must teach nothing.
    fewest = max(3 * queries.noise_std(queries.event(COUNTS_SHARE)), 1.5)
    is_last_empty = not task.one_class_each and float(counts[-1]) < fewest
    engine = ENGINES[method.engine](method, candidates, queries, counts, kept)
    sizes, wanted = engine.release_size()
    values, classes = math.prod(candidates.shape), range(len(sizes))
    shown = max(2, min(_PREVIEW_IMAGES, _PREVIEW_BYTES // values) // len(sizes))
    previews = []
    for _ in engine.rounds():
        with seeded(0):
            parts = [(label, _as_bytes(engine.preview(label, shown))) for label in classes]
            previews.append(_image_set(parts, candidates))

    total = min(_IMAGES_FOR_EACH_PRIVATE_ONE * float(sizes.sum()), _MOST_IMAGES, _MOST_BYTES // values)
    total = wanted or max(round(min(total, 16 * len(sizes)) if candidates.is_slow else total), len(sizes))
    jobs = [
        (label, len(part))
        for label, count in enumerate(_apportion(sizes[:-1] if is_last_empty else sizes, total))
        for part in torch.arange(count).tensor_split(math.ceil(count / candidates.chunk / 4))
    ]
    parts = [(label, _as_bytes(engine.draw(label, count))) for label, count in progress(jobs, "Drawing the release")]
    sets = [_image_set(parts, candidates), *previews]
    images, *previews = (labelled_for(task, own) for own in sets)
    return Outcome(images, previews, asdict(engine.plan))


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
