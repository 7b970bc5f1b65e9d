"""Releases for segmentation and regression: a head is trained on noisy votes, and then labels a public pool."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from lightning_wgt.console import progress
from lightning_wgt.data.images import Annotations, ImageSet, batches_with_progress, with_masks
from lightning_wgt.data.release_files import family_numbers
from lightning_wgt.models.patch_features import PatchHead, patch_features
from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.engine import most_images, resample
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.noisy_queries import COUNTS_SHARE, NoisyQueries
from lightning_wgt.synthesis.pretrained import variations
from lightning_wgt.synthesis.pretrained.targets import FIRST_NETWORK
from lightning_wgt.synthesis.queries import PATCHES, SlopeVotes, TargetVotes
from lightning_wgt.tasks import Task, target_range

_ROUNDS, _VARIATIONS, _AXES, _CLIP = 40, 8, 64, 0.1


def labelled_pool(
    method: Method, candidates: CandidateSource, queries: NoisyQueries, task: Task, classes: list[str]
) -> tuple[ImageSet, dict[str, Any]]:
    """The release's images, and the plan that it states."""
    pool, rounds = candidates.pool, method.rounds or _ROUNDS
    assert pool is not None
    signal = float(queries.class_counts()[0]) * queries.mu / math.sqrt(queries.variance)
    find = _logits_of_masks if task.has_masks else _numbers
    answers = find(candidates, pool, queries, rounds, signal, len(classes))
    count = method.images or min(_VARIATIONS * len(pool), most_images(candidates.shape) // 2)
    chosen, pixels, masks = resample(torch.ones(len(pool)), count), [], []
    for part in progress(chosen.split(candidates.chunk), "Drawing the release"):
        images = pool.take(part)
        if task.has_masks:
            images, logits = variations.with_maps(images, answers[part], 1.0)
            masks.append(logits.argmax(dim=1).byte().numpy())
        else:  # The number may be a size or a brightness, which a zoom or another tone would change.
            images = _shifted(images)
        pixels.append((images * 255).round().byte().numpy())
    families = family_numbers(own for batch in pool.batches() for own in batch.numpy())[chosen.numpy()]
    annotations = Annotations(families, np.zeros((count, len(classes)), np.float32))
    if task.has_masks:
        return with_masks(np.concatenate(pixels), np.concatenate(masks), classes, annotations=annotations), {
            "rounds": rounds
        }
    numbers = answers[chosen].numpy()
    return ImageSet(np.concatenate(pixels), numbers, classes, task=task, annotations=annotations), {"rounds": rounds}


def _logits_of_masks(
    candidates: CandidateSource, pool: ImageSet, queries: NoisyQueries, rounds: int, signal: float, classes: int
) -> torch.Tensor:
    network = candidates.networks[FIRST_NETWORK]
    grid = patch_features(network, pool.take([0]).to(candidates.device)).shape[1:]
    head = PatchHead(grid[0], classes)
    start = parameters_to_vector(head.parameters())
    query = SlopeVotes(PATCHES, [torch.zeros(1, len(start))], True, [_CLIP], head=start[None], features=grid[0])
    rate = min(0.005 * math.sqrt(signal), 0.1)
    weights = _trained(queries, 1 - COUNTS_SHARE, rounds, rate, start, lambda own: replace(query, head=own[None]))
    vector_to_parameters(weights, head.parameters())
    return torch.cat(
        [head(network.patches(own).view(-1, *grid)) for own in batches_with_progress(pool, "Labelling the pool")]
    )


def _numbers(
    candidates: CandidateSource, pool: ImageSet, queries: NoisyQueries, rounds: int, signal: float, classes: int
) -> torch.Tensor:
    def histogram(name: str, edges: torch.Tensor) -> tuple[torch.Tensor, float]:
        bins, event = torch.arange(len(edges) + 1.0)[:, None], queries.event(target_range.SHARES[name])
        return queries.ask(name, TargetVotes("nothing", [bins], True, edges=edges[None]), event)[
            0
        ].double(), queries.noise_std(event)

    rows = torch.cat([candidates.features(own) for own in batches_with_progress(pool, "Embedding the pool")])
    low, high = target_range.range_from(histogram)
    centre = rows.mean(dim=0)
    _, values, axes = torch.linalg.svd(rows - centre, full_matrices=False)
    # The pool's main axes are whitened in part, and scaled so that an image's inputs have about the length 1.
    variances = values[:_AXES].square() / len(rows) + 1e-12
    gains = (variances + variances.mean()).rsqrt()
    projection = torch.block_diag(axes[:_AXES].T * gains / (variances @ gains.square()).sqrt(), torch.full((1, 1), 0.4))

    def query_for(weights: torch.Tensor) -> SlopeVotes:
        plain = projection @ weights * (high - low) / 4
        plain[-1] += (low + high) / 2
        head = torch.cat([centre, plain])[None]
        return SlopeVotes(FIRST_NETWORK, [torch.zeros(1, len(plain))], True, [1.0], False, projection, head)

    share, rate = 1 - COUNTS_SHARE - sum(target_range.SHARES.values()), min(0.012 * math.sqrt(signal), 0.3)
    weights = _trained(queries, share, rounds, rate, torch.zeros(projection.shape[1]), query_for, is_adaptive=False)
    return query_for(weights).predicted(rows)[0].float()


def _trained(
    queries: NoisyQueries,
    share: float,
    rounds: int,
    rate: float,
    start: torch.Tensor,
    query_for: Callable[[torch.Tensor], SlopeVotes],
    *,
    is_adaptive: bool = True,
) -> torch.Tensor:
    """The rate falls to zero. Without Adam, each step has one length, so that strong axes move most."""
    weights, event = start.clone(), queries.event(share / rounds)
    optimizer = (
        torch.optim.Adam([weights], betas=(0.7, 0.99)) if is_adaptive else torch.optim.SGD([weights], momentum=0.5)
    )
    for number in progress(range(rounds), "Private Evolution"):
        (votes,) = queries.ask(f"head: round {number + 1}", query_for(weights.clone()), event)
        slope = votes[0, 2:].float()
        weights.grad = -slope if is_adaptive else -slope / slope.norm().clamp_min(1e-12)
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * number / rounds)) / 2
        optimizer.step()
    return weights


def _shifted(images: torch.Tensor) -> torch.Tensor:
    """By up to a sixteenth of each side."""
    height, width = images.shape[2:]
    padded = torch.nn.functional.pad(images, [width // 16] * 2 + [height // 16] * 2, mode="replicate")
    tops, lefts = (torch.randint(2 * (side // 16) + 1, (len(images),)).tolist() for side in (height, width))
    return torch.stack([own[:, y : y + height, x : x + width] for own, y, x in zip(padded, tops, lefts, strict=True)])
