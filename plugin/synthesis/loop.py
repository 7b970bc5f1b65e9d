"""A whole run of Private Evolution. It sees noisy answers and nothing else of the private images."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from lightning_wgt.console import progress
from lightning_wgt.data.images import Annotations, ImageSet
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis import findings
from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.classes import labelled_for
from lightning_wgt.synthesis.counts import CountEngine
from lightning_wgt.synthesis.engine import Drawn, Engine, Kept, most_images
from lightning_wgt.synthesis.guided.kmeans import GuidedEngine
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.noisy_queries import COUNTS_SHARE, NoisyQueries
from lightning_wgt.synthesis.pretrained.engine import PretrainedEngine
from lightning_wgt.synthesis.pretrained.masks_and_numbers import labelled_pool
from lightning_wgt.tasks import CLASSIFICATION, Task

ENGINES: dict[str, type[Engine]] = {"guided": GuidedEngine, "counts": CountEngine, "pretrained": PretrainedEngine}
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
    outputs: Sequence[str] = (),
) -> Outcome:
    """`outputs` names the structures of masks, or the number of a regression."""
    if not task.gives_classes:
        images, plan = labelled_pool(method, candidates, queries, task, list(outputs))
        return Outcome(images, [], plan)
    counts = queries.class_counts()
    # Where every image has a finding, the class of those without one evolves from noise, and must teach nothing.
    fewest = max(3 * queries.noise_std(queries.event(COUNTS_SHARE)), 1.5)
    is_last_empty = not task.one_class_each and float(counts[-1]) < fewest
    rates = None
    if not task.one_class_each and queries.noise == "gaussian" and not queries.earlier_plan:
        rates = findings.co_occurrence(queries, findings.SHARE * (1 - COUNTS_SHARE))
        queries = replace(queries, scale=1 - findings.SHARE)
    engine = ENGINES[method.engine](method, candidates, queries, counts, kept)
    engine.co_occurrence = rates
    values, classes = math.prod(candidates.shape), range(len(counts))
    shown = max(2, min(_PREVIEW_IMAGES, _PREVIEW_BYTES // values) // len(counts))
    previews = []
    for _ in engine.rounds():
        with seeded(0):
            pictures = (engine.preview(label, shown) for label in classes)
            parts = [_stored(label, Drawn(own, np.zeros(len(own), np.int64))) for label, own in enumerate(pictures)]
            previews.append(labelled_for(task, _image_set(parts, candidates)))

    sizes, wanted = engine.release_size()
    total = min(_IMAGES_FOR_EACH_PRIVATE_ONE * float(sizes.sum()), most_images(candidates.shape))
    total = wanted or max(round(min(total, 16 * len(sizes)) if candidates.is_slow else total), len(sizes))
    jobs = [
        (label, len(part))
        for label, count in enumerate(_apportion(sizes[:-1] if is_last_empty else sizes, total))
        for part in torch.arange(count).tensor_split(math.ceil(count / candidates.chunk / 4))
    ]
    parts = [_stored(label, engine.draw(label, count)) for label, count in progress(jobs, "Drawing the release")]
    images = _image_set(parts, candidates)
    if rates is not None and all(drawn.probabilities is None for _, drawn in parts):
        findings.add_findings(images, rates)
    return Outcome(labelled_for(task, images), previews, asdict(engine.plan))


def _apportion(sizes: torch.Tensor, total: int) -> list[int]:
    """Whole numbers in proportion to `sizes`, each at least 1, that add up to `total` if that is possible."""
    bounds = (sizes.double().cumsum(dim=0) / sizes.double().sum() * max(total - len(sizes), 0)).round().long()
    return (bounds.diff(prepend=bounds.new_zeros(1)) + 1).tolist()


def _stored(label: int, drawn: Drawn) -> tuple[int, Drawn]:
    return label, drawn._replace(images=(drawn.images * 255).round().byte())


def _image_set(parts: list[tuple[int, Drawn]], candidates: CandidateSource) -> ImageSet:
    certain, drawn = torch.eye(len(candidates.classes)), [own for _, own in parts]
    labels = np.concatenate([np.full(len(own.images), label) for label, own in parts])
    probabilities = torch.cat(
        [certain[[label] * len(own.images)] if own.probabilities is None else own.probabilities for label, own in parts]
    )
    annotations = Annotations(np.concatenate([own.families for own in drawn]), probabilities.float().numpy())
    order = torch.randperm(len(labels)).numpy()
    pixels = np.concatenate([own.images.numpy() for own in drawn])[order]
    return ImageSet(pixels, labels[order], candidates.classes, annotations=annotations.of(order))
