"""Private Evolution with public networks.

If a public pool lies near the private images, a teacher labels its pictures and the release holds variations of them.
Otherwise a few images are moved by gradient steps towards noisy targets, and the release holds variations of those.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from lightning_wgt.errors import notify
from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.engine import Drawn, Engine, Kept, ReleaseSize, most_images, resample
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.noisy_queries import COUNTS_SHARE, NoisyQueries
from lightning_wgt.synthesis.pretrained import variations
from lightning_wgt.synthesis.pretrained.labelled_pool import LabelledPool
from lightning_wgt.synthesis.pretrained.moving import Population, drawn_alike, move
from lightning_wgt.synthesis.pretrained.public_pool import SHARE_TO_JUDGE, PublicPool
from lightning_wgt.synthesis.pretrained.targets import (
    FIRST_NETWORK,
    LAYOUT,
    LAYOUT_COEFFICIENTS,
    Survey,
    Target,
    target_for,
)
from lightning_wgt.synthesis.pretrained.teacher import Centre, Teacher
from lightning_wgt.synthesis.spaces.basis import Basis

_EFFORT_ON_A_GPU = 8.0
_STEPS, _PRIVATE_FOR_EACH_MOVED, _FEWEST_MOVED, _MOST_MOVED = 36, 28, 32, 200
_COPIES_OF_A_MOVED_IMAGE, _COPIES_OF_A_PICTURE, _MOST_FROM_A_POOL = 15, 10, 3000
_MOST_PICTURES = 2000
_START_CONTRAST = 0.7
_LAYOUT_EXPONENT, _DARKEST = 1.9, 0.05
_SIDE_FOR_A_WHOLE_WARP = 112
_MOVED_BESIDE_A_POOL = 0.25


@dataclass(frozen=True)
class PretrainedPlan:
    rounds: int
    """Of votes on each teacher."""
    population: int
    """The images of each class that are moved."""
    steps: int
    images: int
    effort: float
    pool_pictures: int = 0
    """How many of a pool's pictures the teacher labelled."""


def plan_pretrained(method: Method, queries: NoisyQueries, sizes: torch.Tensor, effort: float) -> PretrainedPlan:
    """Moving an image costs as much as embedding about a hundred, so far fewer are moved than vote.

    The time for moving grows in proportion to `effort`, most of which goes to more images.
    """
    total, classes = float(sizes.sum()), len(sizes)
    moved = effort**0.75 * min(max(total / _PRIVATE_FOR_EACH_MOVED, _FEWEST_MOVED), _MOST_MOVED)
    population = method.population or 2 * max(round(min(moved, method.images or moved) / classes / 2), 1)
    rounds = method.rounds or min(max(round(math.sqrt(total * queries.mu / math.sqrt(queries.variance))), 10), 60)
    images = method.images or _COPIES_OF_A_MOVED_IMAGE * population * classes
    return PretrainedPlan(rounds, population, method.steps or round(_STEPS * effort**0.25), images, effort)


class PretrainedEngine(Engine):
    plan: PretrainedPlan

    def __init__(
        self, method: Method, candidates: CandidateSource, queries: NoisyQueries, sizes: torch.Tensor, kept: Kept
    ) -> None:
        super().__init__(method, candidates, queries, sizes, kept)
        effort = method.effort or (_EFFORT_ON_A_GPU if candidates.device.type == "cuda" else 1.0)
        self.plan = plan_pretrained(method, queries, sizes, effort)
        self._basis = Basis(candidates.shape, LAYOUT_COEFFICIENTS)
        self._pool: LabelledPool | None = None
        self._moved: Population | None = None
        self._teachers: dict[str, Teacher] = {}
        self._drawn = [0] * len(sizes)

    def rounds(self) -> Iterator[None]:
        """Evolve, pausing at the start and at the end."""
        candidates, queries, sizes = self._candidates, self._queries, self._sizes
        self._start = [candidates.render(candidates.random(label, 2)) for label in range(len(sizes))]
        yield
        starts = candidates.quick_views(torch.cat(self._start)[: candidates.moved_at_a_time])
        pool, left = None, 1 - COUNTS_SHARE
        if candidates.pool is not None and not queries.earlier_plan:
            # The questions follow from these pictures, so their number must not depend on the device of a resumed run.
            pool = PublicPool(
                candidates, queries, sizes, round(_MOST_PICTURES * (self._method.effort or 1)), self._kept
            )
            starts, left = starts | {FIRST_NETWORK: pool.rows}, left - SHARE_TO_JUDGE
        survey = Survey(queries, sizes, starts, left)
        if pool is not None and pool.is_near(survey.first):
            pool.vote(survey.first, self._basis, left - survey.spent, self.plan.rounds)
            self._label(pool, survey.first)
        else:
            if pool is not None:
                notify("The pool is too unlike the private images to stand for them, so it only gives starting images.")
            targets, self._teachers = survey.finish(self.plan.rounds)
            targets[LAYOUT] = self._exaggerated(targets[LAYOUT])
            self._moved = move(candidates, self._first_images(targets[LAYOUT]), targets, self.plan.steps, self._kept)
        yield

    def preview(self, label: int, count: int) -> torch.Tensor:
        if self._moved is not None:
            return self._moved.images[label, :count]
        return self._start[label][:count] if self._pool is None else self._pool.draw(label, count).images

    def draw(self, label: int, count: int) -> Drawn:
        if self._pool is None or (self._moved is not None and self._pool.is_lacking[label]):
            return self._from_moved_images(label, count)
        # If only the lacking classes had moved images, a learner would take the traces of moving for their mark.
        moved = 0 if self._moved is None else int(_MOVED_BESIDE_A_POOL * count)
        parts = [self._pool.draw(label, count - moved), *([self._from_moved_images(label, moved)] if moved else [])]
        images, families, probabilities = zip(*parts, strict=True)
        return Drawn(torch.cat(images), np.concatenate(families), torch.cat(probabilities))

    def release_size(self) -> ReleaseSize:
        """The teachers are for equally large classes, and the images teach what they know only in equal numbers."""
        self.plan = replace(
            self.plan, images=self._method.images or min(self.plan.images, most_images(self._candidates.shape))
        )
        return ReleaseSize(torch.ones_like(self._sizes), self.plan.images)

    def _label(self, pool: PublicPool, centre: Centre) -> None:
        """Label the pool's pictures, and move some of them if a class has too few."""
        sizes, self._pool = self._sizes, LabelledPool(pool, self._sizes, self.co_occurrence, self._basis)
        images = self.plan.effort * min(max(_COPIES_OF_A_PICTURE * float(pool.weights.sum()), 600), _MOST_FROM_A_POOL)
        images = self._method.images or math.ceil(images)
        self.plan = replace(self.plan, images=images, pool_pictures=len(pool.rows))
        if pool.teacher is None or not self._pool.is_lacking.any():
            self.plan = replace(self.plan, population=0, steps=0)
            return
        lacking = [name for name, lacks in zip(self._candidates.classes, self._pool.is_lacking, strict=True) if lacks]
        notify(f"The pool has few pictures of {', '.join(lacking)}, so some are moved by gradient steps.")
        self.plan = replace(self.plan, population=self._method.population or max(self.plan.population // 2, 2))
        self._teachers, chosen = {FIRST_NETWORK: pool.teacher}, resample(pool.weights, self.plan.population)
        starts = Population(pool.take(chosen).expand(len(sizes), -1, -1, -1, -1), pool.families[chosen.numpy()])
        targets = {FIRST_NETWORK: target_for(centre, pool.teacher.undamped_head(pool.rows))}
        self._moved = move(self._candidates, starts, targets, self.plan.steps, self._kept)

    def _from_moved_images(self, label: int, count: int) -> Drawn:
        """Variations of the class's moved images, taken in turn."""
        assert self._moved is not None
        columns = (self._drawn[label] + torch.arange(count)) % len(self._moved.families)
        self._drawn[label] += count
        has = torch.eye(len(self._sizes))[[label] * count]
        images = self._moved.images[label, columns]
        if self.co_occurrence is not None:
            # The images in a column started alike, so what sets one apart from the others shows its finding.
            others = (torch.rand(has.shape) < self.co_occurrence[label]) * (1 - has)
            marks = self._moved.images - self._moved.images.mean(dim=0)
            for row, other in others.nonzero().tolist():
                images[row] += marks[other, columns[row]]
            images, has = images.clamp(0, 1), has + others
        # A warp blurs the few pixels of a small image, and with them what the gradient steps have put there.
        strength = min(max(self._candidates.shape[1:]) / _SIDE_FOR_A_WHOLE_WARP, 1.0) ** 0.5
        images = variations.most_typical(images, has, strength, self._basis, self._teachers.get(LAYOUT))
        return Drawn(images, self._moved.families[columns.numpy()], self._probabilities(images, has))

    def _probabilities(self, images: torch.Tensor, has: torch.Tensor) -> torch.Tensor:
        """The teacher's. Where it favours another class than an image was made for, it weighs less than half."""
        if self.co_occurrence is not None or (teacher := self._teachers.get(FIRST_NETWORK)) is None:
            return has
        chances = teacher.logits(self._candidates.features(images)).softmax(dim=1)
        agrees = (chances * has).sum(dim=1, keepdim=True) > (chances * (1 - has)).amax(dim=1, keepdim=True)
        return torch.where(agrees, chances, has.lerp(chances, 0.49))

    def _exaggerated(self, layout: Target) -> Target:
        """The networks' targets exaggerate how the classes' textures differ, and a learner would ignore their layouts.

        So the layouts are moved apart too. That is done by a factor, which leaves a black background black.
        """
        pictures = self._basis.images(layout.means).clamp_min(0)
        factors = ((pictures + _DARKEST) / (pictures.mean(dim=0) + _DARKEST)) ** _LAYOUT_EXPONENT
        return layout._replace(means=self._basis.low((pictures * factors).clamp_max(1)))

    def _first_images(self, layout: Target) -> Population:
        """The generator's images around each class's layout, with less contrast between them than real ones have."""
        candidates, count = self._candidates, self.plan.population
        drawn = drawn_alike(lambda label: candidates.render(candidates.random(label, max(count, 2))), len(self._sizes))
        images = (drawn.images - drawn.images.mean(dim=(0, 1)))[:, :count]
        spread = float(self._basis.low(images.flatten(0, 1)).norm(dim=1).mean())
        images = images * _START_CONTRAST * layout.radius / max(spread, layout.radius)
        return Population((images + self._basis.images(layout.means)[:, None]).clamp(0, 1), drawn.families[:count])
