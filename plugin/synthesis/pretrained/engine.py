"""A population that is moved, batch by batch, towards the noisy targets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from lightning_wgt.console import progress
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.engine import Engine, Kept, ReleaseSize
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.noisy_queries import NoisyQueries
from lightning_wgt.synthesis.pretrained.descent import Batch, jittered
from lightning_wgt.synthesis.pretrained.targets import LAYOUT, LAYOUT_COEFFICIENTS, Target, find_targets
from lightning_wgt.synthesis.spaces.basis import Basis

_STEPS, _COPIES = 36, 6
_PRIVATE_FOR_EACH_MOVED, _FEWEST_MOVED, _MOST_MOVED = 28, 32, 200
_START_CONTRAST = 0.7
_LAYOUT_EXPONENT, _DARKEST = 1.9, 0.05


@dataclass(frozen=True)
class PretrainedPlan:
    rounds: int
    """Of votes on each network's head."""
    population: int
    """The images of each class that are moved. The release holds varied copies of them."""
    steps: int
    images: int


def plan_pretrained(method: Method, queries: NoisyQueries, sizes: torch.Tensor) -> PretrainedPlan:
    """Moving an image costs as much as embedding about a hundred, so far fewer are moved than vote."""
    total, classes = float(sizes.sum()), len(sizes)
    moved = min(max(total / _PRIVATE_FOR_EACH_MOVED, _FEWEST_MOVED), _MOST_MOVED, method.images or _MOST_MOVED)
    population = method.population or 2 * max(round(moved / classes / 2), 1)
    rounds = method.rounds or min(max(round(math.sqrt(total * queries.mu / math.sqrt(queries.variance))), 10), 60)
    return PretrainedPlan(rounds, population, method.steps or _STEPS, method.images or _COPIES * population * classes)


class PretrainedEngine(Engine):
    def __init__(
        self, method: Method, candidates: CandidateSource, queries: NoisyQueries, sizes: torch.Tensor, kept: Kept
    ) -> None:
        super().__init__(method, candidates, queries, sizes, kept)
        self.plan = plan_pretrained(method, queries, sizes)
        self._basis = Basis(candidates.shape, LAYOUT_COEFFICIENTS)
        self._population: list[list[torch.Tensor]] = [[] for _ in sizes]
        self._drawn = [0] * len(sizes)

    def rounds(self) -> Iterator[None]:
        """Evolve, pausing at the start and at the end."""
        candidates = self._candidates
        self._start = [candidates.render(candidates.random(label, 2)) for label in range(len(self._sizes))]
        yield
        starts = candidates.quick_views(torch.cat(self._start)[: candidates.moved_at_a_time])
        self._targets = find_targets(self._queries, self._sizes, starts, self.plan.rounds)
        self._targets[LAYOUT] = self._exaggerated(self._targets[LAYOUT])
        seed, jobs = int(torch.randint(2**40, ())), self._jobs()
        for first in progress(range(0, len(jobs), candidates.ranks), "Moving the images"):
            together = jobs[first : first + candidates.ranks]
            with seeded(seed + first):
                moved = self._kept(f"batches {first} to {first + len(together)}", partial(self._moved, together))
            for (labels, _), images in zip(together, moved.split([len(ls) * n for ls, n in together]), strict=True):
                for label, own in zip(labels, images.chunk(len(labels)), strict=True):
                    self._population[label].append(own)
        yield

    def preview(self, label: int, count: int) -> torch.Tensor:
        return torch.cat(self._population[label] or [self._start[label]])[:count]

    def draw(self, label: int, count: int) -> torch.Tensor:
        """Jittered copies of the class's moved images, taken in turn."""
        moved, numbers = torch.cat(self._population[label]), self._drawn[label] + torch.arange(count)
        self._drawn[label] += count
        return jittered(moved[numbers % len(moved)]).clamp(0, 1)

    def release_size(self) -> ReleaseSize:
        """The images are fitted to a classifier for equally large classes, and teach that only in equal numbers."""
        return ReleaseSize(torch.ones_like(self._sizes), self.plan.images)

    def _exaggerated(self, layout: Target) -> Target:
        """The networks' targets exaggerate how the classes' textures differ, and a learner would ignore their layouts.

        So the layouts are moved apart too. That is done by a factor, which leaves a black background black.
        """
        pictures = self._basis.images(layout.means).clamp_min(0)
        factors = ((pictures + _DARKEST) / (pictures.mean(dim=0) + _DARKEST)) ** _LAYOUT_EXPONENT
        return layout._replace(means=self._basis.low((pictures * factors).clamp_max(1)))

    def _jobs(self) -> list[tuple[list[int], int]]:
        """The classes of each batch, and its images of each."""
        most = self._candidates.moved_at_a_time
        groups = torch.arange(len(self._sizes)).tensor_split(math.ceil(2 * len(self._sizes) / most))
        passes = math.ceil(self.plan.population / (most // len(groups[0])))
        counts = map(len, torch.arange(self.plan.population).tensor_split(passes))
        return [(group.tolist(), count) for count in counts for group in groups]

    def _moved(self, jobs: list[tuple[list[int], int]]) -> torch.Tensor:
        batches = []
        for labels, count in jobs:
            targets = {view: target._replace(means=target.means[labels]) for view, target in self._targets.items()}
            batches.append(Batch(self._first_images(labels, count), labels, targets, self.plan.steps))
        return torch.cat([images.flatten(0, 1) for images in self._candidates.descend(batches)])

    def _first_images(self, labels: list[int], count: int) -> torch.Tensor:
        """The generator's images around each class's layout, with less contrast between them than real ones have."""
        seed, drawn = int(torch.randint(2**40, ())), []
        for label in labels:
            # With one seed the classes start alike, so a classifier finds no chance differences between them.
            with seeded(seed):
                drawn.append(self._candidates.render(self._candidates.random(label, max(count, 2))))
        images, layout = torch.stack(drawn), self._targets[LAYOUT]
        images = (images - images.mean(dim=(0, 1)))[:, :count]
        spread = float(self._basis.low(images.flatten(0, 1)).norm(dim=1).mean())
        images = images * _START_CONTRAST * layout.radius / max(spread, layout.radius)
        return (images + self._basis.images(layout.means[labels])[:, None]).clamp(0, 1)
