"""The settings of one run of Private Evolution, and what it will spend."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_wgt.data.images import ImageSet
from lightning_wgt.errors import UsageError
from lightning_wgt.privacy.cohort import Cohort, require_room
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.spending import Spending
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.generators import Pool
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.noisy_queries import planned_events
from lightning_wgt.synthesis.private.cache import digest_of, ledger_id_in

Facts = dict[str, Any]
"""What a site tells its peers and the loop without noise."""


@dataclass(frozen=True)
class Job:
    """One run of Private Evolution, as it is set before any image is read."""

    budget: Budget
    method: Method
    insecure_seed: int | None = None
    device: torch.device | None = None
    cohort: Cohort | None = None
    pooled: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.pooled, bool):
            raise UsageError(f"pooled must be True or False, not {self.pooled!r}.")
        if self.pooled and self.method.noise != "gaussian":
            raise UsageError("Laplace noise cannot be pooled, since its parts do not add up to it. Use Gaussian noise.")

    def spending(self, unit: str, sites: int = 1) -> Spending:
        events = planned_events(self.budget, self.method.noise, self.method.rounds)
        return Spending("Images, pooled" if self.pooled else "Synthetic images", unit, self.budget, (events,) * sites)

    def settings_for(self, images: ImageSet) -> dict[str, Any]:
        """Enough to notice that a stored run was made in another way."""
        if not isinstance(pool := self.method.generator, Pool):
            return self.method.cache_key()
        with seeded(0):  # A pool with random transforms must read as it does in `candidates_for`.
            return self.method.cache_key() | {"pool": digest_of(pool.read(images.image_shape))}

    def require_room(self, folder: Path | None) -> None:
        """Refuse a new run that its cohort cannot afford, so that no image is read in vain."""
        if self.cohort is not None and ledger_id_in(folder) is None:
            require_room(self.cohort, [self.spending("")], any_unit=True)

    def candidates_for(self, facts: Facts) -> CandidateSource:
        """Load and try out the generator and the embedder, for a site's `public_facts`."""
        method, device = self.method, self.device or torch.device("cpu")
        with seeded(0):
            candidates = CandidateSource(
                method.generator, method.embedder, facts["classes"], facts["shape"], device, method.pretrained
            )
            candidates.smoke_test(guided=method.votes == "guided")
        return candidates


def require_a_release_is_possible(method: Method, images: ImageSet) -> None:
    if len(images.image_shape) > 3:
        raise UsageError("Private Evolution makes flat images, and these are volumes. Train on them with DP-SGD.")
    if not images.task.gives_classes and not (isinstance(method.generator, Pool) and method.moves_by_gradients):
        raise UsageError(
            f"A release for {images.task.name} is a pool of public images, which a private model labels. Give one with "
            "generator=Pool(SOURCE) and pretrained=True (--generator pool:SOURCE --pretrained), or train with DP-SGD."
        )
