"""One site's part in a run: its private images, the cache that records their use, and the voters that answer."""

from pathlib import Path

import torch

from lightning_wgt.data.images import (
    ImageSet,
    inferred_settings,
    intensity_range_of,
    patients_of,
    unit_of,
)
from lightning_wgt.errors import notify
from lightning_wgt.privacy import pooled_noise
from lightning_wgt.privacy.cohort import Reservation
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.privacy.statements import notify_inferred
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.classes import evolving_classes
from lightning_wgt.synthesis.loop import evolve
from lightning_wgt.synthesis.noisy_queries import Answer, NoisyQueries
from lightning_wgt.synthesis.private.cache import Cache
from lightning_wgt.synthesis.private.job import Facts, Job, require_a_release_is_possible
from lightning_wgt.synthesis.private.pool_overlap import require_public
from lightning_wgt.synthesis.private.voters import Voters
from lightning_wgt.synthesis.release.combine import Contribution, common_unit
from lightning_wgt.synthesis.release.release import Release


class Site:
    """One of `sites` holders of private images. Lock its `cache`, then call `voters`, and then `evolve`."""

    def __init__(
        self,
        job: Job,
        images: ImageSet,
        folder: Path | None,
        sites: int = 1,
        noise_pool: pooled_noise.NoisePool | None = None,
    ) -> None:
        require_a_release_is_possible(job.method, images)
        self._job, self._images, self._sites, self._noise_pool = job, images, sites, noise_pool
        key = {"sites": sites, "pooled": noise_pool and noise_pool.terms.roster}
        key = key if folder is None else job.settings_for(images) | key
        self.cache = Cache(folder, images, job.budget, key, secure=job.insecure_seed is None)
        if job.insecure_seed is not None:
            self.cache.seed = job.insecure_seed

    def public_facts(self) -> Facts:
        """What the loop and the peers learn of the images without noise. Peers also learn how far this site is."""
        images = self._images
        return {
            "classes": evolving_classes(images),
            "shape": images.image_shape,
            "task": images.task.name + f" of {images.classes}" * (not images.task.gives_classes),
            "one_class_each": images.task.one_class_each,
            "intensity_range": intensity_range_of(images),
            "inferred": inferred_settings(images),
            "has_patients": patients_of(images) is not None,
        }

    def ledger(self, rank: int = 0, run: str = "") -> Ledger:
        """The run's ledger, charged to the cohort. Several sites all give rank 0's `cache.ledger_id` as `run`."""
        ledger = self.cache.ledger(self._noise_pool)
        if (cohort := self._job.cohort) is not None:
            spending = self._job.spending(unit_of(self._images), self._sites)
            ledger.charge_to(Reservation(cohort, spending, run or ledger.identity, rank))
        return ledger

    def voters(self, candidates: CandidateSource, rank: int = 0, run: str = "") -> Voters:
        """Open the ledger, and give the only object through which the images can be asked."""
        self.cache.require_same("public models", candidates.public_models)
        images, seed, self._ledger = self._images, self._job.insecure_seed, self.ledger(rank, run)
        require_public(self._job.method.generator, images, exactly=self.cache.answers() > 0)
        notify_inferred(inferred_settings(images))
        if seed is not None:
            notify("With insecure_seed the noise can be predicted, so this release is not private.")
        noise = NoiseSource(None if seed is None else seed + 7919 * rank)
        averages, device = self.cache.averages_patients, candidates.device
        return Voters(images, candidates.view_named, self._ledger, noise, average_patients=averages, device=device)

    def guarantee(self, sites: list[Facts]) -> Facts:
        """What the release must state. Each site works it out for itself."""
        job, is_gaussian = self._job, self._job.method.noise == "gaussian"
        unit = common_unit([Contribution(site["has_patients"], site["one_class_each"], is_gaussian) for site in sites])
        facts = {**vars(job.budget), "private": job.insecure_seed is None, "unit": unit, "sites": len(sites)}
        facts["inferred"] = sorted({name for site in sites for name in site["inferred"]})
        if self._noise_pool is not None:
            facts["pooled"] = {"sites": self._noise_pool.terms.sites, "colluding": self._noise_pool.terms.colluding}
        return facts

    def evolve(self, candidates: CandidateSource, answer: Answer, sites: list[Facts]) -> Release:
        """Run the public loop on the noisy answers of all `sites`, and attach the guarantee to its images."""
        budget, method = self._job.budget, self._job.method
        guarantee = self.guarantee(sites)
        clips_patients = (
            any(site["has_patients"] or not site["one_class_each"] for site in sites)
            and not self.cache.averages_patients
        )
        terms = self._noise_pool.terms if self._noise_pool else None
        variance = terms.variance if terms else len(sites)
        queries = NoisyQueries(
            answer, budget, method.noise, len(candidates.classes), variance, clips_patients, self.cache.has_earlier_plan
        )
        with seeded(self.cache.seed), torch.no_grad():
            outcome = evolve(method, candidates, queries, self.cache.kept, self._images.task, self._images.classes)
        facts = {
            **guarantee,
            "method": method.public_description(),
            "public_models": candidates.public_models,
            "public_pools": candidates.public_pools,
            "plan": outcome.plan,
        }
        return Release(outcome.images, outcome.rounds, facts, self._ledger.public_text())
