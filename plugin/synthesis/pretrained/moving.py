"""Moving a population towards its targets, batch by batch."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_wgt.console import progress
from lightning_wgt.data.release_files import family_numbers
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.engine import Kept
from lightning_wgt.synthesis.pretrained.descent import Batch
from lightning_wgt.synthesis.pretrained.targets import Target


class Population(NamedTuple):
    images: torch.Tensor
    """(classes, images of each, channels, height, width). Those in one column started alike."""
    families: NDArray[np.int64]
    """Of each column."""


def move(
    candidates: CandidateSource, starts: Population, targets: Mapping[str, Target], steps: int, kept: Kept
) -> Population:
    """Each finished batch is kept, so a killed run loses only those that were being moved."""
    classes, size = starts.images.shape[:2]
    most, moved = candidates.moved_at_a_time, torch.empty(starts.images.shape)
    groups = torch.arange(classes).tensor_split(math.ceil(2 * classes / most))
    columns = torch.arange(size).tensor_split(math.ceil(size / (most // len(groups[0]))))
    places = [(labels[:, None], own) for own in columns for labels in groups]

    def batch(labels: torch.Tensor, own: torch.Tensor) -> Batch:
        wanted = {view: target._replace(means=target.means[labels[:, 0]]) for view, target in targets.items()}
        return Batch(starts.images[labels, own], labels[:, 0].tolist(), wanted, steps)

    def descend(together: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
        return torch.cat([images.flatten(0, 1) for images in candidates.descend([batch(*own) for own in together])])

    seed = int(torch.randint(2**40, ()))
    for first in progress(range(0, len(places), candidates.ranks), "Moving the images"):
        together = places[first : first + candidates.ranks]
        name = f"batches {first} to {first + len(together)} of {len(places)}, {size} images, {steps} steps"
        with seeded(seed + first):
            found = kept(name, partial(descend, together))
        for (labels, own), images in zip(together, found.split([len(a) * len(b) for a, b in together]), strict=True):
            moved[labels, own] = images.unflatten(0, (len(labels), len(own)))
    return starts._replace(images=moved)


def drawn_alike(draw: Callable[[int], torch.Tensor], classes: int) -> Population:
    """What `draw` gives for each class under one seed, so that a classifier finds no chance differences."""
    seed, drawn = int(torch.randint(2**40, ())), []
    for label in range(classes):
        with seeded(seed):
            drawn.append(draw(label))
    return Population(torch.stack(drawn), family_numbers(drawn[0].numpy()))
